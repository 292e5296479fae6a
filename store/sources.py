"""The sources of a workspace, and turning their stored rows back into questions."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from duckdb import DuckDBPyConnection

from ..core.layout import Layout
from ..core.records import Question
from ..data.graders import read_grader
from ..data.images.files import picture_of
from .database import Store
from .spool import Row


@dataclass(frozen=True)
class SourceRecord:
    """`location` is an absolute path, or a hub id. An empty `fingerprint` means not yet read.

    `moved_from` is where it was last read, if it has since moved or been copied together with the workspace.
    `image_root` is an absolute path. `grader` is a rule's name, or FILE.py:FUNCTION with an absolute path. `layout`
    names what was recognised in the rows. Each of these three is empty in the usual case.
    """

    source: str
    kind: str
    location: str
    columns: Mapping[str, str] = field(default_factory=dict)
    holdout: float = 0.0
    benchmarks: tuple[str, ...] = ()
    benchmarks_checked: tuple[str, ...] = ()
    fingerprint: str = ""
    leak_fingerprint: str = ""
    moved_from: str | None = None
    image_root: str = ""
    grader: str = ""
    layout: str = ""

    @property
    def benchmarks_unchecked(self) -> list[str]:
        return [name for name in self.benchmarks if name not in self.benchmarks_checked]

    @property
    def folder(self) -> Path:
        """What the source's image paths are relative to."""
        if self.image_root:
            return Path(self.image_root)
        return Path(self.location).parent if self.kind == "file" else Path(self.location)


def read_sources(store: Store) -> dict[str, SourceRecord]:
    """By name, oldest first. Data that was moved or copied together with the workspace is found beside it."""
    records = {}
    for row in store.rows("FROM sources ORDER BY added_at, source"):
        location = _present_place(row["location"], row["relative_location"], store.layout.root)
        records[row["source"]] = SourceRecord(
            row["source"],
            row["kind"],
            location,
            json.loads(row["columns"]),
            row["holdout"],
            tuple(row["benchmarks"]),
            tuple(row["benchmarks_checked"]),
            row["fingerprint"],
            row["leak_fingerprint"],
            None if location == row["location"] else row["location"],
            _present_place(row["image_root"], row["relative_image_root"], store.layout.root),
            row["grader"],
            row["layout"],
        )
    return records


def _present_place(absolute: str, relative: str | None, workspace: Path) -> str:
    if relative and Path(moved := os.path.normpath(workspace / relative)).exists():
        return moved
    return absolute


def _from_workspace(place: str, workspace: Path) -> str | None:
    if Path(place).is_absolute():
        with suppress(ValueError):  # On another Windows drive.
            return os.path.relpath(place, workspace)
    return None


def known_sources(layout: Layout) -> dict[str, SourceRecord]:
    """Empty where there is no workspace yet, and none is made."""
    return read_sources(Store(layout)) if layout.database.is_file() else {}


def save_source(database: DuckDBPyConnection, record: SourceRecord, workspace: Path) -> None:
    values = vars(record) | {
        "columns": json.dumps(dict(record.columns)),
        "relative_location": _from_workspace(record.location, workspace),
        "relative_image_root": _from_workspace(record.image_root, workspace),
    }
    del values["moved_from"]
    database.execute(
        f"INSERT OR REPLACE INTO sources ({', '.join(values)}) VALUES ({', '.join('$' + name for name in values)})",
        values,
    )


def delete_source(database: DuckDBPyConnection, name: str) -> None:
    """Its rows go. Responses, labels and sides are keyed by content, and stay; so does what is known of its images."""
    for table in ("sources", "source_rows", "rejected_rows", "watched_files", "leaks"):
        database.execute(f"DELETE FROM {table} WHERE source = ?", [name])


class QuestionMaker:
    """Makes questions from rows of the `samples` view."""

    def __init__(self, store: Store) -> None:
        records = read_sources(store)
        self._folders = {name: record.folder for name, record in records.items()}
        self._grader = cache(lambda source: read_grader(records[source].grader))  # It may read a file.
        self._embedded = store.layout.embedded_images
        self._alarms = {name: store.layout.image_alarm(name) for name in self._folders}

    def __call__(self, row: Row) -> Question:
        folder, alarm = self._folders[row["source"]], self._alarms[row["source"]]
        return Question(
            row["question"],
            (row["answer"], *row["also_accepted"]),
            tuple(row["choices"]),
            tuple(picture_of(image, folder, self._embedded, alarm) for image in row["images"]),
            grader=self._grader(row["source"]),
        )
