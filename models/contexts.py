"""Reading prompts: each image is encoded once, and each prompt prefilled once.

Prompt tokens take the fast path and the base is frozen, so what is computed here holds for the base
model and for every GPR model on top of it, at every training step.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from cachetools import LRUCache
from PIL import Image
from torch import Tensor

from ..core.errors import RowError
from ..core.hashing import content_key
from ..core.records import Message, Picture
from ..core.settings import AskSettings, ImageFit
from ..data.images import prepare_image
from .backbone import Backbone
from .families import ImageFeatures
from .kv_cache import FixedPast
from .packing import Packing
from .tokenizing import ChatTokenizer, PromptTokens

PREFILL_TOKENS = 4096

T = TypeVar("T")
Prepare = Callable[[Picture, ImageFit], Image.Image]


@dataclass(frozen=True)
class Context:
    """A prompt, read up to its last token. That token predicts the first of the response, so it is routed."""

    segments: tuple[Tensor, ...]
    last_token: int
    last_position: int
    images: tuple[Tensor, ...]  # Each [tokens, hidden].

    @property
    def length(self) -> int:
        return 1 + sum(segment.shape[-2] for segment in self.segments)


@dataclass(frozen=True)
class _Span:
    """Tokens `start` to `end` of a prompt. `key` covers them and all before; `parent` is the span before."""

    key: str
    parent: str | None
    prompt: PromptTokens
    start: int
    end: int


def within_token_budget(items: Iterable[T], length: Callable[[T], int], budget: int) -> Iterator[list[T]]:
    """Batches of similar length whose padded size fits the budget (or of one item that does not)."""
    batch: list[T] = []
    for item in sorted(items, key=length):
        if batch and (len(batch) + 1) * length(item) > budget:
            yield batch
            batch = []
        batch.append(item)
    if batch:
        yield batch


class PromptReader:
    """Turns messages into contexts, keeping at most `cache_bytes` of recent features, keys and values."""

    def __init__(self, backbone: Backbone, cache_bytes: int) -> None:
        self.backbone = backbone
        self.tokenizer = ChatTokenizer(backbone)
        # Two caches, so that bulky keys and values never push out features, which cost more to remake.
        self._features: LRUCache[tuple[str, ImageFit], ImageFeatures] = LRUCache(
            cache_bytes // 4, getsizeof=lambda features: features.nbytes
        )
        self._segments: LRUCache[str, Tensor] = LRUCache(cache_bytes * 3 // 4, getsizeof=lambda segment: segment.nbytes)

    def lacks(self, picture: Picture, fit: ImageFit) -> bool:
        """Whether reading this picture would mean encoding it."""
        return (picture.digest, fit) not in self._features

    @torch.no_grad()
    def read(
        self, messages: Sequence[Message], settings: AskSettings, prepare: Prepare = prepare_image
    ) -> list[Context | RowError]:
        """One context a message, or why that message cannot be asked. `prepare` may have images ready."""
        features: dict[str, ImageFeatures] = {}
        prompts = [self._tokenize(message, settings, prepare, features) for message in messages]
        spans = [
            [] if isinstance(prompt, RowError) else _spans(prompt, message, settings.image_fit)
            for prompt, message in zip(prompts, messages, strict=True)
        ]
        segments = self._prefill({span.key: span for row in spans for span in row})
        return [
            prompt
            if isinstance(prompt, RowError)
            else Context(
                segments=tuple(segments[span.key] for span in row),
                last_token=prompt.ids[-1],
                last_position=int(prompt.positions[0, -1]),
                images=tuple(image.tokens for _, image in prompt.images),
            )
            for prompt, row in zip(prompts, spans, strict=True)
        ]

    def _tokenize(
        self, message: Message, settings: AskSettings, prepare: Prepare, features: dict[str, ImageFeatures]
    ) -> PromptTokens | RowError:
        for picture in message.pictures:
            key = (picture.digest, settings.image_fit)
            if (image := features.get(picture.digest) or self._features.get(key)) is None:
                try:
                    image = self.backbone.family.encode(prepare(picture, settings.image_fit))
                except RowError as error:
                    return error
                if image.nbytes <= self._features.maxsize:
                    self._features[key] = image
            features[picture.digest] = image
        prompt = self.tokenizer.prompt(message, features)
        room = self.backbone.context_length - settings.max_new_tokens
        if len(prompt.ids) > room:
            return RowError("prompt too long", f"{len(prompt.ids):,} tokens, where {max(room, 0):,} fit")
        return prompt

    def _prefill(self, spans: dict[str, _Span]) -> dict[str, Tensor]:
        segments = {key: self._segments[key] for key in spans if key in self._segments}
        for has_parent in (False, True):
            missing = [s for s in spans.values() if s.key not in segments and bool(s.parent) == has_parent]
            for batch in within_token_budget(missing, lambda span: span.end, PREFILL_TOKENS):
                past = FixedPast(self.backbone, [[segments[s.parent]] if s.parent else [] for s in batch])
                packing = Packing([span.end - span.start for span in batch], self.backbone.device)
                embeddings = torch.cat([self._embed(span) for span in batch])
                deep = _deep_features(batch, embeddings)
                positions = torch.cat([s.prompt.positions[:, s.start : s.end] for s in batch], -1)
                self.backbone.run_layers(embeddings, positions.to(self.backbone.device), packing, past, None, deep)
                for span, segment in zip(batch, past.new_segments(packing.lengths), strict=True):
                    segments[span.key] = segment
                    if segment.nbytes <= self._segments.maxsize:
                        self._segments[span.key] = segment
        return segments

    def _embed(self, span: _Span) -> Tensor:
        ids = torch.tensor(span.prompt.ids[span.start : span.end], device=self.backbone.device)
        embeddings = self.backbone.embed(ids)
        if span.start == 0:
            for start, image in span.prompt.images:
                embeddings[start : start + len(image.tokens)] = image.tokens
        return embeddings


def _deep_features(spans: Sequence[_Span], embeddings: Tensor) -> list[Tensor]:
    """For each level, the images' deep features at their places among the packed tokens, and zero elsewhere."""
    levels: list[Tensor] = []
    offset = 0
    for span in spans:
        for start, image in span.prompt.images if span.start == 0 else ():
            levels = levels or [torch.zeros_like(embeddings) for _ in image.deep]
            for level, features in zip(levels, image.deep, strict=True):
                level[offset + start : offset + start + len(features)] = features
        offset += span.end - span.start
    return levels


def _spans(prompt: PromptTokens, message: Message, fit: ImageFit) -> list[_Span]:
    """Cut after the last image: questions about the same image then share the costly first span."""
    pictures = [fit.model_dump(), *(picture.digest for picture in message.pictures)]
    spans: list[_Span] = []
    for start, end in [(0, prompt.images_end), (prompt.images_end, len(prompt.ids) - 1)]:
        if end > start:
            parent = spans[0].key if spans else None
            spans.append(_Span(content_key(pictures, prompt.ids[:end]), parent, prompt, start, end))
    return spans
