"""What `serve` accepts of OpenAI's chat-completions requests."""

import base64
import binascii
import re
from dataclasses import fields, replace
from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, model_validator

from ..core.errors import RowError
from ..core.records import IMAGE_MARKER, Message, Picture
from ..data.readers.rows import MAX_IMAGES
from ..models.assistant import picture_from
from ..models.generation import Sampling

_INLINE = re.compile(r"data:[\w/+.-]*;base64,")
MAX_CHARACTERS = 1_000_000
MAX_STOPS = 64

# Parameters that cannot change an answer, whatever their value.
_LABELS = {"model", "user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"}
# Unsupported parameters of OpenAI's and vLLM's, and the values with which they ask for nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("logprobs", "top_logprobs", "min_tokens", "echo", "ignore_eos", "use_beam_search"), (0,)),
    **dict.fromkeys(("best_of", "length_penalty", "typical_p", "skip_special_tokens", "add_generation_prompt"), (1,)),
    **dict.fromkeys(("tools", "functions", "stop_token_ids", "bad_words", "logit_bias"), ([], {})),
    "include_stop_str_in_output": (False,),
    "tool_choice": ("none", "auto"),
    "parallel_tool_calls": (True, False),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
}


class _Text(BaseModel):
    type: Literal["text"]
    text: str


class _Url(BaseModel):
    url: str


class _Image(BaseModel):
    type: Literal["image_url"]
    image_url: _Url

    def picture(self) -> Picture:
        """Never from a URL or a path, which would let any client read what this machine can reach."""
        if not (prefix := _INLINE.match(self.image_url.url)):
            raise RowError("image not inline", "send it as a base64 data: URL; no URL or path is fetched")
        try:
            return picture_from(base64.b64decode(self.image_url.url[prefix.end() :]))
        except (binascii.Error, ValueError) as error:
            raise RowError("broken image", "its data is not base64") from error


class _Turn(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Annotated[_Text | _Image, Field(discriminator="type")]]

    @property
    def parts(self) -> list[_Text | _Image]:
        return [_Text(type="text", text=self.content)] if isinstance(self.content, str) else self.content

    @property
    def is_empty(self) -> bool:
        return not any(isinstance(part, _Image) or part.text for part in self.parts)

    def message(self) -> Message:
        has_markers = any(isinstance(part, _Text) and IMAGE_MARKER in part.text for part in self.parts)
        text = "".join(
            part.text if isinstance(part, _Text) else "" if has_markers else IMAGE_MARKER for part in self.parts
        )
        pictures = tuple(part.picture() for part in self.parts if isinstance(part, _Image))
        return Message(text, pictures, "system" if self.role == "developer" else self.role)


class _StreamOptions(BaseModel):
    include_usage: bool = False


class ChatRequest(BaseModel, extra="allow", allow_inf_nan=False):
    """A parameter that is not supported, or not known, is refused rather than ignored."""

    messages: list[_Turn] = Field(min_length=1)
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: int | None = Field(default=None, ge=-1)  # Both 0 and -1 keep every token.
    min_p: float | None = Field(default=None, ge=0, le=1)
    presence_penalty: float | None = Field(default=None, ge=-2, le=2)
    frequency_penalty: float | None = Field(default=None, ge=-2, le=2)
    repetition_penalty: float | None = Field(default=None, ge=0.01, le=100)
    max_tokens: int | None = Field(default=None, gt=0)
    max_completion_tokens: int | None = Field(default=None, gt=0)
    n: int | None = Field(default=None, gt=0, le=16)
    seed: int | None = None
    stop: str | list[str] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None

    @model_validator(mode="after")
    def _supported(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if name not in _LABELS and value not in (None, *_NEUTRAL.get(name, ())):
                raise ValueError(f"the parameter {name} is not supported")
        if len(self.stops) > MAX_STOPS:
            raise ValueError(f"a request may hold at most {MAX_STOPS} stop strings")
        parts = [part for turn in self.messages for part in turn.parts]
        if sum(isinstance(part, _Image) for part in parts) > MAX_IMAGES:
            raise ValueError(f"a request may hold at most {MAX_IMAGES} images")
        if sum(len(part.text) for part in parts if isinstance(part, _Text)) > MAX_CHARACTERS:
            raise ValueError(f"a request may hold at most {MAX_CHARACTERS:,} characters of text")
        if any(turn.is_empty for turn in self.messages if turn.role == "user"):
            raise ValueError("a message of the user's is empty")
        if self.messages[-1].role != "user":
            raise ValueError("the last message must be the user's")
        if any(isinstance(part, _Image) for turn in self.messages if turn.role != "user" for part in turn.parts):
            raise ValueError("only the user's messages may hold images")
        return self

    @property
    def stops(self) -> list[str]:
        return list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or []))

    @property
    def sampling(self) -> Sampling:
        given = self.model_dump(include={field.name for field in fields(Sampling)}, exclude_none=True)
        return Sampling(**given | {"top_k": max(0, self.top_k or 0)})

    def conversation(self) -> Message:
        """Chat UIs send an empty system message for none, and an empty reply for one that was cut off."""
        *earlier, last = (turn.message() for turn in self.messages if turn.role == "assistant" or not turn.is_empty)
        return replace(last, earlier=tuple(earlier))
