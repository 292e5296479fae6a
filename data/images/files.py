"""Finding an image's bytes again: a whole file, a member of a zip or tar file, or a part of the workspace's pack.

Nothing is ever unpacked, so no member's name can reach the file system.
"""

import struct
import tarfile
import zipfile
import zlib
from collections.abc import Mapping
from contextlib import suppress
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ...core.errors import GproError, RowError, first_line
from ...core.records import Picture

MAX_IMAGE_BYTES = 64 << 20
# A zip member's header: 26 fixed bytes, then the lengths of its name and extra field.
_ZIP_HEADER = struct.Struct("<26xHH")


class Storage(StrEnum):
    PLAIN = "plain"
    DEFLATED = "deflated"  # A compressed zip member.
    WORKSPACE = "workspace"  # Was embedded in a data file; `path` is under the workspace.


class ByteRange(NamedTuple):
    """`size` bytes from `start` of the file at `path`, which is relative to the source's folder."""

    storage: str
    path: str
    start: int
    size: int


class ImageRecord(NamedTuple):
    digest: str
    storage: str
    path: str
    start: int
    size: int
    crc32: int
    phash: str


def read_range(folder: Path, byte_range: ByteRange) -> bytes:
    """At most MAX_IMAGE_BYTES are ever read or inflated, whatever an archive claims."""
    too_large = RowError("oversized image", f"more than {MAX_IMAGE_BYTES >> 20} MB")
    if byte_range.size > MAX_IMAGE_BYTES:
        raise too_large
    try:
        with (folder / byte_range.path).open("rb") as file:
            file.seek(byte_range.start)
            content = file.read(byte_range.size)
        if byte_range.storage == Storage.DEFLATED:
            content = zlib.decompressobj(-zlib.MAX_WBITS).decompress(content, MAX_IMAGE_BYTES + 1)
    except OSError as error:
        raise RowError("missing image", f"{folder / byte_range.path}: {error.strerror}") from error
    except zlib.error as error:
        raise RowError("broken image", f"{byte_range.path} is damaged") from error
    if len(content) > MAX_IMAGE_BYTES:
        raise too_large
    return content


def _read_unchanged(folder: Path, byte_range: ByteRange, crc32: int, alarm: Path | None) -> bytes:
    try:
        content = read_range(folder, byte_range)
        if zlib.crc32(content) != crc32:
            raise RowError("changed image", f"{byte_range.path} differs from when it was read")
    except RowError as error:
        if alarm:
            with suppress(OSError):  # The workspace may be read-only.
                alarm.touch()
        raise RowError(error.reason, f"{error.detail}; run `gpro-data ingest`") from error
    return content


def picture_of(
    record: Mapping[str, Any], source_folder: Path, workspace_images: Path, alarm: Path | None = None
) -> Picture:
    """The file `alarm` is made if the image turns out to have changed or gone."""
    folder = workspace_images if record["storage"] == Storage.WORKSPACE else source_folder
    byte_range = ByteRange(record["storage"], record["path"], record["start"], record["size"])
    return Picture(record["digest"], partial(_read_unchanged, folder, byte_range, record["crc32"], alarm))


_ZIP_STORAGE = {zipfile.ZIP_STORED: Storage.PLAIN, zipfile.ZIP_DEFLATED: Storage.DEFLATED}


def index_archive(path: Path) -> dict[str, ByteRange]:
    """Where each regular file's bytes lie. Links are left out."""
    try:
        members = _index_zip(path) if path.suffix == ".zip" else _index_tar(path)
    except (zipfile.BadZipFile, tarfile.TarError, struct.error) as error:
        raise GproError(f"{path} is damaged or unfinished; download it again ({first_line(error)})") from error
    return {name.replace("\\", "/").removeprefix("./"): byte_range for name, byte_range in members.items()}


def _index_zip(path: Path) -> dict[str, ByteRange]:
    members, file_name = {}, path.name
    with zipfile.ZipFile(path) as archive, path.open("rb", buffering=0) as file:
        for member in archive.infolist():
            if member.is_dir():
                continue
            if member.compress_type not in _ZIP_STORAGE or member.flag_bits & 1:
                raise GproError(f"{path} is encrypted or unusually compressed. Unpack it and remove the archive.")
            file.seek(member.header_offset)
            start = member.header_offset + _ZIP_HEADER.size + sum(_ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size)))
            members[member.filename] = ByteRange(
                _ZIP_STORAGE[member.compress_type], file_name, start, member.compress_size
            )
    return members


def _index_tar(path: Path) -> dict[str, ByteRange]:
    members, file_name = {}, path.name
    with tarfile.open(path, "r:") as archive:
        while (member := archive.next()) is not None:
            if member.isreg() and not member.issparse():
                members[member.name] = ByteRange(Storage.PLAIN, file_name, member.offset_data, member.size)
            archive.members.clear()  # type: ignore[attr-defined]  # It would keep every header in memory.
    return members
