"""Where things live in a workspace folder. Nothing here opens the database, so training can use it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from .errors import UsageError
from .files import atomic_write
from .hashing import content_key

PathLike = str | os.PathLike[str]
Paths = PathLike | Sequence[PathLike]


def as_strings(paths: Paths) -> list[str]:
    return [os.fspath(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]


@dataclass(frozen=True)
class Shelf:
    """A folder of results that remembers which was made last, even one that was written elsewhere."""

    folder: Path

    def latest(self) -> Path | None:
        pointer = self.folder / "latest.txt"
        return self.folder / pointer.read_text(encoding="utf-8").rstrip("\n") if pointer.is_file() else None

    def set_latest(self, path: Path) -> None:
        path = path.resolve()
        # Relative where possible, so that the workspace can be moved.
        pointed = path.relative_to(self.folder) if path.is_relative_to(self.folder) else path
        with atomic_write(self.folder / "latest.txt") as draft:
            draft.write_text(f"{pointed}\n", encoding="utf-8")


@dataclass(frozen=True)
class Layout:
    root: Path

    @classmethod
    def at(cls, workspace: PathLike | None) -> Self:
        root = Path(workspace or os.environ.get("GPRO_WORKSPACE") or "gpro-run").expanduser().resolve()
        if root.is_file():
            raise UsageError(f"The workspace {root} is a file. Give --workspace a folder.")
        return cls(root)

    @property
    def database(self) -> Path:
        return self.root / "workspace.duckdb"

    @property
    def spool(self) -> Path:
        return self.root / "spool"

    @property
    def embedded_images(self) -> Path:
        return self.root / "images"

    def image_alarm(self, source: str) -> Path:
        """While this file exists, the source's images are not trusted, and the next ingest checks every one."""
        return self.root / f"images-{content_key(source)[:12]}.changed"

    @property
    def features(self) -> Path:
        return self.root / "features"

    @property
    def teachers_file(self) -> Path:
        return self.root / "teachers.toml"

    def run_lock(self, run_id: str) -> Path:
        return self.root / f"run-{run_id}.lock"

    @property
    def curricula(self) -> Shelf:
        return Shelf(self.root / "curricula")

    @property
    def plans(self) -> Path:
        return self.root / "plans"

    @property
    def training(self) -> Path:
        return self.root / "training"

    @property
    def checkpoints(self) -> Shelf:
        return Shelf(self.root / "checkpoints")
