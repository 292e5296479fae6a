"""Running probes over a workspace's failures: as a teacher of their own, or to check another."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from ..core.errors import GproError
from ..core.records import Fact
from ..grading import grader_version
from ..inference.backends import choose_engine
from ..inference.tasks import Backend, Deliver, Task
from ..models.loader import ModelLoader
from ..store.database import Store
from ..store.runs import Run
from ..store.spool import Row
from .failures import PROBE, Failure, Label, failures_by_id, probeable_failures
from .probes import checkable, probe_failures


def student_starter(
    store: Store, run: Run, servers: Sequence[str], loader: ModelLoader | None
) -> Callable[[], Backend]:
    """Finds the mined model again. One that was served is asked where it was, or at `servers`."""

    def start() -> Backend:
        served_at = (servers or run.servers) if run.servers else ()
        engine = choose_engine(run.model, store.layout, servers=served_at, loader=loader)
        if engine.spec.identity != run.identity:
            raise GproError(f"{run.location} has changed since it was mined. Mine it again before probing.")
        return engine.start()

    return start


def label_by_probes(store: Store, run: Run, limit: int | None, start_student: Callable[[], Backend]) -> None:
    failures = list(probeable_failures(store, run.run_id, limit).rows)
    if not failures:
        raise GproError(
            "Probes need rows with `facts` or a `description`, and no failure has either. Name one with "
            "`ingest --column description=COLUMN`, or use a teacher: --teacher gpt-4, --teacher MODEL --server URL, "
            "or a local one such as --teacher qwen2.5-vl-7b."
        )
    update_probe_labels(store, run)
    # Responses to probes are kept, so all labels are derived anew for free, and follow edited facts.
    labels = probe_failures(store, run, start_student, failures)
    stored = store.rows("FROM labels WHERE run_id = ? AND teacher_key = ?", [run.run_id, PROBE])
    unchanged = {(row["sample_id"], row["cause"], row["evidence"]) for row in stored}
    store.write(
        labels=[
            _probe_row(run, failure, label)
            for failure, label in zip(failures, labels, strict=True)
            if (failure.question.sample_id, label.cause, label.evidence) not in unchanged
        ]
    )


def _graded_by() -> str:
    return f"grader {grader_version()}"


def _probe_row(run: Run, failure: Failure, label: Label) -> Row:
    return replace(label, teacher_model=_graded_by()).row(run.run_id, failure.question.sample_id, PROBE, PROBE)


class _StoredRepliesOnly:
    def work(self, run: Run, tasks: Iterable[Task], deliver: Deliver) -> None:
        """Asks nothing."""


def update_probe_labels(store: Store, run: Run) -> None:
    """Derive again, from the stored replies, the probes' labels that an older grader decided."""
    query = (
        "SELECT sample_id, labelled_at FROM attributions "
        "SEMI JOIN (FROM samples WHERE len(facts) > 0 OR description IS NOT NULL) USING (sample_id) "
        "WHERE run_id = ? AND teacher_key = ? AND teacher_model IS DISTINCT FROM ?"
    )
    times = {row["sample_id"]: row["labelled_at"] for row in store.rows(query, [run.run_id, PROBE, _graded_by()])}
    if not times:
        return
    failures = list(failures_by_id(store, run.run_id, list(times)).values())
    # Each keeps its time, or it would overrule a teacher's label that came later.
    store.write(
        labels=[
            _probe_row(run, failure, label) | {"labelled_at": times[failure.question.sample_id].isoformat()}
            for failure, label in zip(failures, probe_failures(store, run, _StoredRepliesOnly, failures), strict=True)
            if label.cause is not None
        ]
    )


def verify_labels(store: Store, run: Run, teacher_key: str, start_student: Callable[[], Backend]) -> None:
    """Put the teacher's visual facts to the student. What that shows is kept beside the label, not in its place."""
    rows = store.rows(
        "SELECT sample_id, facts FROM attributions "
        "WHERE run_id = ? AND teacher_key = ? AND cause IN ('perception', 'reasoning') AND len(facts) > 0",
        [run.run_id, teacher_key],
    )
    by_id = failures_by_id(store, run.run_id, [row["sample_id"] for row in rows])
    failures = [
        replace(by_id[row["sample_id"]], facts=facts)
        for row in rows
        if checkable(facts := tuple(Fact(**fact) for fact in row["facts"]))
    ]
    if not failures:
        raise GproError("This teacher's labels hold no visual facts to verify. Use a teacher that takes --prompt full.")
    key = {"run_id": run.run_id, "teacher_key": teacher_key}
    store.write(
        verifications=[
            key | {"sample_id": failure.question.sample_id, "cause": label.cause, "evidence": label.evidence}
            for failure, label in zip(failures, probe_failures(store, run, start_student, failures), strict=True)
        ]
    )
