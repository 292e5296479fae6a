"""How far each labeller can be trusted: its audits, and what they mean for its labels."""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from ..core.records import Cause, diagnosed
from ..models.checkpoint import public_name
from ..store.database import Store, fetch_rows
from ..store.spool import Row
from .accuracy import Rate, balanced_accuracy, corrected_by_recall, corrected_by_sample
from .agreement import Confusion
from .failures import PERSON, PROBE

# The audit that a new teacher sits. Nine in ten teachers that are right 75% of the time pass it.
SHORT_AUDIT = 40
_FEWEST_TO_PASS = 20
# Real cases are hard, so a teacher fails them only once its interval also rules out this accuracy.
_USEFUL_ACCURACY = 0.65
# If more than this share of a run's causes are in doubt, no share of perception is stated as a finding.
_MOST_IN_DOUBT = 0.1

_LABELS = "SELECT teacher_key, max(teacher) AS teacher, cause, count(*) AS n FROM {view} WHERE run_id = ? GROUP BY ALL"

_AGAINST_A_PERSON = """
WITH given AS (SELECT sample_id, teacher_key, cause FROM attributions WHERE run_id = ?)
SELECT model.teacher_key, person.cause AS known, model.cause AS said, count(*) AS n
FROM given person JOIN given model USING (sample_id)
WHERE person.teacher_key = 'person' AND model.teacher_key != 'person' GROUP BY ALL ORDER BY ALL
"""


class CaseSet(StrEnum):
    """Failures whose cause is known, those most like the user's own first."""

    REVIEW = "review"
    MMREFINE = "mmrefine"
    PLANTED = "planted"

    @property
    def noun(self) -> str:
        nouns = {"review": "failures that a person labelled", "mmrefine": "MMRefine cases", "planted": "planted cases"}
        return nouns[self]


class Verdict(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    UNDECIDED = "undecided"


@dataclass(frozen=True)
class Audit:
    """`confusion` is by the known cause, then the labeller's. `accuracy` is balanced between the two causes."""

    cases_from: CaseSet
    confusion: Confusion
    cases: int
    agreed: int
    accuracy: Rate | None
    verdict: Verdict

    @classmethod
    def of(cls, cases_from: CaseSet, confusion: Confusion) -> "Audit":
        cases = sum(sum(row.values()) for row in confusion.values())
        agreed = sum(row.get(cause, 0) for cause, row in confusion.items())
        accuracy, verdict = balanced_accuracy(confusion), Verdict.UNDECIDED
        if accuracy and accuracy.low > 0.5 and cases >= _FEWEST_TO_PASS:
            verdict = Verdict.PASSED
        elif cases >= SHORT_AUDIT and (
            cases_from is CaseSet.PLANTED or (accuracy and accuracy.high < _USEFUL_ACCURACY)
        ):
            verdict = Verdict.FAILED
        return cls(cases_from, confusion, cases, agreed, accuracy, verdict)

    @classmethod
    def of_row(cls, row: Row) -> "Audit":
        return cls.of(CaseSet(row["cases_from"]), json.loads(row["confusion"]))

    def __str__(self) -> str:
        score = f", balanced accuracy {self.accuracy}" if self.accuracy else ""
        return f"right on {self.agreed:,} of {self.cases:,} {self.cases_from.noun}{score}"


@dataclass(frozen=True)
class Labeller:
    """A teacher, the probes or a person, as the labeller of one run.

    `causes` counts all its labels, and `in_use` those of perception or reasoning that later stages use. `doubt` says
    why they cannot be taken for causes. `corrected` is its share of perception, allowing for its errors on the cases
    that `corrected_by` names.
    """

    teacher: str
    teacher_key: str
    causes: dict[str, int]
    in_use: int
    audits: list[Audit]
    doubt: str | None
    corrected: Rate | None
    corrected_by: CaseSet | None

    @property
    def perception_share(self) -> float | None:
        return self.causes.get(Cause.PERCEPTION, 0) / total if (total := diagnosed(self.causes)) else None

    @property
    def standing(self) -> str:
        """Its audits in one line."""
        if self.audits:
            return "; ".join(f"{audit.verdict}: {audit}" for audit in self.audits)
        return {PERSON: "a person's labels", PROBE: "labels by experiment"}.get(self.teacher_key, "not audited")

    @property
    def warning(self) -> str | None:
        if not self.doubt or not (count := diagnosed(self.causes)):
            return None
        outcome = "are used, but cannot be taken for causes" if self.in_use else "are not used"
        return f"{self.teacher} {self.doubt}. Its {count:,} labels {outcome}."

    @property
    def correction(self) -> str | None:
        if self.corrected_by is None:
            return None
        caveat = ", which are easier than real failures" if self.corrected_by is CaseSet.PLANTED else ""
        return (
            f"{self.teacher} labelled {self.perception_share:.0%} perception. That is {self.corrected} when "
            f"corrected for its errors on {self.corrected_by.noun}{caveat}."
        )


@dataclass(frozen=True)
class Trust:
    """All that labelled a run or sat an audit, the one whose labels are used most first.

    While `causes_in_doubt`, the run's counts by cause are no finding about the model. Of the labels in use,
    `decided` name a cause and `unclear` do not.
    """

    labellers: list[Labeller]
    causes_in_doubt: bool = False
    decided: int = 0
    unclear: int = 0

    @property
    def is_mostly_unclear(self) -> bool:
        """The few that were decided are then no fair sample: they may all be questions of one kind."""
        return self.unclear > self.decided > 0

    @property
    def warnings(self) -> list[str]:
        warnings = [each.warning for each in self.labellers if each.warning]
        if self.is_mostly_unclear:
            warnings.append(
                f"Only {self.decided:,} failures have a cause, and they are no fair sample of the "
                f"{self.unclear:,} unclear ones."
            )
        return warnings

    @property
    def corrections(self) -> list[str]:
        return [each.correction for each in self.labellers if each.correction]


def deciding_audit(store: Store, teacher_key: str) -> Audit | None:
    rows = store.rows("FROM audits WHERE teacher_key = ? AND decides", [teacher_key])
    return Audit.of_row(rows[0]) if rows else None


def trust_in(store: Store, run_id: str | None) -> Trust:
    with store.open() as database:
        given, used = (fetch_rows(database, _LABELS.format(view=view), [run_id]) for view in ("attributions", "causes"))
        stored = fetch_rows(database, "FROM audits ORDER BY cases_from = 'planted'")
        is_reviewed = any(row["teacher_key"] == PERSON for row in given)
        pairs = fetch_rows(database, _AGAINST_A_PERSON, [run_id]) if is_reviewed else []
    against_a_person: dict[str, Confusion] = defaultdict(dict)
    for row in pairs:
        against_a_person[row["teacher_key"]].setdefault(row["known"], {})[row["said"]] = row["n"]

    def counts(rows: list[Row], key: str) -> dict[str, int]:
        return dict(sorted((row["cause"], row["n"]) for row in rows if row["teacher_key"] == key))

    names = {row["teacher_key"]: public_name(row["teacher"]) for row in stored + used + given}
    namesakes, found = Counter(names.values()), []
    for key, name in names.items():
        audits = [Audit.of(CaseSet.REVIEW, against_a_person[key])] if key in against_a_person else []
        audits += [Audit.of_row(row) for row in stored if row["teacher_key"] == key]
        # Probes that only overruled a teacher have no labels of their own.
        causes, doubt = counts(given, key) or counts(used, key), _doubt(key, audits)
        corrected = (None, None) if doubt else _corrected(causes, audits)
        shown = name if namesakes[name] == 1 else f"{name} ({key})"
        found.append(Labeller(shown, key, causes, diagnosed(counts(used, key)), audits, doubt, *corrected))
    decided = sum(each.in_use for each in found)
    return Trust(
        labellers=sorted(found, key=lambda each: (-each.in_use, each.teacher)),
        causes_in_doubt=sum(each.in_use for each in found if each.doubt) > _MOST_IN_DOUBT * decided,
        decided=decided,
        unclear=sum(row["n"] for row in used if row["cause"] == Cause.UNCLEAR),
    )


def _doubt(teacher_key: str, audits: Sequence[Audit]) -> str | None:
    """As the end of a sentence about the labeller. A person's labels cannot lift a failed audit."""
    decided = [audit for audit in audits if audit.verdict is not Verdict.UNDECIDED]
    deciding = [audit for audit in decided if audit.cases_from is not CaseSet.REVIEW][:1]
    for audit in deciding + decided[:1]:
        if audit.verdict is Verdict.FAILED:
            return f"is no better than guessing on {audit.cases_from.noun}"
    return None if decided or teacher_key in (PERSON, PROBE) else "has not passed an audit"


def _corrected(causes: dict[str, int], audits: Sequence[Audit]) -> tuple[Rate | None, CaseSet | None]:
    audit = next((audit for audit in audits if audit.verdict is Verdict.PASSED), None)
    if audit is None or not diagnosed(causes):
        return None, None
    correct = corrected_by_sample if audit.cases_from is CaseSet.REVIEW else corrected_by_recall
    share = correct(causes, audit.confusion)
    return share, audit.cases_from if share else None
