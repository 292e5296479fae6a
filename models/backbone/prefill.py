"""Reading prompts: each image is encoded once, and each prompt prefilled once.

Prompt tokens take the fast path, so what is computed here holds for a backbone and for all GPR modules on top of it,
for as long as the backbone does not change.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self, TypeVar

import torch
from cachetools import LRUCache
from torch import Tensor

from ...core.errors import RowError
from ...core.hashing import content_key
from ...core.records import Message
from ...core.settings import AskSettings, ImageFit
from ...data.images.pixels import prepare_image
from .attention import Packing
from .families import ImageFeatures
from .image_reader import ImageReader, Prepare
from .kv_cache import Prefill, Segment, Segments
from .model import Backbone
from .stock_prompts import StockTokenizer
from .tokenizer import ChatTokenizer, PromptTokens

PREFILL_TOKENS = 4096

T = TypeVar("T")


@dataclass(frozen=True)
class Context:
    """A prompt, read up to its last token. That token predicts the first of the response, so it is routed."""

    prompt: PromptTokens
    segments: tuple[Segment, ...]  # Empty if it was read without its keys and values, which a scorer then computes.

    @property
    def length(self) -> int:
        return len(self.prompt.ids)

    @property
    def last_token(self) -> int:
        return self.prompt.ids[-1]

    @property
    def last_position(self) -> int:
        return int(self.prompt.positions[0, -1])

    @property
    def images(self) -> tuple[Tensor, ...]:
        """Each [tokens, hidden]."""
        return tuple(image.tokens for _, image in self.prompt.images)


@dataclass(frozen=True)
class _Span:
    """Tokens `start` to `end` of a prompt. `key` covers them and all before; `parent` is the span before."""

    key: str
    parent: str | None
    prompt: PromptTokens
    start: int
    end: int


def typical_prompt_tokens(fit: ImageFit) -> int:
    """One image at the pixel budget, and some text."""
    return 256 + fit.max_pixels // max(fit.multiple, 28) ** 2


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


def _segment_cache(size: int) -> LRUCache[str, Segment]:
    return LRUCache(size, getsizeof=lambda segment: segment.nbytes)


class PromptReader:
    """Turns messages into contexts, keeping at most `cache_bytes` of recent features, keys and values."""

    def __init__(self, backbone: Backbone, cache_bytes: int) -> None:
        self.backbone = backbone
        self.tokenizer = (StockTokenizer if backbone.is_stock else ChatTokenizer)(backbone)
        # Two caches, so that bulky keys and values never push out features, which cost more to remake.
        self.images = ImageReader(backbone, cache_bytes // 4)
        self._segments = _segment_cache(cache_bytes * 3 // 4)
        self._prefill_tokens = PREFILL_TOKENS

    def fork(self, backbone: Backbone, *, cache_bytes: int | None = None, batched: bool = True) -> Self:
        """A reader that keeps keys and values of its own, and shares image features if the vision encoder is the same.

        Unbatched, a prompt's rounding errors do not depend on what else was read with it, or was still cached.
        """
        other = copy.copy(self)
        other.backbone, other._prefill_tokens = backbone, PREFILL_TOKENS if batched else 0
        other._segments = _segment_cache(int(self._segments.maxsize) if cache_bytes is None else cache_bytes)
        if backbone.vision is not self.backbone.vision:
            other.images = ImageReader(backbone, self.images.memory_bytes, self.images.disk_cache)
        return other

    def emptied(self) -> "PromptReader":
        """Another reader, with as much room and nothing in its memory."""
        other = PromptReader(self.backbone, 4 * self.images.memory_bytes)
        other.images.disk_cache = self.images.disk_cache
        return other

    def of_trunks(self) -> Self:
        """A reader whose prompts hold the images' trunks in place of their features. They cannot be prefilled."""
        other = copy.copy(self)
        other.images = self.images.trunks(self.images.memory_bytes)
        return other

    def forget(self) -> None:
        """Drop the prompts' keys and values, after the decoder has changed."""
        self._segments.clear()

    @property
    def cached_bytes(self) -> int:
        return self.images.cached_bytes + int(self._segments.currsize)

    @torch.no_grad()
    def read(
        self,
        messages: Sequence[Message],
        settings: AskSettings,
        prepare: Prepare = prepare_image,
        *,
        prefill: bool = True,
    ) -> list[Context | RowError]:
        """One context a message, or why that message cannot be asked. `prepare` may have images ready."""
        pictures = {picture.digest: picture for message in messages for picture in message.all_pictures}
        features, unreadable = self.images.read(pictures.values(), settings.image_fit, prepare)
        prompts = [self._tokenize(message, settings, features, unreadable) for message in messages]
        prefill = prefill and not self.backbone.is_stock
        spans = [
            [] if isinstance(prompt, RowError) or not prefill else _spans(prompt, message, settings.image_fit)
            for prompt, message in zip(prompts, messages, strict=True)
        ]
        segments = self._prefill({span.key: span for row in spans for span in row})
        return [
            prompt if isinstance(prompt, RowError) else Context(prompt, tuple(segments[span.key] for span in row))
            for prompt, row in zip(prompts, spans, strict=True)
        ]

    def _tokenize(
        self,
        message: Message,
        settings: AskSettings,
        features: dict[str, ImageFeatures],
        unreadable: dict[str, RowError],
    ) -> PromptTokens | RowError:
        if errors := [unreadable[each.digest] for each in message.all_pictures if each.digest in unreadable]:
            return errors[0]
        try:
            prompt = self.tokenizer.prompt(message, features)
        except RowError as error:
            return error
        room = self.backbone.context_length - settings.max_new_tokens
        if len(prompt.ids) > room:
            return RowError("prompt too long", f"{len(prompt.ids):,} tokens, where {max(room, 0):,} fit")
        return prompt

    def _prefill(self, spans: dict[str, _Span]) -> dict[str, Segment]:
        segments = {key: self._segments[key] for key in spans if key in self._segments}
        for has_parent in (False, True):
            missing = [s for s in spans.values() if s.key not in segments and bool(s.parent) == has_parent]
            for batch in within_token_budget(missing, lambda span: span.end, self._prefill_tokens):
                prefixes = [[segments[span.parent]] if span.parent else [] for span in batch]
                for span, segment in zip(batch, self._read_spans(batch, prefixes), strict=True):
                    segments[span.key] = segment
                    if segment.nbytes <= self._segments.maxsize:
                        self._segments[span.key] = segment
        return segments

    def _read_spans(self, spans: Sequence[_Span], prefixes: Sequence[Segments]) -> list[Segment]:
        backbone, shape = self.backbone, self.backbone.cache_shape
        if (keeping := 1 + max(*shape.keys, *shape.states, 0)) < backbone.layer_count:  # Later layers leave nothing.
            backbone = backbone.with_parts(type(backbone.stack)(list(backbone.stack.layers)[:keeping]))
        packing = Packing([span.end - span.start for span in spans], backbone.device)
        prefill = Prefill(shape, packing, prefixes, [() if span.start else span.prompt.image_spans for span in spans])
        embeddings, positions, deep = embed_prompts(backbone, [(span.prompt, span.start, span.end) for span in spans])
        backbone.run_layers(embeddings, positions, prefill, None, deep)
        return prefill.segments()


def embed_prompts(
    backbone: Backbone, stretches: Sequence[tuple[PromptTokens, int, int]]
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """The packed embeddings, positions and deep features of prompts, each from a start to an end.

    A stretch holds all of its prompt's images if it starts at 0, and none otherwise.
    """
    ids = [token for prompt, start, end in stretches for token in prompt.ids[start:end]]
    embeddings = backbone.embed(torch.tensor(ids, device=backbone.device))
    levels: list[Tensor] = []
    offset = 0
    for prompt, start, end in stretches:
        for first, image in prompt.images if start == 0 else ():
            place = slice(offset + first, offset + first + len(image.tokens))
            embeddings[place, : backbone.hidden_size] = image.tokens
            levels = levels or [torch.zeros_like(embeddings) for _ in image.deep]
            for level, features in zip(levels, image.deep, strict=True):
                level[place] = features
        offset += end - start
    positions = torch.cat([prompt.positions[:, start:end] for prompt, start, end in stretches], -1)
    return embeddings, positions.to(backbone.device), levels


def _spans(prompt: PromptTokens, message: Message, fit: ImageFit) -> list[_Span]:
    """Cut after the last image: questions about the same image then share the costly first span."""
    pictures = [fit.model_dump(), *(picture.digest for picture in message.all_pictures)]
    spans: list[_Span] = []
    for start, end in [(0, prompt.images_end), (prompt.images_end, len(prompt.ids) - 1)]:
        if end > start:
            parent = spans[0].key if spans else None
            spans.append(_Span(content_key(pictures, prompt.ids[:end]), parent, prompt, start, end))
    return spans
