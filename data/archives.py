"""Finding members inside zip and tar files. Nothing is ever unpacked, so no member's name can do harm."""

import struct
import tarfile
import zipfile
from pathlib import Path

from ..core.errors import GproError, first_line
from .image_files import Storage, Stretch

_ZIP_STORAGE = {zipfile.ZIP_STORED: Storage.PLAIN, zipfile.ZIP_DEFLATED: Storage.DEFLATED}
# A zip member's header: 26 fixed bytes, then the lengths of its name and extra field.
_ZIP_HEADER = struct.Struct("<26xHH")


def index_archive(path: Path) -> dict[str, Stretch]:
    """Where each regular file's bytes lie. Links are left out."""
    try:
        members = _index_zip(path) if path.suffix == ".zip" else _index_tar(path)
    except (zipfile.BadZipFile, tarfile.TarError, struct.error) as error:
        raise GproError(f"{path} is damaged or unfinished; download it again ({first_line(error)})") from error
    return {name.replace("\\", "/").removeprefix("./"): stretch for name, stretch in members.items()}


def _index_zip(path: Path) -> dict[str, Stretch]:
    members, file_name = {}, path.name
    with zipfile.ZipFile(path) as archive, path.open("rb", buffering=0) as file:
        for member in archive.infolist():
            if member.is_dir():
                continue
            if member.compress_type not in _ZIP_STORAGE or member.flag_bits & 1:
                raise GproError(f"{path} is encrypted or unusually compressed. Unpack it and remove the archive.")
            file.seek(member.header_offset)
            start = member.header_offset + _ZIP_HEADER.size + sum(_ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size)))
            members[member.filename] = Stretch(
                _ZIP_STORAGE[member.compress_type], file_name, start, member.compress_size
            )
    return members


def _index_tar(path: Path) -> dict[str, Stretch]:
    members, file_name = {}, path.name
    with tarfile.open(path, "r:") as archive:
        while (member := archive.next()) is not None:
            if member.isreg() and not member.issparse():
                members[member.name] = Stretch(Storage.PLAIN, file_name, member.offset_data, member.size)
            archive.members.clear()  # type: ignore[attr-defined]  # It would keep every header in memory.
    return members
