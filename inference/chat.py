"""The parts of the chat-completions protocol that are used: messages in, choices out."""

import base64
from collections.abc import Callable
from typing import Any

from pydantic import BaseModel, Field, field_validator

from ..core.records import Message, Picture
from ..core.settings import ImageFit
from ..data.images import image_to_send

Json = dict[str, Any]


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


class PromptDetails(BaseModel):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None


class Usage(BaseModel):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: PromptDetails | None = None


class ChatReply(BaseModel):
    choices: list[Choice] = Field(min_length=1)
    model: str | None = None
    usage: Usage | None = None
