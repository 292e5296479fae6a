"""Recognising a served student by its stored greedy answers."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial

from ..core.errors import GproError
from ..core.records import Question, Reply
from ..models.catalog import ModelSpec
from ..prompts.templates import student_message
from ..store.database import Store
from ..store.runs import Run, answered_runs
from ..store.sources import QuestionMaker
from .chat import image_part, user_content
from .endpoints import server_endpoint
from .recognition import Subject, recognise
from .served import StudentClient
from .tasks import GREEDY, Attempt
from .witnesses import Said, Witness

WITNESSES = 48
_CONCURRENCY = 16

# Right and wrong answers in turn: a fine-tune may differ from its base only on one kind.
_MINED = """
WITH chosen AS (
    SELECT sample_id, row_number() OVER (PARTITION BY outcome = 'correct' ORDER BY sample_id) AS turn
    FROM grades SEMI JOIN sample_index USING (sample_id) WHERE run_id = $run_id AND rollout = 0
    ORDER BY turn, sample_id LIMIT $limit
)
SELECT source, question, choices, answer, also_accepted, images, response, reasoning, finish_reason
FROM chosen JOIN samples USING (sample_id)
JOIN (FROM responses WHERE run_id = $run_id AND rollout = 0) USING (input_id)
ORDER BY turn, sample_id
"""

_EXAMINED = """
SELECT input_id, response, reasoning, finish_reason
FROM responses SEMI JOIN (SELECT unnest($inputs::VARCHAR[]) AS input_id) USING (input_id)
WHERE run_id = $run_id AND rollout = 0 ORDER BY input_id LIMIT $limit
"""


def recognise_student(store: Store, run: Run, spec: ModelSpec, exam: Sequence[Question] | None = None) -> Run:
    """`run`, for the model that its servers now hold. An evaluation's questions are not stored, so it gives them."""
    return run.model_copy(update={"variant": _variant(store, run, spec, exam, lambda _: True)})


def check_student(store: Store, mined: Run, spec: ModelSpec, servers: Sequence[str]) -> None:
    """Refuse servers that hold another model than the one that was mined."""
    there = mined.model_copy(update={"servers": tuple(servers)})
    if _variant(store, there, spec, None, lambda variant: variant == mined.variant) != mined.variant:
        raise GproError(
            f"{server_endpoint(servers).hosts} does not serve the {mined.model} that was mined. Serve that model "
            "again, and give its address with --server."
        )


def _variant(
    store: Store, run: Run, spec: ModelSpec, exam: Sequence[Question] | None, may_be: Callable[[int], bool]
) -> int:
    namesakes = [each for each in answered_runs(store, run.purpose) if each.identity == run.identity]

    def witnesses(variant: int) -> list[Witness[StudentClient]] | None:
        if not (runs := [each for each in namesakes if each.variant == variant]):
            return None
        found: list[Witness[StudentClient]] = []
        for each in runs if may_be(variant) else []:
            found += _witnesses(store, each, exam, WITNESSES - len(found)) if len(found) < WITNESSES else []
        return found

    subject = Subject(
        f"{run.purpose} {run.identity}",
        (spec.name, spec.location),
        witnesses,
        lambda endpoint: StudentClient(spec, endpoint, _CONCURRENCY),
    )
    return recognise(store, subject, server_endpoint(run.servers))


def _witnesses(store: Store, run: Run, exam: Sequence[Question] | None, limit: int) -> list[Witness[StudentClient]]:
    chosen = {"run_id": run.run_id, "limit": limit}
    if exam is None:
        rows = store.rows(_MINED, chosen)
        questions = list(map(QuestionMaker(store), rows))
    else:
        by_input = {question.input_id: question for question in exam}
        rows = store.rows(_EXAMINED, chosen | {"inputs": list(by_input)})
        questions = [by_input[row["input_id"]] for row in rows]
    return [
        Witness(
            _said(question, Reply(row["response"], row["finish_reason"], None, reasoning=row["reasoning"])),
            partial(_ask, run, question),
        )
        for question, row in zip(questions, rows, strict=True)
    ]


async def _ask(run: Run, question: Question, client: StudentClient) -> Said:
    message = student_message(run.ask.prompt, question)
    content = await asyncio.to_thread(user_content, message, partial(image_part, fit=run.ask.image_fit))
    (answer,) = await client.answers(run, question, content, [GREEDY])
    return _said(question, answer.reply)


def _said(question: Question, reply: Reply) -> Said:
    return Said((reply.reasoning or "") + reply.text, Attempt.graded(question, GREEDY, reply).grade.extracted)
