"""A teacher behind an OpenAI-protocol endpoint."""

import asyncio
import logging
import tomllib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from importlib.resources import files
from typing import Self

from ..core.errors import GproError, RowError
from ..core.hashing import content_key
from ..core.settings import ImageFit
from ..inference.chat import ChatReply, Json, Usage, user_content
from ..inference.client import ChatClient, Rejected
from ..inference.endpoints import Endpoint, openai_endpoint, server_endpoint
from ..inference.workers import work_through
from ..prompts.templates import builtin_template
from .failures import Failure, Label
from .judgement import RESPONSE_FORMAT, case_message, read_judgement

log = logging.getLogger(__name__)

MAX_REPLY_TOKENS = 4096


@dataclass(frozen=True)
class Teacher:
    name: str  # As the user gave it.
    model: str  # As it is sent.
    endpoint: Endpoint
    prompt: str

    @classmethod
    def named(cls, name: str, servers: Sequence[str]) -> Self:
        endpoint = server_endpoint(servers) if servers else openai_endpoint()
        aliases = tomllib.loads(files(__package__).joinpath("teachers.toml").read_text(encoding="utf-8"))["aliases"]
        model = aliases.get(name, name) if endpoint.hosts == "api.openai.com" else name
        return cls(name, model, endpoint, builtin_template("teacher"))

    @property
    def key(self) -> str:
        return content_key(self.model, self.prompt, RESPONSE_FORMAT)[:12]

    def request(self, failure: Failure, fit: ImageFit) -> Json:
        body: Json = {
            "model": self.model,
            "messages": [
                {"role": "system", "content": self.prompt},
                {"role": "user", "content": user_content(case_message(failure), fit, detail="high")},
            ],
            "response_format": RESPONSE_FORMAT,
            "max_completion_tokens": MAX_REPLY_TOKENS,
        }
        return body | ({"store": False} if self.endpoint.is_openai else {})


def label_of(reply: ChatReply, failure: Failure) -> Label:
    choice, usage = reply.choices[0], reply.usage or Usage()
    if choice.message.refusal or choice.finish_reason == "content_filter":
        label = Label(problem="refusal")
    elif choice.finish_reason == "length":
        label = Label(problem="cut-off reply")
    else:
        label = read_judgement(choice.message.content or "", failure)
    return replace(
        label,
        teacher_model=reply.model,
        reply=choice.message.refusal or choice.message.content,
        input_tokens=usage.prompt_tokens,
        output_tokens=usage.completion_tokens,
    )


def ask_teacher(
    teacher: Teacher,
    failures: Iterable[Failure],
    fit: ImageFit,
    concurrency: int,
    keep: Callable[[Failure, Label], None],
) -> None:
    """Hand each outcome to `keep`. A failure that meets only passing trouble gets none, and stays pending."""
    client = ChatClient(teacher.endpoint)
    left_pending: list[RowError] = []

    async def label(failure: Failure) -> None:
        try:
            body = await asyncio.to_thread(teacher.request, failure, fit)
            keep(failure, label_of(await client.complete(body, {"response_format": {}}), failure))
        except Rejected as error:
            keep(failure, Label(problem=error.reason, evidence=error.detail))
        except RowError as error:
            left_pending.append(error)

    work_through(client, failures, label, concurrency)
    if left_pending:
        raise GproError(f"{len(left_pending):,} failures are still unlabelled; run again to retry ({left_pending[0]})")
