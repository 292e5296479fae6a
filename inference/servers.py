"""A student behind OpenAI-compatible servers such as vLLM: asking it, and recognising it by its stored answers."""

import asyncio
import json
import logging
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial

from ..core.errors import GproError, RowError
from ..core.records import Picture, Question, Reply
from ..models.catalog import ModelSpec
from ..prompts.templates import student_message
from ..remote.chat import ChatReply, Choice, Json, image_part, user_content
from ..remote.client import ChatClient, FailureStreak, GaveUp, NoSuchModel, Rejected, work_through
from ..remote.endpoints import Endpoint, server_endpoint
from ..remote.recognition import ParsedReply, Replay, ServedName, recognise
from ..store.database import Store
from ..store.runs import Run, answered_runs
from ..store.sources import QuestionMaker
from .tasks import GREEDY, Answer, Attempt, Deliver, Skip, Task, attempt_seed

log = logging.getLogger(__name__)

REPLAYS = 48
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

_EVALUATED = """
SELECT input_id, response, reasoning, finish_reason
FROM responses SEMI JOIN (SELECT unnest($inputs::VARCHAR[]) AS input_id) USING (input_id)
WHERE run_id = $run_id AND rollout = 0 ORDER BY input_id LIMIT $limit
"""


class ServedBackend:
    def __init__(self, spec: ModelSpec, endpoint: Endpoint, concurrency: int) -> None:
        self._spec, self._endpoint, self._concurrency = spec, endpoint, concurrency
        self._client: StudentClient | None = None

    def give_up(self) -> None:
        """From any thread: `work` sends nothing more, and returns with its tasks unfinished."""
        if self._client is not None:
            self._client.stopping = True

    def work(self, run: Run, tasks: Iterable[Task], deliver: Deliver) -> None:
        log.info("Asking %s, %d requests at a time.", self._endpoint.hosts, self._concurrency)
        self._client = client = StudentClient(self._spec, self._endpoint, self._concurrency)
        streak, grading = FailureStreak(), asyncio.Lock()

        @lru_cache(maxsize=16)  # Rows about one image come together.
        def encoded(picture: Picture) -> asyncio.Future[Json]:
            return asyncio.get_running_loop().run_in_executor(None, image_part, picture, run.ask.image_fit)

        async def ask(task: Task, content: list[Json], rollouts: Sequence[int]) -> list[Attempt]:
            answers = await client.answers(run, task.question, content, rollouts)
            # Nothing was awaited since the reply came, so a kill repeats only requests that hold a slot.
            deliver(answers, 0)
            async with grading:  # One reply per turn of the loop: the requests that take the freed slots go first.
                await asyncio.sleep(0)
                attempts = [Attempt.graded(task.question, each.rollout, each.reply) for each in answers]
            deliver(attempts, 0)
            return attempts

        async def answer(task: Task) -> None:
            wanted = list(task.rollouts) if task.greedy_failed_before else [GREEDY]
            try:
                message = student_message(run.ask.prompt, task.question)
                images = {picture: await encoded(picture) for picture in message.pictures}
                content = user_content(message, images.__getitem__)
                if not task.greedy_failed_before:
                    (attempt,) = await ask(task, content, wanted)
                    streak.clear()
                    wanted = list(task.rollouts) if attempt.failed else []
                while wanted:  # A server may ignore n, and send one.
                    wanted = wanted[len(await ask(task, content, wanted)) :]
            except RowError as error:
                rollout, is_temporary = min(wanted, default=GREEDY), isinstance(error, GaveUp)
                deliver([Skip(task.question, error.reason, error.detail, rollout, is_temporary)], 1)
                # To reject a row again says nothing new about the server.
                if not (task.skipped_before and isinstance(error, Rejected)):
                    streak.add(error)
            else:
                deliver([], 1)
                streak.clear()

        work_through(client, tasks, answer)
        streak.check_none_gave_up()


class StudentClient(ChatClient):
    """Asks one model for attempts, and learns which names and settings its servers take."""

    def __init__(self, spec: ModelSpec, endpoint: Endpoint, concurrency: int) -> None:
        super().__init__(endpoint, concurrency)
        # Servers know a model by its hub id, unless they were told to use another name.
        self._name, self._other_name = spec.location, spec.name
        self._one_at_a_time = False

    async def answers(self, run: Run, question: Question, content: list[Json], rollouts: Sequence[int]) -> list[Answer]:
        """For the first of `rollouts`, and as many more as the server gives with it."""
        rollouts = rollouts[:1] if self._one_at_a_time else rollouts
        name = self._name
        try:
            reply = await self.complete(*_request(name, run, question, content, rollouts))
        except NoSuchModel:
            if name == self._other_name:
                raise
            self._name = self._other_name
            return await self.answers(run, question, content, rollouts)
        except Rejected:
            if len(rollouts) == 1:
                raise
            # Servers have many ways to say that they take no n. If one attempt is taken, that was the reason.
            answers = await self.answers(run, question, content, rollouts[:1])
            self._one_at_a_time = True
            return answers
        replies, errors = [], []
        for choice in reply.choices:
            try:
                replies.append(_reply_of(choice, reply))
            except RowError as error:
                errors.append(error)
        if not replies:
            raise errors[0]
        refused = any("temperature" in server.refused for server in self._servers)
        return [
            Answer(question, rollout, each, temperature_refused=refused)
            for rollout, each in zip(rollouts, replies, strict=False)
        ]


def _request(
    name: str, run: Run, question: Question, content: list[Json], rollouts: Sequence[int]
) -> tuple[Json, dict[str, Json]]:
    """The body, and what to send in place of each parameter that a server may refuse."""
    sampled = rollouts[0] != GREEDY
    # Every setting is sent: left out, each is taken from the checkpoint, and Qwen's are greedy in effect.
    body: Json = {
        "model": name,
        "messages": [{"role": "user", "content": content}],
        "max_tokens": run.ask.max_new_tokens,
        "temperature": run.temperature if sampled else 0,
        "top_p": 1,
        "top_k": -1,  # SGLang refuses 0, which vLLM also takes for "off".
        "repetition_penalty": 1,
        "seed": attempt_seed(run, question, rollouts[0]) % 2**30,
    } | ({"n": len(rollouts)} if len(rollouts) > 1 else {})
    # `transformers serve` takes these only in this form, and does not sample for a temperature alone.
    generation = {"do_sample": sampled, "top_k": 0, "repetition_penalty": 1.0}
    return body, {
        "top_k": {"generation_config": json.dumps(generation)},
        "max_tokens": {"max_completion_tokens": run.ask.max_new_tokens},
        **{each: {} for each in ("generation_config", "repetition_penalty", "seed", "n", "top_p", "temperature")},
    }


def _reply_of(choice: Choice, reply: ChatReply) -> Reply:
    message, finish_reason = choice.message, choice.finish_reason or "stop"
    if message.refusal or finish_reason == "content_filter":
        raise RowError("refusal", message.refusal or "")
    if finish_reason in ("abort", "error"):
        raise GaveUp("aborted", "the server gave up on this response")
    text, reasoning = (message.content or "").strip(), message.reasoning or message.reasoning_content
    total = reply.usage.completion_tokens if reply.usage else None  # Over all the choices.
    tokens = total if len(reply.choices) == 1 else None
    if not text and not reasoning:
        # A model that ends at once, or thinks unseen up to the cap, has still made tokens.
        if total == 0 or (total is None and finish_reason != "length"):
            raise GaveUp("empty reply", "the server sent no text and counted no tokens")
        if tokens is None and finish_reason != "length":
            tokens = 1  # The end token.
    return Reply(text, "length" if finish_reason == "length" else "stop", tokens, reasoning=reasoning)


def recognise_student(store: Store, run: Run, spec: ModelSpec, eval_set: Sequence[Question] | None = None) -> Run:
    """`run`, for the model that its servers now hold. An evaluation's questions are not stored, so it gives them."""
    return run.model_copy(update={"variant": _variant(store, run, spec, eval_set, lambda _: True)})


def check_student(store: Store, mined: Run, spec: ModelSpec, servers: Sequence[str]) -> None:
    """Refuse servers that hold another model than the one that was mined."""
    there = mined.model_copy(update={"servers": tuple(servers)})
    if _variant(store, there, spec, None, lambda variant: variant == mined.variant) != mined.variant:
        raise GproError(
            f"{server_endpoint(servers).hosts} does not serve the {mined.model} that was mined. Serve that model "
            "again, and give its address with --server."
        )


def _variant(
    store: Store, run: Run, spec: ModelSpec, eval_set: Sequence[Question] | None, may_be: Callable[[int], bool]
) -> int:
    namesakes = [each for each in answered_runs(store, run.purpose) if each.identity == run.identity]

    def replays(variant: int) -> list[Replay[StudentClient]] | None:
        if not (runs := [each for each in namesakes if each.variant == variant]):
            return None
        found: list[Replay[StudentClient]] = []
        for each in runs if may_be(variant) else []:
            found += _replays(store, each, eval_set, REPLAYS - len(found)) if len(found) < REPLAYS else []
        return found

    subject = ServedName(
        f"{run.purpose} {run.identity}",
        (spec.name, spec.location),
        replays,
        lambda endpoint: StudentClient(spec, endpoint, _CONCURRENCY),
    )
    return recognise(store, subject, server_endpoint(run.servers))


def _replays(store: Store, run: Run, eval_set: Sequence[Question] | None, limit: int) -> list[Replay[StudentClient]]:
    chosen = {"run_id": run.run_id, "limit": limit}
    if eval_set is None:
        rows = store.rows(_MINED, chosen)
        questions = list(map(QuestionMaker(store), rows))
    else:
        by_input = {question.input_id: question for question in eval_set}
        rows = store.rows(_EVALUATED, chosen | {"inputs": list(by_input)})
        questions = [by_input[row["input_id"]] for row in rows]
    return [
        Replay(
            _said(question, Reply(row["response"], row["finish_reason"], None, reasoning=row["reasoning"])),
            partial(_ask, run, question),
        )
        for question, row in zip(questions, rows, strict=True)
    ]


async def _ask(run: Run, question: Question, client: StudentClient) -> ParsedReply:
    message = student_message(run.ask.prompt, question)
    content = await asyncio.to_thread(user_content, message, partial(image_part, fit=run.ask.image_fit))
    (answer,) = await client.answers(run, question, content, [GREEDY])
    return _said(question, answer.reply)


def _said(question: Question, reply: Reply) -> ParsedReply:
    return ParsedReply((reply.reasoning or "") + reply.text, Attempt.graded(question, GREEDY, reply).grade.extracted)
