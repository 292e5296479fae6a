"""The failures to label, in the workspace's fair order, and the labels given to them."""

from collections.abc import Iterator
from dataclasses import dataclass

from ..core.records import Cause, Fact, Question
from ..store.database import Store
from ..store.runs import now
from ..store.sources import QuestionMaker
from ..store.spool import Row

DEFAULT_LIMIT = 50_000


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


def read_failures(
    store: Store,
    run_id: str,
    limit: int | None,
    *,
    probeable: bool = False,
    unless_labelled_by: str | None = None,
) -> tuple[int, Iterator[Failure]]:
    """Of the first `limit` failures, those that the teacher with this key has no outcome for yet."""
    query = """
    WITH chosen AS (
        SELECT sample_id, run_id, results.input_id, results.place FROM results JOIN samples USING (sample_id)
        WHERE run_id = $run_id AND result = 'failed' AND NOT results.held_out
            AND (NOT $probeable OR len(facts) > 0 OR description IS NOT NULL)
        ORDER BY results.place, sample_id LIMIT $limit
    )
    SELECT source, question, choices, answer, also_accepted, images, facts, description, response, reasoning
    FROM chosen
    ANTI JOIN (FROM labels WHERE teacher_key = $teacher_key) USING (run_id, sample_id)
    JOIN (FROM responses WHERE rollout = 0) USING (run_id, input_id)
    JOIN samples USING (sample_id)
    ORDER BY chosen.place, sample_id
    """
    make_question = QuestionMaker(store)
    parameters = {"run_id": run_id, "limit": limit, "probeable": probeable, "teacher_key": unless_labelled_by}
    snapshot = store.snapshot(query, parameters)
    return snapshot.count, (
        Failure(
            make_question(row),
            row["response"],
            row["reasoning"],
            tuple(Fact(**fact) for fact in row["facts"]),
            row["description"],
        )
        for row in snapshot.rows
    )
