"""Teachers' results as tables: estimates, causes, agreement and audits."""

from pathlib import Path
from typing import TYPE_CHECKING

from ..core.records import DIAGNOSES, Cause
from ..remote.prices import dollars_text
from .terminal import print_table
from .views import command, counted, show_causes

if TYPE_CHECKING:
    from ..attribution.agreement import Agreement
    from ..attribution.attribute import AttributeResult
    from ..attribution.audit import AuditResult
    from ..attribution.teachers.labelling import Estimate


def show_estimate(estimate: "Estimate") -> None:
    dollars = "price unknown" if estimate.dollars is None else dollars_text(estimate.dollars)
    counts = {"Rows": estimate.rows} if estimate.rows or not estimate.audit_cases else {}
    counts |= {"Audit cases": estimate.audit_cases} if estimate.audit_cases else {}
    counts |= {"Input tokens": estimate.input_tokens, "Output tokens": estimate.output_tokens}
    cells = [estimate.model, estimate.host, *(f"{count:,}" for count in counts.values()), dollars]
    print_table(["Teacher", "At", *counts, "Estimated cost"], [cells], left=2)
    print(f"Nothing was sent. This workspace has spent {dollars_text(estimate.spent_before)} so far.")


def _show_agreement(agreement: "Agreement") -> None:
    kappa = "undefined" if agreement.kappa is None else f"{agreement.kappa:.2f}"
    print(
        f"{agreement.first} and {agreement.second} agree on {agreement.share:.0%} of {agreement.rows:,} failures "
        f"(Cohen's kappa {kappa}):"
    )
    columns = [cause for cause in Cause if any(cause in row for row in agreement.confusion.values())]
    rows = ([cause, *(f"{row.get(other, 0):,}" for other in columns)] for cause, row in agreement.confusion.items())
    print_table([f"{agreement.first} \\ {agreement.second}", *columns], rows)


def show_labelled(result: "AttributeResult", workspace: Path | None) -> None:
    from ..attribution.habits import habits_text

    show_causes(result.run.causes, result.trust)
    if result.causes != result.run.causes:
        own = counted(result.causes) or "no label"
        print(f"That counts probes, other teachers and your own labels too. {result.teacher} alone gave {own}.\n")
    if result.habits:
        print(habits_text(result.habits))
    for agreement in result.agreements:
        _show_agreement(agreement)
    if result.problems:
        print(f"No label for {counted(result.problems)} (see the view `label_problems`; --retry-problems asks again).")
    if result.remaining:
        print(f"{result.remaining:,} of {result.run.failed:,} failures remain unlabelled. Add --all to label them.")
    if result.workspace_spending:
        print(f"This workspace has spent {dollars_text(result.workspace_spending)}.")
    print("Next:", command("build-curriculum", workspace))


def show_audit(result: "AuditResult") -> None:
    from ..attribution.mmrefine import CREDIT
    from ..attribution.trust import CaseSet, Verdict

    audit = result.audit
    said = dict.fromkeys([*DIAGNOSES, *(name for row in audit.confusion.values() for name in row)])
    print_table(
        ["Known \\ labelled", *said, "Right (95% interval)"],
        ([cause, *(row.get(name, 0) for name in said), result.right[cause]] for cause, row in audit.confusion.items()),
    )
    print(f"{result.teacher} is {audit}. Guessing scores 50%.")
    if audit.verdict is Verdict.UNDECIDED:
        print("These cases do not show whether it is better than guessing.")
    elif audit.verdict is Verdict.FAILED:
        print("It is no better than guessing.")
    elif audit.cases_from is CaseSet.PLANTED:
        print("It is better than guessing, but these cases are easy. For real ones, add --cases-from mmrefine.")
    else:
        print("It is better than guessing.")
    if result.deciding and result.deciding.verdict is Verdict.FAILED:
        print(
            f"As it failed on {result.deciding.cases_from.noun}, its labels are used only if you insist with "
            "`attribute --skip-audit`."
        )
    if audit.cases_from is CaseSet.MMREFINE:
        print(CREDIT)
