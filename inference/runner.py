"""Ask, grade and store, and grade stored responses again when a gold or the grader changes.

Each result is on disk as soon as it exists, so a rerun does only what is missing.
"""

import random
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import pyarrow as pa

from ..core.console import Progress
from ..core.iterables import batched
from ..core.locks import claim
from ..core.records import Question, Reply
from ..data.graders import grades_key, read_grader
from ..store.database import Store, fetch_rows
from ..store.reuse import reuse_greedy_answers, share_labels
from ..store.runs import Purpose, Run, save_run
from ..store.sources import read_sources
from ..store.spool import Row
from .keeping import keeping_engines
from .tasks import GREEDY, Answer, Attempt, Backend, Skip, Task


def run_tasks(store: Store, run: Run, backend: Backend, tasks: Iterable[Task], progress: Progress) -> None:
    run_id, is_evaluation, clock = run.run_id, run.purpose is Purpose.EVALUATE, [time.monotonic()]
    greedy: Counter[bool] = Counter()
    # Stored ahead of their grades. If a kill comes between the two, `regrade` makes the grade.
    ungraded: set[tuple[str, int]] = set()

    def deliver(results: Sequence[Answer | Skip], finished: int) -> None:
        answers = {(each.question.input_id, each.rollout): each for each in results if isinstance(each, Answer)}
        attempts = [result for result in results if isinstance(result, Attempt)]
        new, seconds = [answer for key, answer in answers.items() if key not in ungraded], 0.0
        if new:  # Wall-clock time, shared out among the answers that it brought.
            seconds, clock[0] = (time.monotonic() - clock[0]) / len(new), time.monotonic()
        if results:
            store.write(
                responses=[_response_row(run_id, answer, is_evaluation, seconds) for answer in new],
                grades=[attempt.grade_row(run_id, attempt.question.sample_id) for attempt in attempts],
                ask_errors=[_error_row(run_id, result) for result in results if isinstance(result, Skip)],
            )
        ungraded.update(answers)
        ungraded.difference_update((attempt.question.input_id, attempt.rollout) for attempt in attempts)
        if not is_evaluation:  # Which a benchmark's own rule scores.
            greedy.update(
                attempt.grade.correct for attempt in attempts if attempt.rollout == GREEDY and attempt.question.answers
            )
        progress.advance(finished, f"{greedy[True] / greedy.total():.0%} right" if greedy else "")

    with store.draining(), progress:
        backend.work(run, tasks, deliver)


@keeping_engines()
def replies_to(
    store: Store, run: Run, start_backend: Callable[[], Backend], questions: Sequence[Question], label: str
) -> dict[str, Reply]:
    """Greedy replies by input id, for the questions that can be asked. The model starts only if one is missing."""
    with claim(store.layout.run_lock(run.run_id), f"Asking {run.model} in this way"):
        save_run(store, run)
        distinct = {question.input_id: question for question in questions}
        reuse_greedy_answers(store, run, "SELECT unnest($inputs::VARCHAR[]) AS input_id", {"inputs": list(distinct)})
        replies = _stored_replies(store, run, list(distinct))
        if missing := _tasks(store, run, [question for key, question in distinct.items() if key not in replies]):
            backend = start_backend()
            run_tasks(store, run, backend, missing, Progress(label, len(distinct), done=len(replies)))
            replies = _stored_replies(store, run, list(distinct))
    return replies


def _tasks(store: Store, run: Run, questions: Sequence[Question]) -> list[Task]:
    """Those that were skipped before come last, so that they cannot keep the others from being asked."""
    skipped = {row["input_id"] for row in store.rows("SELECT input_id FROM ask_errors WHERE run_id = ?", [run.run_id])}
    again = [Task(question, skipped_before=True) for question in questions if question.input_id in skipped]
    random.shuffle(again)
    return [Task(question) for question in questions if question.input_id not in skipped] + again


def temperature_note(store: Store, run: Run) -> str | None:
    """What the user must know about a model that cannot be asked greedily."""
    if not run.servers or not store.rows(
        "FROM responses WHERE run_id = ? AND temperature_refused LIMIT 1", [run.run_id]
    ):
        return None
    return f"{run.model} takes no temperature, so none of its answers is greedy: all are sampled as its server chooses."


def answer_once(
    store: Store, run: Run, start_backend: Callable[[], Backend], questions: Sequence[Question], label: str
) -> list[Attempt | None]:
    """Each question's graded greedy attempt, or None if it cannot be asked."""
    replies = replies_to(store, run, start_backend, questions, label)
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
            row["pieces"] and tuple(row["pieces"]),
            row["routes"] and tuple(row["routes"]),
        )
        for row in rows
    }


def _response_row(run_id: str, answer: Answer, details: bool, seconds: float) -> Row:
    """Each token's routes are `details` that would double the size of a mined corpus."""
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
        "seconds": seconds + answer.saved_seconds,
        "temperature_refused": answer.temperature_refused,
    } | ({"pieces": reply.pieces, "routes": reply.routes} if details else {})


def _error_row(run_id: str, skip: Skip) -> Row:
    return {
        "run_id": run_id,
        "input_id": skip.question.input_id,
        "reason": skip.reason,
        "detail": skip.detail,
        "rollout": skip.rollout,
    }


_UNGRADED = """
SELECT run_id, input_id, rollout, sample_id
FROM (SELECT run_id, input_id, rollout FROM responses SEMI JOIN (FROM runs WHERE purpose = 'mine') USING (run_id))
JOIN sample_index USING (input_id)
JOIN (SELECT unnest($sources::VARCHAR[]) AS source, unnest($graders::VARCHAR[]) AS grader) USING (source)
ANTI JOIN grades USING (run_id, sample_id, rollout, grader)
"""

_WITH_TEXT = f"""
SELECT run_id, rollout, sample_id, source, response, finish_reason, question, choices, answer, also_accepted
FROM ({_UNGRADED}) JOIN responses USING (run_id, input_id, rollout) JOIN samples USING (sample_id)
"""


def regrade(store: Store) -> int:
    """Bring every mined response's grade and labels up to date; return how many responses had to be graded."""
    share_labels(store)
    graders = {name: read_grader(record.grader) for name, record in read_sources(store).items()}
    parameters = {"sources": list(graders), "graders": list(map(grades_key, graders.values()))}
    if not store.rows(f"{_UNGRADED} LIMIT 1", parameters):
        return 0
    stale = store.snapshot(_WITH_TEXT, parameters)
    with store.draining(), Progress("Regrading", stale.count, unit="responses") as progress:
        for rows in batched(stale.rows, 2000):
            grades = []
            for row in rows:
                answers = (row["answer"], *row["also_accepted"])
                question = Question(row["question"], answers, tuple(row["choices"]), grader=graders[row["source"]])
                attempt = Attempt.graded(question, row["rollout"], Reply(row["response"], row["finish_reason"], None))
                grades.append(attempt.grade_row(row["run_id"], row["sample_id"]))
            store.write(grades=grades)
            progress.advance(len(rows))
    return stale.count
