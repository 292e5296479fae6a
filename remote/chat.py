"""The parts of the chat-completions protocol that are used: messages in, choices out."""

import base64
from collections.abc import Callable
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, Field, field_validator, model_validator

from ..core.records import Message, Picture
from ..core.settings import ImageFit
from ..data.images.pixels import image_to_send

Json = dict[str, Any]

# Gemini's names for a reply that a filter stopped, which gateways pass on.
_FILTERS = ("content_filter", "SAFETY", "RECITATION", "BLOCKLIST", "PROHIBITED_CONTENT", "SPII", "IMAGE_SAFETY")
# A count that cannot be true is taken as not given, and does not spoil the reply.
_Tokens = Annotated[
    int | None,
    BeforeValidator(lambda count: int(count) if isinstance(count, int | float) and 0 <= count < 2**31 else None),
]


def image_part(picture: Picture, fit: ImageFit, detail: str | None = None) -> Json:
    """Resized here: servers ignore or refuse a pixel budget that comes with a request."""
    media_type, encoded = image_to_send(picture, fit)
    url = f"data:{media_type};base64,{base64.b64encode(encoded).decode()}"
    return {"type": "image_url", "image_url": {"url": url} | ({"detail": detail} if detail else {})}


def user_content(message: Message, image: Callable[[Picture], Json]) -> list[Json]:
    return [{"type": "text", "text": part} if isinstance(part, str) else image(part) for part in message.parts()]


def substitutes(optional: Json, reply_tokens: int) -> dict[str, Json]:
    """What to send in place of each parameter that a server may refuse: nothing, or the cap's older name."""
    return {name: {} for name in optional} | {"max_completion_tokens": {"max_tokens": reply_tokens}}


class ChoiceMessage(BaseModel):
    content: str | None = None
    refusal: str | None = None
    # Servers that split off a model's thinking use one name or the other.
    reasoning: str | None = None
    reasoning_content: str | None = None

    @field_validator("*", mode="before")
    @classmethod
    def _storable(cls, text: object) -> object:
        """A reply cut inside a character can end in half a surrogate pair."""
        return text.encode(errors="replace").decode() if isinstance(text, str) else text


class Choice(BaseModel):
    message: ChoiceMessage
    finish_reason: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _in_openais_form(cls, choice: object) -> object:
        """Gemini adds the filter's name to its reason, and sends no message when it was stopped before any text."""
        if not isinstance(choice, dict):
            return choice
        reason = choice.get("finish_reason")
        reason = "content_filter" if str(reason).startswith(_FILTERS) else reason
        if reason in ("content_filter", "length"):
            return choice | {"finish_reason": reason, "message": choice.get("message") or {}}
        return choice


class PromptDetails(BaseModel):
    cached_tokens: _Tokens = None
    cache_write_tokens: _Tokens = None


class Usage(BaseModel):
    prompt_tokens: _Tokens = None
    completion_tokens: _Tokens = None
    total_tokens: _Tokens = None
    prompt_tokens_details: PromptDetails | None = None

    @model_validator(mode="after")
    def _with_reasoning(self) -> Self:
        """Reasoning is billed as output, but some servers count it only in the total."""
        if self.prompt_tokens is not None and self.total_tokens is not None:
            output = self.total_tokens - self.prompt_tokens
            if output >= (self.completion_tokens or 0):
                self.completion_tokens = output
        return self


class ChatReply(BaseModel):
    choices: list[Choice] = Field(min_length=1)
    model: str | None = None
    usage: Usage | None = None

    @model_validator(mode="before")
    @classmethod
    def _with_a_choice(cls, reply: object) -> object:
        """A bill with no choice is this row's outcome. Sending the request again would only pay again."""
        if isinstance(reply, dict) and reply.get("usage") and not reply.get("choices"):
            return reply | {"choices": [{"message": {}, "finish_reason": "error"}]}
        return reply
