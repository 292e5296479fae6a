"""What ingesting needs from any source of rows, and the source that is one file of the user's."""

import re
import stat
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path

from ...core.errors import RowError
from ..images.files import ByteRange, Storage, read_range
from .fields import Columns
from .files import read_own_file
from .rows import Positioned

MISSING = "missing"


def file_stamp(path: Path) -> str:
    """Changes whenever the file does. A copy can keep the time of modification, but not the time of change."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return MISSING
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}" if stat.S_ISREG(status.st_mode) else MISSING


class Source(ABC):
    """`label` says what in `folder` is read. `watched` gathers the stamp of each file consulted, found or not."""

    def __init__(self, folder: Path, label: str) -> None:
        self.folder, self.label = folder, label
        self.watched: dict[str, str] = {}

    @abstractmethod
    def rows(self) -> Iterator[Positioned]: ...

    def locate(self, name: str) -> ByteRange:
        """Where the image that a row names is. By default, a file relative to the folder."""
        if (stamp := self.watch(name)) == MISSING:
            windows_path = re.match(r"[A-Za-z]:/", name)
            raise RowError("missing image", f"{name}; write it relative to the data file" if windows_path else name)
        return ByteRange(Storage.PLAIN, name, 0, int(stamp.partition(":")[0]))

    def read_image(self, image: str | bytes) -> bytes:
        """The bytes of an image that a row names or holds."""
        return image if isinstance(image, bytes) else read_range(self.folder, self.locate(image))

    def watch(self, path: str) -> str:
        if path not in self.watched:
            self.watched[path] = file_stamp(self.folder / path)
        return self.watched[path]

    def watch_data(self, path: Path) -> None:
        """Watch a file of rows, which need not lie in the images' folder."""
        self.watch((path.relative_to(self.folder) if path.is_relative_to(self.folder) else path).as_posix())


class OwnFile(Source):
    def __init__(self, path: Path, columns: Columns, image_root: Path | None = None) -> None:
        super().__init__(image_root or path.parent, path.name)
        self._path, self._columns = path, columns

    def rows(self) -> Iterator[Positioned]:
        self.watch_data(self._path)
        return read_own_file(self._path, self._columns)
