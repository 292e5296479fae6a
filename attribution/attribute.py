"""`attribute`: label the cause of each failure."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..core.claims import claim
from ..core.errors import GproError, UsageError
from ..core.layout import Layout, PathLike
from ..core.progress import Progress
from ..inference.backends import choose_engine
from ..inference.regrading import regrade
from ..inference.tasks import Backend
from ..store.database import Store
from ..store.runs import Run, mined_run
from ..store.summaries import RunSummary, summarise_run
from .failures import DEFAULT_LIMIT, Failure, Label, read_failures
from .probes import PROBE, probe_failures

if TYPE_CHECKING:
    from ..models.loading import ModelLoader


@dataclass(frozen=True)
class AttributeResult:
    """`causes` and `problems` count all of this teacher's outcomes for the run, earlier ones too."""

    teacher: str
    causes: dict[str, int]
    problems: dict[str, int]
    run: RunSummary


def attribute(
    teacher: str,
    *,
    servers: Sequence[str] = (),
    model: PathLike | None = None,
    concurrency: int = 16,
    confirm: Callable[[str], bool] | None = None,
    limit: int | None = DEFAULT_LIMIT,
    workspace: PathLike | None = None,
    loader: "ModelLoader | None" = None,
) -> AttributeResult:
    """Label the first `limit` failures (None for all) of the latest mined model, or of `model`."""
    if limit is not None and limit < 1:
        raise UsageError("--limit must be at least 1.")
    store = Store(Layout.at(workspace))
    run = mined_run(store, model)
    regrade(store)
    if teacher == PROBE:
        if summarise_run(store, run.run_id).failed:
            _probe(store, run, limit, servers, loader)
        return _result(store, run, teacher, PROBE)

    from ..inference.endpoints import require_key
    from .teacher import Teacher, ask_teacher

    asked = Teacher.named(teacher, servers)
    with claim(store.layout.root / f"labels-{run.run_id}-{asked.key}.lock", f"Labelling by {teacher}"):
        count, failures = read_failures(store, run.run_id, limit, unless_labelled_by=asked.key)
        if count:
            require_key(asked.endpoint)
            question = f"Send {count:,} failures, with their images, to {asked.model} at {asked.endpoint.hosts}?"
            if confirm is not None and not asked.endpoint.is_on_this_machine and not confirm(question):
                raise GproError("Nothing was sent.")
            with store.draining(), Progress("Labelling", count) as progress:

                def keep(failure: Failure, label: Label) -> None:
                    store.write(labels=[label.row(run.run_id, failure.question.sample_id, teacher, asked.key)])
                    progress.advance()

                ask_teacher(asked, failures, run.ask.image_fit, concurrency, keep)
    return _result(store, run, teacher, asked.key)


def _probe(store: Store, run: Run, limit: int | None, servers: Sequence[str], loader: "ModelLoader | None") -> None:
    failures = list(read_failures(store, run.run_id, limit, probeable=True)[1])
    if not failures:
        raise GproError(
            "Probes need rows with `facts` or a `description`, and no failure has either. Name one with "
            "`ingest --column description=COLUMN`, or use a teacher: --teacher gpt-4, or a local one with "
            "--teacher MODEL --server URL."
        )

    def start_student() -> Backend:
        served_at = (servers or run.servers) if run.servers else ()
        engine = choose_engine(run.model, store.layout, servers=served_at, loader=loader)
        if engine.spec.identity != run.identity:
            raise GproError(f"{run.location} has changed since it was mined. Mine it again before probing.")
        return engine.start()

    # Responses to probes are kept, so all labels are derived anew for free, and follow edited facts.
    labels = probe_failures(store, run, start_student, failures)
    stored = store.rows("FROM labels WHERE run_id = ? AND teacher_key = ?", [run.run_id, PROBE])
    unchanged = {(row["sample_id"], row["cause"], row["evidence"]) for row in stored}
    store.write(
        labels=[
            label.row(run.run_id, failure.question.sample_id, PROBE, PROBE)
            for failure, label in zip(failures, labels, strict=True)
            if (failure.question.sample_id, label.cause, label.evidence) not in unchanged
        ]
    )


def _result(store: Store, run: Run, teacher: str, teacher_key: str) -> AttributeResult:
    rows = store.rows(
        "SELECT cause, problem FROM labels SEMI JOIN (FROM results WHERE result = 'failed') USING (run_id, sample_id) "
        "WHERE run_id = ? AND teacher_key = ?",
        [run.run_id, teacher_key],
    )
    causes = Counter(row["cause"] for row in rows if row["cause"])
    problems = Counter(row["problem"] for row in rows if row["problem"])
    return AttributeResult(
        teacher, dict(causes.most_common()), dict(problems.most_common()), summarise_run(store, run.run_id)
    )
