"""Decoding each of a source's images once, to learn that it is whole and what its pixels are."""

import hashlib
import os
import threading
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import imagehash
from PIL import Image

from ...core.errors import RowError
from ..readers.source import Source
from .files import MAX_IMAGE_BYTES, ByteRange, ImageRecord, Storage, read_range
from .pixels import OUT_OF_MEMORY, decode_image, decodes_as_in_format_2, pixel_digest, within_memory

# What was found in an image, with the stamp that its file then had.
Finding = tuple[str, ImageRecord]

PACK_FILE = "embedded.pack"
# The stamp that migration_3.sql gives to every finding.
FORMAT_2_STAMP = "format 2"


@within_memory()
def perceptual_hash(image: Image.Image) -> str:
    """256 bits. The usual 64 cannot tell apart two charts drawn from one template."""
    return str(imagehash.phash(image, hash_size=16))


def image_name(image: str | bytes) -> str:
    return image if isinstance(image, str) else "embedded:" + hashlib.sha256(image).hexdigest()[:32]


class ImageInspector:
    """Embedded images are appended to one pack file: a million small files would break a cluster's quota."""

    def __init__(self, source: Source, earlier: dict[str, Finding], pack_folder: Path) -> None:
        self._source, self._earlier, self._pack = source, earlier, pack_folder / PACK_FILE
        self._pack_lock = threading.Lock()
        perceptual_hash(Image.new("L", (1, 1)))  # Imports SciPy now, before a large image can leave no memory for it.
        self.found: dict[str, Finding] = {}
        self._problems: dict[str, RowError] = {}

    def inspect(self, images: Iterable[str | bytes]) -> dict[str, Finding]:
        """Look at these images, and return the findings that are new."""
        waiting: dict[str, tuple[str, ByteRange | bytes, Finding | None]] = {}
        for image in images:
            name = image_name(image)
            if name in self.found or name in self._problems or name in waiting:
                continue
            try:
                place = image if isinstance(image, bytes) else self._source.locate(image)
            except RowError as error:
                self._problems[name] = error.with_traceback(None)
                continue
            stamp = "" if isinstance(place, bytes) else self._source.watch(place.path)
            earlier = self._earlier.pop(name, None)
            if earlier and earlier[0] != FORMAT_2_STAMP and self._still_holds(earlier, stamp, place):
                self.found[name] = earlier
            else:
                waiting[name] = (stamp, place, earlier)

        with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
            outcomes = list(pool.map(lambda each: self._examine(*each[1:]), waiting.values()))
        fresh = {}
        for (name, (stamp, place, earlier)), outcome in zip(waiting.items(), outcomes, strict=True):
            if isinstance(outcome, RowError) and outcome.reason == OUT_OF_MEMORY:  # It may fit alone.
                outcome = self._examine(place, earlier)
            if isinstance(outcome, RowError):
                detail = outcome.detail if isinstance(place, bytes) else f"{name}: {outcome.detail}"
                self._problems[name] = RowError(outcome.reason, detail)
            else:
                self.found[name] = fresh[name] = (stamp, outcome)
        return fresh

    def record(self, image: str | bytes) -> ImageRecord:
        """What `inspect` found, or the error that it met."""
        if problem := self._problems.get(name := image_name(image)):
            raise RowError(problem.reason, problem.detail)
        return self.found[name][1]

    def _still_holds(self, earlier: Finding, stamp: str, place: ByteRange | bytes) -> bool:
        earlier_stamp, record = earlier
        byte_range = ByteRange(record.storage, record.path, record.start, record.size)
        if not isinstance(place, bytes):
            return earlier_stamp == stamp and byte_range == place
        with suppress(RowError):  # The pack may have been deleted, and even filled again with other images.
            return read_range(self._pack.parent, byte_range) == place
        return False

    def _examine(self, place: ByteRange | bytes, earlier: Finding | None) -> ImageRecord | RowError:
        """A file that was only copied or touched is not decoded again."""
        try:
            content = place if isinstance(place, bytes) else read_range(self._source.folder, place)
            if len(content) > MAX_IMAGE_BYTES:
                raise RowError("oversized image", f"more than {MAX_IMAGE_BYTES >> 20} MB")
            crc32 = zlib.crc32(content)
            if (
                earlier
                and earlier[1].crc32 == crc32
                and (earlier[0] != FORMAT_2_STAMP or decodes_as_in_format_2(content))
            ):
                digest, phash = earlier[1].digest, earlier[1].phash
            else:
                image = decode_image(content)
                digest, phash = pixel_digest(image), perceptual_hash(image)
        except RowError as error:
            return RowError(error.reason, error.detail)  # Without its traceback, which holds the pixels.
        if earlier and isinstance(place, bytes) and self._still_holds(earlier, "", place):
            return earlier[1]._replace(digest=digest, phash=phash)
        byte_range = self._append_to_pack(content) if isinstance(place, bytes) else place
        return ImageRecord(digest, *byte_range, crc32, phash)

    def _append_to_pack(self, content: bytes) -> ByteRange:
        self._pack.parent.mkdir(exist_ok=True)
        with self._pack_lock, self._pack.open("ab") as pack:
            start = pack.tell()
            pack.write(content)
        return ByteRange(Storage.WORKSPACE, PACK_FILE, start, len(content))
