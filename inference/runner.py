"""Ask, grade, store. Each result is on disk as soon as it exists, so a rerun does only what is missing."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import pyarrow as pa

from ..core.claims import claim
from ..core.progress import Progress
from ..core.records import Question, Reply
from ..store.database import Store, fetch_rows
from ..store.runs import Run, save_run
from ..store.spool import Row
from .tasks import GREEDY, Answer, Attempt, Backend, Skip, Task


class _Recorder:
    """Stores replies at once. A grade that comes after its reply waits for the next write: if a kill loses it,
    `regrade` makes it again."""

    def __init__(self, store: Store, run: Run, progress: Progress) -> None:
        self._store, self._run_id, self._progress = store, run.run_id, progress
        self._ungraded: set[tuple[str, int]] = set()
        self._grades: list[Row] = []
        self._greedy: Counter[bool] = Counter()

    def deliver(self, results: Sequence[Answer | Skip], finished: int) -> None:
        responses, errors = [], []
        for result in results:
            if isinstance(result, Skip):
                errors.append(_error_row(self._run_id, result))
                continue
            if (key := (result.question.sample_id, result.rollout)) not in self._ungraded:
                responses.append(_response_row(self._run_id, result))
            if isinstance(result, Attempt):
                self._ungraded.discard(key)
                self._grades.append(result.grade_row(self._run_id, result.question.sample_id))
                self._greedy[result.grade.correct] += result.rollout == GREEDY
            else:
                self._ungraded.add(key)
        if responses or errors:
            self.write(responses=responses, ask_errors=errors)
        if finished:
            answered = self._greedy.total()
            self._progress.advance(finished, f"{self._greedy[True] / answered:.0%} right" if answered else "")

    def write(self, **tables: list[Row]) -> None:
        if tables or self._grades:
            self._store.write(**tables, grades=self._grades)
            self._grades = []


def run_tasks(store: Store, run: Run, backend: Backend, tasks: Iterable[Task], progress: Progress) -> None:
    recorder = _Recorder(store, run, progress)
    with store.draining(), progress:
        try:
            backend.work(run, tasks, recorder.deliver)
        finally:
            recorder.write()


def answer_once(
    store: Store, run: Run, start_backend: Callable[[], Backend], questions: Sequence[Question], label: str
) -> list[Attempt | None]:
    """Each question's greedy attempt, or None if it cannot be asked. The model starts only if one is missing."""
    with claim(store.layout.run_lock(run.run_id), f"{label} {run.model}"):
        save_run(store, run)
        distinct = {question.input_id: question for question in questions}
        replies = _stored_replies(store, run, list(distinct))
        if missing := [Task(question) for input_id, question in distinct.items() if input_id not in replies]:
            backend = start_backend()
            run_tasks(store, run, backend, missing, Progress(label, len(distinct), done=len(replies)))
            replies = _stored_replies(store, run, list(distinct))
    return [
        Attempt.graded(question, GREEDY, replies[question.input_id]) if question.input_id in replies else None
        for question in questions
    ]


def _stored_replies(store: Store, run: Run, input_ids: Sequence[str]) -> dict[str, Reply]:
    with store.open() as database:
        database.register("wanted", pa.table({"input_id": pa.array(input_ids, pa.string())}))
        query = "FROM responses SEMI JOIN wanted USING (input_id) WHERE run_id = ? AND rollout = 0"
        rows = fetch_rows(database, query, [run.run_id])
    return {
        row["input_id"]: Reply(
            row["response"],
            row["finish_reason"],
            row["tokens"],
            row["route_counts"] and tuple(row["route_counts"]),
            row["reasoning"],
        )
        for row in rows
    }


def _response_row(run_id: str, answer: Answer) -> Row:
    reply = answer.reply
    return {
        "run_id": run_id,
        "input_id": answer.question.input_id,
        "rollout": answer.rollout,
        "response": reply.text,
        "reasoning": reply.reasoning,
        "finish_reason": reply.finish_reason,
        "tokens": reply.tokens,
        "route_counts": reply.route_counts,
    }


def _error_row(run_id: str, skip: Skip) -> Row:
    return {
        "run_id": run_id,
        "input_id": skip.question.input_id,
        "reason": skip.reason,
        "detail": skip.detail,
    }
