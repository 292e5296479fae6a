"""`audit-teacher`: score a teacher on failures whose cause is known, before paying for a large run."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ..core.errors import UsageError
from ..core.layout import Layout, PathLike
from ..models.loader import ModelLoader
from ..store.database import Store
from .agreement import Confusion, wilson_interval
from .failures import AUDIT_FIT, AUDIT_RUN, Failures
from .planted import planted_failures
from .teachers.labelling import Estimate, RequestOptions, label_failures
from .teachers.recognition import recognise_teacher
from .teachers.teacher import choose_teacher

NO_LABEL = "no label"


@dataclass(frozen=True)
class Rate:
    """With its 95% interval."""

    share: float
    low: float
    high: float


@dataclass(frozen=True)
class AuditResult:
    """`confusion` is by planted cause, then the teacher's. `right` is by planted cause, and for `all`."""

    teacher: str
    estimate: Estimate
    confusion: Confusion
    right: dict[str, Rate]


def audit_teacher(
    teacher: str,
    *,
    cases: int = 100,
    servers: Sequence[str] = (),
    prompt: str | None = None,
    reply_tokens: int | None = None,
    concurrency: int = 16,
    max_cost: float | None = None,
    dry_run: bool = False,
    yes: bool = False,
    workspace: PathLike | None = None,
    loader: ModelLoader | None = None,
) -> AuditResult:
    """The teacher is asked exactly as `attribute` would ask it. A reply with no label counts as a miss."""
    if cases < 2:
        raise UsageError("--cases must be at least 2.")
    options = RequestOptions(concurrency, max_cost=max_cost, dry_run=dry_run, yes=yes)
    layout = Layout.at(workspace)
    chosen, store = choose_teacher(teacher, layout, servers, prompt, reply_tokens), Store(layout, create=True)
    chosen = recognise_teacher(store, chosen, options)
    planted = {failure.question.sample_id: (cause, failure) for cause, failure in planted_failures(cases)}

    def outcomes() -> dict[str, str]:
        rows = store.rows("FROM labels WHERE run_id = ? AND teacher_key = ?", [AUDIT_RUN, chosen.key])
        return {row["sample_id"]: row["cause"] or NO_LABEL for row in rows if row["sample_id"] in planted}

    def pending() -> Failures:
        done = outcomes()
        left = [failure for sample_id, (_, failure) in planted.items() if sample_id not in done]
        return Failures(len(left), iter(left))

    estimate = label_failures(store, chosen, AUDIT_RUN, AUDIT_FIT, pending, options, loader)
    pairs = Counter((str(planted[sample_id][0]), said) for sample_id, said in outcomes().items())
    confusion: Confusion = {}
    for (cause, said), count in sorted(pairs.items()):
        confusion.setdefault(cause, {})[said] = count
    tallies = {cause: (row.get(cause, 0), sum(row.values())) for cause, row in confusion.items()}
    if tallies:
        tallies["all"] = (sum(hits for hits, _ in tallies.values()), pairs.total())
    right = {name: Rate(hits / total, *wilson_interval(hits, total)) for name, (hits, total) in tallies.items()}
    return AuditResult(teacher, estimate, confusion, right)
