"""A teacher: which model, where, with what prompt and at what price; and its requests and replies."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from ..core.errors import UsageError
from ..core.hashing import content_key
from ..core.layout import Layout
from ..core.records import Cause, Message
from ..core.settings import ImageFit
from ..data.images import prepared_size
from ..inference.chat import ChatReply, Json, Usage, image_part, substitutes, user_content
from ..inference.endpoints import Endpoint, openai_endpoint, server_endpoint
from ..inference.prices import Price, read_catalogue, steady_parameters
from ..models.catalog import ALIASES, ModelSpec, resolve_model
from ..prompts.templates import builtin_template, read_template_file, render
from ..store.runs import variant_name
from .failures import PERSON, PROBE, Failure, Label
from .judgement import RESPONSE_FORMAT, case_record, read_judgement, read_letter

DEFAULT_REPLY_TOKENS = 4096
_SIMPLE_REPLY_TOKENS = 24
_BYTES_PER_TOKEN = 4
_FREE = Price(input=0, output=0)


class Size(NamedTuple):
    """A request's input tokens: the likely number, and the most that it could be."""

    likely: int
    most: int


@dataclass(frozen=True)
class Teacher:
    name: str  # As the user gave it.
    model: str  # As it is sent.
    place: Endpoint | ModelSpec  # Behind an endpoint, or run in this process.
    prompt: str
    is_simple: bool  # Asked only to pick a letter, as a model too small to write the record must be.
    price: Price | None
    reply_tokens: int
    variant: int = 0  # Tells apart the models that were served under one name.

    @cached_property
    def key(self) -> str:
        identity = self.place.identity if isinstance(self.place, ModelSpec) else variant_name(self.model, self.variant)
        return content_key(identity, self.prompt, self.is_simple or RESPONSE_FORMAT, self.rates.parameters)[:12]

    @property
    def rates(self) -> Price:
        return self.price or _FREE

    def message(self, failure: Failure) -> Message:
        return Message(render(self.prompt, record=case_record(failure)), failure.question.pictures)

    def request(self, failure: Failure, fit: ImageFit) -> Json:
        content = user_content(self.message(failure), lambda picture: image_part(picture, fit, detail="high"))
        return {
            "model": self.model,
            "messages": [{"role": "user", "content": content}],
            "max_completion_tokens": self.reply_tokens,
            **self._optional_parameters(),
        }

    @property
    def optional(self) -> dict[str, Json]:
        """What a server may refuse. The prompt describes the reply, so even the schema can be done without."""
        return substitutes(self._optional_parameters(), self.reply_tokens)

    def _optional_parameters(self) -> Json:
        schema: Json = {} if self.is_simple else {"response_format": RESPONSE_FORMAT}
        return schema | steady_parameters(self.place if isinstance(self.place, Endpoint) else None, self.price)

    def size(self, failure: Failure, fit: ImageFit) -> Size:
        """No token is shorter than a byte."""
        text = len((self.message(failure).text + json.dumps(RESPONSE_FORMAT)).encode())
        images = sum(self.rates.image_tokens(*prepared_size(picture, fit)) for picture in failure.question.pictures)
        return Size(text // _BYTES_PER_TOKEN + images, text + 2 * images)

    def label_from_text(self, text: str, truncated: bool, failure: Failure | None) -> Label:
        """`failure` is None if the row was retired while its batch ran."""
        if truncated:
            label = Label(problem="cut-off reply")
        else:
            label = read_letter(text) if self.is_simple else read_judgement(text, failure)
        if label.cause is Cause.PERCEPTION and failure is not None and not failure.question.pictures:
            label = Label(problem="invalid reply", evidence="It blames perception where there is no image.")
        return replace(label, reply=text, teacher_model=self.model)

    def label_from_reply(self, reply: ChatReply, failure: Failure | None) -> Label:
        choice, usage = reply.choices[0], reply.usage or Usage()
        if choice.message.refusal or choice.finish_reason == "content_filter":
            label = Label(problem="refusal", reply=choice.message.refusal)
        else:
            label = self.label_from_text(choice.message.content or "", choice.finish_reason == "length", failure)
        return replace(
            label,
            teacher_model=reply.model or self.model,
            input_tokens=usage.prompt_tokens,
            output_tokens=usage.completion_tokens,
        )


def choose_teacher(
    name: str, layout: Layout, servers: Sequence[str] = (), prompt: str | None = None, reply_tokens: int | None = None
) -> Teacher:
    """Without a server, an alias, hub id or folder runs here, and any other name is OpenAI's."""
    if name in (PERSON, PROBE):
        raise UsageError(f"Give --teacher a model here; {name!r} is not one.")
    catalogue = read_catalogue(layout.teachers_file)
    place: Endpoint | ModelSpec
    if not servers and (name.lower() in ALIASES or Path(name).expanduser().is_dir() or _is_hub_id(name)):
        place, model, price = resolve_model(name, layout), name, None
    else:
        place = server_endpoint([servers] if isinstance(servers, str) else servers) if servers else openai_endpoint()
        model = catalogue.model_for(name, place)
        price = catalogue.price_of(model)

    prompt = prompt or ("simple" if "smolvlm" in name.lower() else "full")
    builtin = {"full": "teacher", "simple": "teacher_simple"}.get(prompt)
    template = builtin_template(builtin) if builtin else read_template_file(Path(prompt), "full, simple")
    if "\0" not in render(template, record="\0"):
        raise UsageError("The teacher's prompt never shows the failure. Put {{ record }} in it.")
    is_simple = prompt == "simple"
    reply_tokens = reply_tokens or (_SIMPLE_REPLY_TOKENS if is_simple else DEFAULT_REPLY_TOKENS)
    return Teacher(name, model, place, template, is_simple, price, reply_tokens)


def _is_hub_id(name: str) -> bool:
    """Gateways also name their models owner/name, so there the name is theirs."""
    return "/" in name and openai_endpoint().hosts == "api.openai.com"
