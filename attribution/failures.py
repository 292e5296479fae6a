"""The failures to label, in the workspace's fair order, and the labels given to them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..core.records import Cause, Fact, Question
from ..core.settings import ImageFit
from ..store.database import Store
from ..store.reuse import share_labels
from ..store.runs import now
from ..store.selection import RowSelection, narrowing
from ..store.sources import QuestionMaker
from ..store.spool import Row

DEFAULT_LIMIT = 50_000
# Teachers that are not models. Each is its own key.
PROBE, PERSON = "probe", "person"
# Stands for a run in the labels of an audit's cases, whose images are shown at up to this size.
AUDIT_RUN, AUDIT_FIT = "audit", ImageFit(max_pixels=1024 * 1024)

_FAILURES = """
SELECT source, question, choices, answer, also_accepted, images, facts, description, response, reasoning
FROM ({chosen}) chosen
JOIN samples USING (sample_id)
JOIN (FROM responses WHERE run_id = $run_id AND rollout = 0) USING (input_id)
ORDER BY place, sample_id
"""

_FIRST_FAILURES = """
SELECT sample_id FROM results
WHERE run_id = $run_id AND result = 'failed' AND {within}
ORDER BY place, sample_id LIMIT $limit
"""

# A row in an open batch, of any run, is being paid for already.
_UNLABELLED = """
EXCEPT SELECT sample_id FROM labels
WHERE run_id = $run_id AND teacher_key = $teacher_key
    AND (cause IS NOT NULL OR $retry_before::TIMESTAMP IS NULL OR labelled_at >= $retry_before::TIMESTAMP)
EXCEPT SELECT unnest(sample_ids) FROM batches
WHERE teacher_key = $teacher_key AND outcome IS NULL
"""


@dataclass(frozen=True)
class Failure:
    question: Question
    response: str
    reasoning: str | None = None
    facts: tuple[Fact, ...] = ()
    description: str | None = None


@dataclass(frozen=True)
class Label:
    """A cause, or the `problem` that kept the teacher from giving one."""

    cause: Cause | None = None
    subtype: str | None = None
    evidence: str | None = None
    wrong_passage: str | None = None
    facts: tuple[Fact, ...] = ()
    solution: str | None = None
    problem: str | None = None
    teacher_model: str | None = None
    reply: str | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None

    def row(self, run_id: str, sample_id: str, teacher: str, teacher_key: str) -> Row:
        return vars(self) | {
            "run_id": run_id,
            "sample_id": sample_id,
            "teacher": teacher,
            "teacher_key": teacher_key,
            "facts": [fact._asdict() for fact in self.facts] or None,
            "labelled_at": now(),
        }


class Failures(NamedTuple):
    """Readable once."""

    total: int
    rows: Iterator[Failure]


def pending_failures(
    store: Store,
    run_id: str,
    limit: int | None,
    teacher_key: str,
    retry_before: str | None,
    within: RowSelection | None = None,
) -> Failures:
    """Of the first `limit` failures, those that this teacher has no outcome for.

    A problem met before the time `retry_before` counts as no outcome.
    """
    share_labels(store)  # A batch of another run may just have ended.
    condition, given = narrowing(within)
    chosen = f"({_FIRST_FAILURES.format(within=condition)}) {_UNLABELLED}"
    return _read(store, chosen, run_id=run_id, limit=limit, teacher_key=teacher_key, retry_before=retry_before, **given)


def first_failures(store: Store, run_id: str, limit: int | None, within: RowSelection | None = None) -> Failures:
    condition, given = narrowing(within)
    return _read(store, _FIRST_FAILURES.format(within=condition), run_id=run_id, limit=limit, **given)


def unlabelled_among(
    store: Store, failures: Sequence[Failure], run_id: str, teacher_key: str, retry_before: str | None
) -> Failures:
    """As `pending_failures`, for failures that need not be the workspace's."""
    query = f"SELECT unnest($sample_ids::VARCHAR[]) AS sample_id {_UNLABELLED}"
    given = {"run_id": run_id, "teacher_key": teacher_key, "retry_before": retry_before}
    rows = store.rows(query, given | {"sample_ids": [failure.question.sample_id for failure in failures]})
    wanted = {row["sample_id"] for row in rows}
    left = [failure for failure in failures if failure.question.sample_id in wanted]
    return Failures(len(left), iter(left))


def failures_by_id(store: Store, run_id: str, sample_ids: Sequence[str]) -> dict[str, Failure]:
    found = _read(store, "SELECT unnest($sample_ids::VARCHAR[]) AS sample_id", run_id=run_id, sample_ids=sample_ids)
    return {failure.question.sample_id: failure for failure in found.rows}


def _read(store: Store, chosen: str, **parameters: object) -> Failures:
    make_question = QuestionMaker(store)
    snapshot = store.snapshot(_FAILURES.format(chosen=chosen), parameters)
    rows = (
        Failure(
            make_question(row),
            row["response"],
            row["reasoning"],
            tuple(Fact(**fact) for fact in row["facts"]),
            row["description"],
        )
        for row in snapshot.rows
    )
    return Failures(snapshot.count, rows)
