"""Answering through OpenAI-compatible servers, such as vLLM and SGLang."""

import asyncio
import json
import logging
from collections.abc import Iterable, Sequence
from functools import lru_cache

from ..core.errors import RowError
from ..core.records import Picture, Reply
from ..models.catalog import ModelSpec
from ..prompts.templates import student_message
from ..store.runs import Run
from .chat import ChatReply, Choice, Json, image_part, user_content
from .client import ChatClient, NoSuchModel
from .endpoints import Endpoint
from .tasks import GREEDY, Answer, Attempt, Deliver, Skip, Task, attempt_seed
from .workers import FailureStreak, work_through

log = logging.getLogger(__name__)


class ServedBackend:
    def __init__(self, spec: ModelSpec, endpoint: Endpoint, concurrency: int) -> None:
        self._endpoint, self._concurrency = endpoint, concurrency
        # Servers know a model by its hub id, unless they were told to use another name.
        self._name, self._other_name = spec.location, spec.name

    def work(self, run: Run, tasks: Iterable[Task], deliver: Deliver) -> None:
        log.info("Asking %s, %d requests at a time.", self._endpoint.hosts, self._concurrency)
        client, streak, grading = ChatClient(self._endpoint, self._concurrency), FailureStreak(), asyncio.Lock()

        @lru_cache(maxsize=16)  # Rows about one image come together.
        def encoded(picture: Picture) -> asyncio.Future[Json]:
            return asyncio.get_running_loop().run_in_executor(None, image_part, picture, run.ask.image_fit)

        async def ask(task: Task, content: list[Json], rollouts: Sequence[int]) -> list[Attempt]:
            answers = await self._ask(client, run, task, content, rollouts)
            # Nothing was awaited since the reply came, so a kill repeats only requests that hold a slot.
            deliver(answers, 0)
            async with grading:  # One reply a turn of the loop: the requests that take the freed slots go first.
                await asyncio.sleep(0)
                attempts = [Attempt.graded(task.question, each.rollout, each.reply) for each in answers]
            deliver(attempts, 0)
            return attempts

        async def answer(task: Task) -> None:
            try:
                message = student_message(run.ask.prompt, task.question)
                images = {picture: await encoded(picture) for picture in message.pictures}
                content = user_content(message, images.__getitem__)
                failed = task.greedy_failed_before
                if not failed:
                    (attempt,) = await ask(task, content, [GREEDY])
                    failed = attempt.failed
                wanted = list(task.rollouts) if failed else []
                while wanted:  # A server may ignore n, and send one.
                    wanted = wanted[len(await ask(task, content, wanted)) :]
            except RowError as error:
                deliver([Skip(task.question, error.reason, error.detail)], 1)
                streak.add(error)
            else:
                deliver([], 1)
                streak.clear()

        work_through(client, tasks, answer)
        streak.check_none_gave_up()

    async def _ask(
        self, client: ChatClient, run: Run, task: Task, content: list[Json], rollouts: Sequence[int]
    ) -> list[Answer]:
        sampled = rollouts[0] != GREEDY
        # Every setting is sent: left out, each is taken from the checkpoint, and Qwen's are greedy in effect.
        body: Json = {
            "model": self._name,
            "messages": [{"role": "user", "content": content}],
            "max_tokens": run.ask.max_new_tokens,
            "temperature": run.temperature if sampled else 0,
            "top_p": 1,
            "top_k": -1,  # SGLang refuses 0, which vLLM also takes for "off".
            "repetition_penalty": 1,
            "seed": attempt_seed(run, task.question, rollouts[0]) % 2**30,
        } | ({"n": len(rollouts)} if len(rollouts) > 1 else {})
        # `transformers serve` takes these only in this form, and does not sample for a temperature alone.
        generation = {"do_sample": sampled, "top_k": 0, "repetition_penalty": 1.0}
        optional: dict[str, Json] = {
            "top_k": {"generation_config": json.dumps(generation)},
            "max_tokens": {"max_completion_tokens": run.ask.max_new_tokens},
            **{name: {} for name in ("generation_config", "repetition_penalty", "seed", "n")},
        }
        try:
            reply = await client.complete(body, optional)
        except NoSuchModel:
            if body["model"] == self._other_name:
                raise
            self._name = self._other_name
            return await self._ask(client, run, task, content, rollouts)
        return [
            Answer(task.question, rollout, _reply_of(choice, reply))
            for rollout, choice in zip(rollouts, reply.choices, strict=False)
        ]


def _reply_of(choice: Choice, reply: ChatReply) -> Reply:
    message, finish_reason = choice.message, choice.finish_reason or "stop"
    if message.refusal or finish_reason == "content_filter":
        raise RowError("refusal", message.refusal or "")
    if finish_reason in ("abort", "error"):
        raise RowError("aborted", "the server gave up on this response")
    # The count is a total over the choices.
    tokens = reply.usage.completion_tokens if reply.usage and len(reply.choices) == 1 else None
    return Reply(
        (message.content or "").strip(),
        "length" if finish_reason == "length" else "stop",
        tokens,
        reasoning=message.reasoning or message.reasoning_content,
    )
