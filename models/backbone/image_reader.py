"""Image features: from memory, from disk, or else from the vision encoder."""

import hashlib
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property

import torch
from cachetools import LRUCache
from PIL import Image

from ...core.errors import RowError
from ...core.records import Picture
from ...core.settings import ImageFit
from ...data.images.pixels import prepare_image
from .families import ImageFeatures
from .feature_cache import FeatureCache
from .linears import ADAPTED_VISION_BLOCKS
from .lora import vision_adapters
from .model import Backbone

# The pixels that are encoded at once, by device. One image keeps a CPU busy.
ENCODED_PIXELS = {"cuda": 4_000_000}
_TRUNK = f"without its last {ADAPTED_VISION_BLOCKS} blocks"  # Tells a trunk's file from the features'.

Prepare = Callable[[Picture, ImageFit], Image.Image]


class ImageReader:
    """Keeps at most `memory_bytes` of recent features. `disk_cache` is that of the base model's encoder.

    An encoder with adapters has files of its own there. All encoders share each image's trunk.
    """

    def __init__(self, backbone: Backbone, memory_bytes: int, disk_cache: FeatureCache | None = None) -> None:
        self.backbone, self.memory_bytes, self.disk_cache = backbone, memory_bytes, disk_cache
        self._memory = LRUCache[tuple[str, ImageFit], ImageFeatures](memory_bytes, getsizeof=lambda each: each.nbytes)
        # Set it to 0 for features that never depend on other images. Those cached from a batch are then made again.
        self.encoded_pixels = ENCODED_PIXELS.get(backbone.device.type, 0) if backbone.family.batches_images else 0
        self._saved_seconds = 0.0

    @cached_property
    def _part(self) -> str:
        """What tells these features from those of the base model's encoder."""
        weights = [weight.detach().cpu().numpy().tobytes() for weight in vision_adapters(self.backbone).values()]
        return hashlib.sha256(b"".join(weights)).hexdigest() if weights else ""

    @property
    def _files(self) -> FeatureCache | None:
        cache = self.disk_cache
        return cache and replace(cache, encoder=cache.encoder + self._part)

    @property
    def _trunk_files(self) -> FeatureCache | None:
        """The base model keeps trunks for the sake of a later training run, and so only where there is room."""
        cache = self.disk_cache if self.backbone.family.caches_trunks else None
        return cache and replace(cache, encoder=cache.encoder + _TRUNK, evicts=bool(self._part))

    @property
    def cached_bytes(self) -> int:
        return int(self._memory.currsize)

    def trunks(self, memory_bytes: int = 0) -> "ImageReader":
        disk_cache = self.disk_cache if self.backbone.family.caches_trunks else None
        reader = _TrunkReader(self.backbone, memory_bytes, disk_cache)
        reader.encoded_pixels = self.encoded_pixels
        return reader

    def forget(self) -> None:
        """Empty the memory, as is needed after the encoder's adapters have changed."""
        self._memory.clear()
        vars(self).pop("_part", None)

    def take_saved_seconds(self) -> float:
        """How long it once took to encode the images that were read from disk since the last call."""
        seconds, self._saved_seconds = self._saved_seconds, 0.0
        return seconds

    def lacks(self, picture: Picture, fit: ImageFit) -> bool:
        """Whether reading this picture would mean encoding it."""
        return not self.has_stored(picture, fit) and (picture.digest, fit) not in self._memory

    def has_stored(self, picture: Picture, fit: ImageFit) -> bool:
        return (files := self._files) is not None and files.path(picture, fit).exists()

    @torch.no_grad()
    def read(
        self, pictures: Iterable[Picture], fit: ImageFit, prepare: Prepare = prepare_image
    ) -> tuple[dict[str, ImageFeatures], dict[str, RowError]]:
        """By digest: the features, and why the other pictures cannot be read."""
        features, unreadable = {}, {}
        batch: dict[Picture, Image.Image] = {}
        for picture in pictures:
            if (recent := self._memory.get((picture.digest, fit))) and self._accepts(recent):
                features[picture.digest] = recent
            elif stored := self._from_disk(self._files, picture, fit):
                features[picture.digest] = self._remembered(picture, fit, stored[0])
            elif stored := self._from_disk(self._trunk_files, picture, fit):
                features |= self._finish_and_keep([picture], fit, [stored[0]], time.perf_counter() - stored[1])
            else:
                try:
                    batch[picture] = prepare(picture, fit)
                except RowError as error:
                    unreadable[picture.digest] = error
            if sum(image.width * image.height for image in batch.values()) > self.encoded_pixels:
                features |= self._encode_and_keep(batch, fit)
                batch = {}
        return features | (self._encode_and_keep(batch, fit) if batch else {}), unreadable

    def _accepts(self, features: ImageFeatures) -> bool:
        return bool(self.encoded_pixels) or not features.batched

    def _from_disk(
        self, files: FeatureCache | None, picture: Picture, fit: ImageFit
    ) -> tuple[ImageFeatures, float] | None:
        stored = files.get(picture, fit, self.backbone.device) if files else None
        if stored is None or not self._accepts(stored[0]):
            return None
        self._saved_seconds += stored[1]
        return stored

    def _encode_and_keep(self, batch: dict[Picture, Image.Image], fit: ImageFit) -> dict[str, ImageFeatures]:
        started, pictures = time.perf_counter(), list(batch)
        made = self.backbone.encode_trunks(list(batch.values()))
        trunks = [replace(each, batched=len(batch) > 1) for each in made]
        _store(self._trunk_files, pictures, fit, trunks, started)
        return self._finish_and_keep(pictures, fit, trunks, started)

    def _finish(self, trunks: Sequence[ImageFeatures]) -> Sequence[ImageFeatures]:
        return [replace(each, batched=trunks[0].batched) for each in self.backbone.encode_rest(trunks)]

    def _finish_and_keep(
        self, pictures: Sequence[Picture], fit: ImageFit, trunks: Sequence[ImageFeatures], started: float
    ) -> dict[str, ImageFeatures]:
        _store(self._files, pictures, fit, encoded := self._finish(trunks), started)
        return {each.digest: self._remembered(each, fit, made) for each, made in zip(pictures, encoded, strict=True)}

    def _remembered(self, picture: Picture, fit: ImageFit, features: ImageFeatures) -> ImageFeatures:
        if features.nbytes <= self._memory.maxsize:
            self._memory[picture.digest, fit] = features
        return features


class _TrunkReader(ImageReader):
    @cached_property
    def _part(self) -> str:
        return _TRUNK

    @property
    def _trunk_files(self) -> None:
        return None

    def _finish(self, trunks: Sequence[ImageFeatures]) -> Sequence[ImageFeatures]:
        return trunks


def _store(
    files: FeatureCache | None,
    pictures: Sequence[Picture],
    fit: ImageFit,
    encoded: Sequence[ImageFeatures],
    started: float,
) -> None:
    """Each with its share of the time since `started`."""
    if files is None:
        return
    if encoded[0].tokens.is_cuda:
        torch.cuda.synchronize(encoded[0].tokens.device)
    per_token = (time.perf_counter() - started) / sum(len(each.tokens) for each in encoded)
    for picture, features in zip(pictures, encoded, strict=True):
        files.put(picture, fit, features, per_token * len(features.tokens))
