"""Messages and responses as token ids, as the model's own processor would write them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import torch
from tokenizers.decoders import DecodeStream
from torch import Tensor

from ...core.records import Message, Picture
from .families import ImageFeatures
from .model import Backbone

_TEXT_SLOT = "\0"


@dataclass(frozen=True)
class PromptTokens:
    ids: list[int]
    positions: Tensor  # [3, tokens]
    images: list[tuple[int, ImageFeatures]]  # Each image's first index in `ids`, and its features.

    @property
    def images_end(self) -> int:
        return max((start + len(features.tokens) for start, features in self.images), default=0)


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
                ids += self._plain(re.sub(_TEXT_SLOT, lambda _: next(texts), piece))
        return PromptTokens(ids, self._positions(len(ids), images), images)

    def response(self, text: str) -> list[int]:
        """The tokens that the model would have to write to give this response and stop."""
        return [*self._plain(self._backbone.family.response_prefix + text.strip()), self._backbone.end_token]

    def text(self, tokens: Sequence[int]) -> str:
        return str(self._backbone.tokenizer.decode(list(tokens), skip_special_tokens=True)).strip()

    def pieces(self, tokens: Sequence[int]) -> list[str]:
        """Each token's text. A character that takes several tokens goes to the last of them."""
        stream, tokenizer = DecodeStream(skip_special_tokens=True), self._backbone.tokenizer.backend_tokenizer
        return [stream.step(tokenizer, token) or "" for token in tokens]

    def _plain(self, text: str) -> list[int]:
        tokenizer = self._backbone.tokenizer
        return list(tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False))

    def _render_layout(self, shape: tuple[tuple[str, tuple[bool, ...]], ...]) -> list[str]:
        """The chat template cut into control tokens and the text between them, given each turn's role and which of
        its parts are pictures."""
        turns = [
            {"role": role, "content": [{"type": "image"} if p else {"type": "text", "text": _TEXT_SLOT} for p in parts]}
            for role, parts in shape
        ]
        rendered = self._backbone.processor.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
        return [piece for piece in self._control_pattern.split(rendered) if piece]

    def _positions(self, length: int, images: Sequence[tuple[int, ImageFeatures]]) -> Tensor:
        positions = torch.arange(length).repeat(3, 1)
        for start, features in images:
            within, end = self._backbone.family.image_positions(features), start + len(features.tokens)
            positions[:, start:end] = positions[0, start] + within
            # Text resumes after the image's largest position, which on a grid is less than its token count.
            positions[:, end:] -= len(features.tokens) - (int(within.max()) + 1)
        return positions
