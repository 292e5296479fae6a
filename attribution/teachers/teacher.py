"""A teacher: its model, address, prompt and price, what it is shown of a failure, and how its reply becomes a label."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, ValidationError

from ...core.errors import UsageError
from ...core.hashing import content_key
from ...core.layout import Layout, as_strings
from ...core.records import Cause, Fact, Message
from ...core.settings import ImageFit, first_problem
from ...data.images.pixels import prepared_size
from ...grading import grade
from ...models.catalog import ALIASES, ModelSpec, resolve_model
from ...prompts.templates import builtin_template, format_options, read_template_file, render
from ...remote.chat import ChatReply, Json, Usage, image_part, substitutes, user_content
from ...remote.endpoints import Endpoint, openai_endpoint, server_endpoint
from ...remote.prices import Price, read_catalogue, steady_parameters
from ...store.runs import variant_name
from ..failures import PERSON, PROBE, Failure, Label

DEFAULT_REPLY_TOKENS = 4096
_SIMPLE_REPLY_TOKENS = 24
_BYTES_PER_TOKEN = 4
_FREE = Price(input=0, output=0)


class _Record(BaseModel):
    # Strict mode demands this of the schema; a reply's extra keys are harmless, and so are let through.
    model_config = ConfigDict(json_schema_extra={"additionalProperties": False})


class VisualFact(_Record):
    question: str
    answer: str


class Judgement(_Record):
    # Keys are generated in this order, so the label comes after the evidence for it.
    visual_facts: list[VisualFact]
    solution: str
    wrong_passage: str | None
    evidence: str
    cause: Cause
    subtype: Literal["calculation", "logic", "knowledge", "misread_question"] | None


RESPONSE_FORMAT: Json = {
    "type": "json_schema",
    "json_schema": {"name": "failure_attribution", "strict": True, "schema": Judgement.model_json_schema()},
}


def case_record(failure: Failure) -> str:
    """The texts as JSON strings, so that nothing in them can pass for the teacher's instructions."""
    question = failure.question
    record = {
        "question": question.text,
        "options": format_options(question.choices).splitlines(),
        "gold_answer": question.answers[0],
        "also_accepted": question.answers[1:],
        "student_reasoning": failure.reasoning,
    }
    shown = {name: value for name, value in record.items() if value} | {"student_response": failure.response}
    # An escaped < reads the same as JSON, but cannot be taken for an image marker or a chat control token.
    return re.sub(r"<(?=[\w|/]\S*>)", r"\\u003c", json.dumps(shown, ensure_ascii=False, indent=1))


def read_judgement(text: str, failure: Failure | None) -> Label:
    """A label only if the reply validates. Without schema support, the JSON may come wrapped in prose."""
    thought, _, reply = text.rpartition("</think>")
    label = _read_object(reply, failure)
    # A chat template may have opened the thought. Or there is none, and the object quotes the student's tag.
    may_be_quoted = thought and not text.lstrip().startswith("<think>")
    return _read_object(text, failure) if label.problem and may_be_quoted else label


def _read_object(text: str, failure: Failure | None) -> Label:
    try:
        content, _ = json.JSONDecoder(parse_float=str, parse_int=str).raw_decode(text, max(text.find("{"), 0))
        judgement = Judgement.model_validate_json(json.dumps(content))
    except ValidationError as error:
        return Label(problem="invalid reply", evidence=first_problem(error))
    except (ValueError, RecursionError):
        return Label(problem="invalid reply", evidence="It holds no JSON object.")
    written = "" if failure is None else f"{failure.reasoning or ''}\n\n{failure.response}"
    return Label(
        cause=judgement.cause,
        subtype=judgement.subtype if judgement.cause is Cause.REASONING else None,
        evidence=judgement.evidence,
        wrong_passage=_find_passage(judgement.wrong_passage, written),
        facts=tuple(Fact(f.question, f.answer) for f in judgement.visual_facts if f.question and f.answer),
        solution=judgement.solution or None,
    )


def read_letter(text: str) -> Label:
    """The reply to the simple prompt, which offers two options."""
    options = ["It misread the image.", "It read the image correctly, but reasoned wrongly."]
    for letter, cause in (("A", Cause.PERCEPTION), ("B", Cause.REASONING)):
        if grade(text, letter, choices=options).correct:
            return Label(cause)
    return Label(problem="invalid reply", evidence="It picks neither option.")


def _find_passage(quote: str | None, response: str) -> str | None:
    """The quote as the response spells it, or None if the teacher made it up."""
    words = (quote or "").split()
    found = re.search(r"\s+".join(map(re.escape, words)), response) if words else None
    return found[0] if found else None


class InputTokens(NamedTuple):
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

    def size(self, failure: Failure, fit: ImageFit) -> InputTokens:
        """No token is shorter than a byte."""
        text = len((self.message(failure).text + json.dumps(RESPONSE_FORMAT)).encode())
        images = sum(self.rates.image_tokens(*prepared_size(picture, fit)) for picture in failure.question.pictures)
        return InputTokens(text // _BYTES_PER_TOKEN + images, text + 2 * images)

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
        place = server_endpoint(as_strings(servers)) if servers else openai_endpoint()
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
