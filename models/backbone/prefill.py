"""Reading prompts: each image is encoded once, and each prompt prefilled once.

Prompt tokens take the fast path, so what is computed here holds for a backbone and for all GPR modules on top of it,
for as long as the backbone does not change.
"""

import copy
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeVar

import torch
from cachetools import LRUCache
from PIL import Image
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ...core.errors import RowError
from ...core.hashing import content_key
from ...core.records import Message, Picture
from ...core.settings import AskSettings, ImageFit
from ...data.images.pixels import prepare_image
from .attention import Packing
from .families import ImageFeatures
from .feature_cache import FeatureCache
from .kv_cache import Prefill, Segment, Segments
from .model import Backbone
from .stock_prompts import StockTokenizer
from .tokenizer import ChatTokenizer, PromptTokens

PREFILL_TOKENS = 4096
# The pixels that are encoded at once, by device. One image keeps a CPU busy.
ENCODED_PIXELS = {"cuda": 4_000_000}

T = TypeVar("T")
Prepare = Callable[[Picture, ImageFit], Image.Image]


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


def _feature_cache(size: int) -> LRUCache[tuple[str, ImageFit], ImageFeatures]:
    return LRUCache(size, getsizeof=lambda features: features.nbytes)


class PromptReader:
    """Turns messages into contexts, keeping at most `cache_bytes` of recent features, keys and values."""

    def __init__(self, backbone: Backbone, cache_bytes: int) -> None:
        self.backbone = backbone
        self.tokenizer = (StockTokenizer if backbone.is_stock else ChatTokenizer)(backbone)
        # Two caches, so that bulky keys and values never push out features, which cost more to remake.
        self._features = _feature_cache(cache_bytes // 4)
        self._segments = _segment_cache(cache_bytes * 3 // 4)
        self._prefill_tokens = PREFILL_TOKENS
        # Set it to 0 for features that never depend on other images. Those cached from a batch are then made again.
        self.encoded_pixels = ENCODED_PIXELS.get(backbone.device.type, 0) if backbone.family.batches_images else 0
        self.disk_cache: FeatureCache | None = None
        self._saved_seconds = 0.0

    def fork(self, backbone: Backbone, *, cache_bytes: int | None = None, batched: bool = True) -> Self:
        """A reader that keeps keys and values of its own, and shares image features if the vision encoder is the same.

        Unbatched, a prompt's rounding errors do not depend on what else was read with it, or was still cached.
        """
        other = copy.copy(self)
        other.backbone, other._prefill_tokens = backbone, PREFILL_TOKENS if batched else 0
        other._segments = _segment_cache(int(self._segments.maxsize) if cache_bytes is None else cache_bytes)
        if backbone.vision is not self.backbone.vision:
            other._features, other.disk_cache = _feature_cache(self.feature_cache_bytes), None
        return other

    def emptied(self) -> "PromptReader":
        """Another reader, with as much room and nothing in its memory."""
        other = PromptReader(self.backbone, 4 * self.feature_cache_bytes)
        other.disk_cache = self.disk_cache
        return other

    def forget(self, *, images: bool = False) -> None:
        """Drop the prompts' keys and values after the decoder has changed, and `images` after the encoder has."""
        self._segments.clear()
        if images:
            self._features.clear()

    def take_saved_seconds(self) -> float:
        """How long it once took to encode the images that were read from disk since the last call."""
        seconds, self._saved_seconds = self._saved_seconds, 0.0
        return seconds

    @property
    def feature_cache_bytes(self) -> int:
        return int(self._features.maxsize)

    @property
    def cached_bytes(self) -> int:
        return int(self._features.currsize + self._segments.currsize)

    def lacks(self, picture: Picture, fit: ImageFit) -> bool:
        """Whether reading this picture would mean encoding it."""
        on_disk = self.disk_cache is not None and self.disk_cache.path(picture, fit).exists()
        return not on_disk and (picture.digest, fit) not in self._features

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
        features, unreadable = self._read_images(pictures.values(), settings.image_fit, prepare)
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

    def read_with_gradients(self, messages: Sequence[Message], fit: ImageFit) -> list[Context]:
        """For training the vision encoder. Only one image's activations are held at a time, in the backward pass."""
        features = {
            picture.digest: checkpoint(self.backbone.encode, [prepare_image(picture, fit)], use_reentrant=False)[0]
            for picture in dict.fromkeys(picture for message in messages for picture in message.all_pictures)
        }
        return [Context(self.tokenizer.prompt(message, features), ()) for message in messages]

    def _read_images(
        self, pictures: Iterable[Picture], fit: ImageFit, prepare: Prepare
    ) -> tuple[dict[str, ImageFeatures], dict[str, RowError]]:
        """By digest: the features, and why the other pictures cannot be read."""
        features, unreadable = {}, {}
        batch: dict[Picture, Image.Image] = {}
        for picture in pictures:
            if (cached := self._cached_features(picture, fit)) is not None:
                features[picture.digest] = cached
                continue
            try:
                batch[picture] = prepare(picture, fit)
            except RowError as error:
                unreadable[picture.digest] = error
            if sum(image.width * image.height for image in batch.values()) > self.encoded_pixels:
                features |= self._encode(batch, fit)
                batch = {}
        return features | (self._encode(batch, fit) if batch else {}), unreadable

    def _cached_features(self, picture: Picture, fit: ImageFit) -> ImageFeatures | None:
        features, seconds = self._features.get((picture.digest, fit)), 0.0
        if features is None and self.disk_cache:
            features, seconds = self.disk_cache.get(picture, fit, self.backbone.device) or (None, 0.0)
        if features is None or (features.batched and not self.encoded_pixels):
            return None
        self._saved_seconds += seconds
        return self._remembered(picture, fit, features)

    def _encode(self, batch: dict[Picture, Image.Image], fit: ImageFit) -> dict[str, ImageFeatures]:
        started = time.perf_counter()
        encoded = [replace(each, batched=len(batch) > 1) for each in self.backbone.encode(list(batch.values()))]
        if self.disk_cache:
            if encoded[0].tokens.is_cuda:
                torch.cuda.synchronize(encoded[0].tokens.device)
            per_token = (time.perf_counter() - started) / sum(len(each.tokens) for each in encoded)
            for picture, features in zip(batch, encoded, strict=True):
                self.disk_cache.put(picture, fit, features, per_token * len(features.tokens))
        return {each.digest: self._remembered(each, fit, made) for each, made in zip(batch, encoded, strict=True)}

    def _remembered(self, picture: Picture, fit: ImageFit, features: ImageFeatures) -> ImageFeatures:
        if features.nbytes <= self._features.maxsize:
            self._features[picture.digest, fit] = features
        return features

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
