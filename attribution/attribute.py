"""`attribute`: label the cause of each failure."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from ..core.errors import UsageError
from ..core.layout import Layout, PathLike
from ..inference.engine import student_starter
from ..inference.keeping import keeping_engines
from ..inference.runner import regrade
from ..models.loader import ModelLoader
from ..remote.spending import total_spending
from ..store.database import Store
from ..store.runs import mined_run, now
from ..store.selection import RowSelection
from ..store.summaries import RunSummary, summarise_run
from .agreement import Agreement, agreements
from .audit import overrule_audit, with_audit
from .failures import DEFAULT_LIMIT, PROBE, first_failures, pending_failures
from .habits import count_habits
from .probes.labelling import label_by_probes
from .probes.verification import verify_labels
from .teachers.job import Work
from .teachers.labelling import Estimate, RequestOptions, label_failures
from .teachers.recognition import recognise_teacher
from .teachers.teacher import choose_teacher
from .trust import Trust, trust_in


@dataclass(frozen=True)
class AttributeResult:
    """`causes` and `problems` count all of this teacher's outcomes for the run, earlier ones too."""

    teacher: str
    causes: dict[str, int]
    problems: dict[str, int]
    run: RunSummary
    habits: dict[str, int]
    trust: Trust
    agreements: list[Agreement]
    workspace_spending: float
    estimate: Estimate | None  # Made before anything was sent.

    @property
    def remaining(self) -> int:
        return self.run.failed - sum(self.causes.values()) - sum(self.problems.values())


@keeping_engines()
def attribute(
    teacher: str,
    *,
    model: PathLike | None = None,
    limit: int | None = DEFAULT_LIMIT,
    within: RowSelection | None = None,
    servers: Sequence[str] = (),
    prompt: str | None = None,
    reply_tokens: int | None = None,
    concurrency: int = 16,
    batch: bool = False,
    queue_tokens: int | None = None,
    max_cost: float | None = None,
    dry_run: bool = False,
    yes: bool = False,
    retry_problems: bool = False,
    verify: bool | None = None,
    skip_audit: bool = False,
    workspace: PathLike | None = None,
    loader: ModelLoader | None = None,
) -> AttributeResult:
    """Label the first `limit` failures (None for all) of the latest mined model, or of `model`.

    `within` keeps it to some of the rows.

    Unless `yes` is set, this asks before it spends money or sends images off the machine. A teacher that has not
    passed an audit sits a short one first, and labels nothing if it fails, unless `skip_audit` is set. The facts
    that it reads are then put to the student, if that is at hand. `verify` insists on that, or leaves it out.
    """
    if limit is not None and limit < 1:
        raise UsageError("--limit must be at least 1.")
    if teacher == PROBE and (batch or verify or prompt):
        raise UsageError("--batch, --verify and --prompt are for a teacher model. Leave them out with --teacher probe.")
    options = RequestOptions(concurrency, batch, queue_tokens, max_cost, dry_run, yes)
    store = Store(Layout.at(workspace))
    run = mined_run(store, model)
    regrade(store)

    key, estimate = PROBE, None
    if teacher != PROBE:
        chosen = recognise_teacher(store, choose_teacher(teacher, store.layout, servers, prompt, reply_tokens), options)
        key = chosen.key
        retry_before = now() if retry_problems else None
        work = Work(
            run.run_id,
            run.ask.image_fit,
            partial(pending_failures, store, run.run_id, limit, key, retry_before, within),
        )
        if skip_audit and not dry_run:
            overrule_audit(store, chosen, overruled=True)
        works = [work] if skip_audit else with_audit(store, chosen, work, options, retry_before)
        estimate = label_failures(store, chosen, works, options, loader)
        if verify is not False and not dry_run:
            verify_labels(store, run, key, student_starter(store, run, (), loader), insist=bool(verify))
    elif dry_run:
        rows = first_failures(store, run.run_id, limit, within).total
        estimate = Estimate(PROBE, "this machine", rows, 0, 0, 0.0, total_spending(store))
    elif summarise_run(store, run.run_id).failed:
        label_by_probes(store, run, limit, within, student_starter(store, run, servers, loader))

    def counts(column: str, view: str) -> dict[str, int]:
        query = f"SELECT {column}, count(*) AS n FROM {view} WHERE run_id = ? AND teacher_key = ? GROUP BY 1 ORDER BY 1"
        return {row[column]: row["n"] for row in store.rows(query, [run.run_id, key])}

    return AttributeResult(
        teacher=teacher,
        causes=counts("cause", "attributions"),
        problems=counts("problem", "label_problems"),
        run=summarise_run(store, run.run_id),
        habits=count_habits(store, run.run_id),
        trust=trust_in(store, run.run_id),
        agreements=agreements(store, run.run_id),
        workspace_spending=total_spending(store),
        estimate=estimate,
    )
