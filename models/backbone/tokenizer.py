"""Messages and responses as token ids, as the model's own processor would write them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import torch
from jinja2 import TemplateError
from tokenizers.decoders import DecodeStream
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from ...core.errors import RowError, first_line
from ...core.records import Message, Picture
from .chat_template import TEXT_SLOT, render_chat
from .families import ImageFeatures
from .model import Backbone

REFUSED = "refused by the model's processor"
# Python takes this character for white space. If it is gone from a side of the slot, the template trims texts there.
_EDGE = "\x1f"
_RENDERED_SLOT = re.compile(f"({_EDGE}?){TEXT_SLOT}({_EDGE}?)")


@dataclass(frozen=True)
class PromptTokens:
    ids: list[int]
    positions: Tensor  # [3, tokens]
    images: list[tuple[int, ImageFeatures]]  # Each image's first index in `ids`, and its features.

    @property
    def images_end(self) -> int:
        return max((end for _, end in self.image_spans), default=0)

    @property
    def image_spans(self) -> list[tuple[int, int]]:
        return [(start, start + len(features.tokens)) for start, features in self.images]


class PieceDecoder:
    """The text that each next token of a response adds."""

    def __init__(self, tokenizer: PreTrainedTokenizerFast) -> None:
        self._tokenizer, self._stream = tokenizer.backend_tokenizer, DecodeStream(skip_special_tokens=True)

    def piece(self, token: int) -> str:
        try:
            return self._stream.step(self._tokenizer, token) or ""
        except Exception as error:  # The library has no class for it.
            if "Invalid prefix" not in str(error):
                raise
        # In Gemma's tokenizer, a stray byte spoils the characters before it, which have already been given out.
        self._stream = DecodeStream(skip_special_tokens=True)
        return "\ufffd" + self.piece(token)


class ChatTokenizer:
    """Control tokens come from the chat template alone: `<|im_end|>` in a question stays text."""

    def __init__(self, backbone: Backbone) -> None:
        self._backbone = backbone
        added = backbone.tokenizer.added_tokens_decoder
        self._control = {token.content: number for number, token in added.items() if token.special}
        longest_first = sorted(self._control, key=len, reverse=True)
        self._control_pattern = re.compile("(" + "|".join(map(re.escape, longest_first)) + ")")
        self._layout = lru_cache(256)(self._render_layout)

    def prompt(self, message: Message, features: Mapping[str, ImageFeatures]) -> PromptTokens:
        """`features` holds the conversation's pictures by digest."""
        family, parts = self._backbone.family, [part for turn in message.turns for part in turn.parts()]
        shape = tuple((turn.role, tuple(isinstance(p, Picture) for p in turn.parts())) for turn in message.turns)
        texts = (part for part in parts if isinstance(part, str))
        pictures = (part for part in parts if isinstance(part, Picture))
        ids: list[int] = []
        images: list[tuple[int, ImageFeatures]] = []
        for piece in self._layout(shape):
            if piece == family.image_token:
                image = features[next(pictures).digest]
                before, after = map(self._backbone.tokenizer.convert_tokens_to_ids, family.image_frame())
                images.append((len(ids) + len(before), image))
                ids += before + [self._control[piece]] * len(image.tokens) + after
            elif piece in self._control:
                ids.append(self._control[piece])
            else:
                ids += self._plain(_RENDERED_SLOT.sub(lambda slot: _trimmed_like(slot, next(texts)), piece))
        return PromptTokens(ids, self._positions(len(ids), images), images)

    def response(self, text: str) -> list[int]:
        """The tokens that the model would have to write to give this response and stop."""
        return [*self._plain(self._backbone.family.response_prefix + text.strip()), self._backbone.end_token]

    def text(self, tokens: Sequence[int]) -> str:
        return str(self._backbone.tokenizer.decode(list(tokens), skip_special_tokens=True)).strip()

    def pieces(self, tokens: Sequence[int]) -> list[str]:
        """Each token's text. A character that takes several tokens goes to the last of them."""
        return list(map(PieceDecoder(self._backbone.tokenizer).piece, tokens))

    def _plain(self, text: str) -> list[int]:
        tokenizer = self._backbone.tokenizer
        return list(tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False))

    def _render_layout(self, shape: tuple[tuple[str, tuple[bool, ...]], ...]) -> list[str]:
        """The chat template cut into control tokens and the text between them, given each turn's role and which of
        its parts are pictures."""
        text = {"type": "text", "text": _EDGE + TEXT_SLOT + _EDGE}
        turns = [{"role": role, "content": [{"type": "image"} if p else text for p in parts]} for role, parts in shape]
        try:
            rendered = render_chat(self._backbone.processor, turns)
        except TemplateError as error:
            raise RowError(REFUSED, first_line(error)) from error
        return [piece for piece in self._control_pattern.split(rendered) if piece]

    def _positions(self, length: int, images: Sequence[tuple[int, ImageFeatures]]) -> Tensor:
        positions = torch.arange(length).repeat(3, 1)
        for start, features in images:
            within, end = self._backbone.family.image_positions(features), start + len(features.tokens)
            positions[:, start:end] = positions[0, start] + within
            # Text resumes after the image's largest position, which on a grid is less than its token count.
            positions[:, end:] -= len(features.tokens) - (int(within.max()) + 1)
        return positions


def _trimmed_like(slot: re.Match[str], text: str) -> str:
    text = text if slot[1] else text.lstrip()
    return text if slot[2] else text.rstrip()
