"""Matching each `--data` argument to a source of the workspace, or to a new one."""

import shlex
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, count, islice
from pathlib import Path

from ...core.errors import GproError, RowError
from ...core.layout import Layout
from ...data.readers.fields import Columns
from ...data.readers.locations import locate_own_data, open_own_data
from ...data.readers.published import PUBLICATIONS, PublishedSource, download_publication
from ...data.readers.rows import DataRow, checked
from ...data.readers.source import Source
from ...store.database import Store
from ...store.sources import SourceRecord

_ROWS_COMPARED = 50
_STORED_ROWS = """
SELECT DISTINCT question, [image.crc32 FOR image IN images] AS files FROM source_rows
WHERE source = ? AND list_contains(?::VARCHAR[], question)
"""


def publication_named(text: str) -> str | None:
    return next((name for name, p in PUBLICATIONS.items() if text.lower() in (name, p.hub_id.lower())), None)


def find_source(argument: str, known: Mapping[str, SourceRecord], layout: Layout) -> SourceRecord:
    """`argument` is a known or published source's name, a file, a folder or a hub id, perhaps after NAME=."""
    name, location = "", argument
    if not Path(argument).expanduser().exists():
        if argument in known and (Path(known[argument].location).exists() or not publication_named(argument)):
            return known[argument]
        if "=" in argument:
            name, _, location = argument.partition("=")
    kind, location = _kind_and_location(publication_named(name), location)
    name = kind if kind in PUBLICATIONS else name or _name_for(location, known, layout)
    if name in known:
        return replace(known[name], kind=kind, location=location, moved_from=None)
    return SourceRecord(name, kind, location)


def _kind_and_location(publication: str | None, location: str) -> tuple[str, str]:
    path = Path(location).expanduser()
    if publication and not path.is_dir():
        raise GproError(f"No folder at {path.absolute()}. Give {publication}= the folder that holds its files.")
    inside = (name for name, each in PUBLICATIONS.items() if (path / each.rows_file).is_file())
    if publication := publication or next(inside, None):
        return publication, str(path.resolve())
    if not path.exists() and (publication := publication_named(location)):
        return publication, str(download_publication(publication))
    if found := locate_own_data(location):
        return found
    raise GproError(f"No data at {path.absolute()}. Check --data: a file, a hub id, or {', '.join(PUBLICATIONS)}.")


def _name_for(location: str, known: Mapping[str, SourceRecord], layout: Layout) -> str:
    for record in known.values():
        if record.location == location:
            return record.source
    if not (path := Path(location)).is_absolute():
        return location
    vanished = [r for r in known.values() if Path(r.location).name == path.name and not Path(r.location).exists()]
    for record in vanished:  # Many files are called train.jsonl, so only its rows can show that one has moved.
        if _shares_rows(replace(record, location=location), layout):
            return record.source
    names = chain(
        (path.stem, f"{path.parent.name}/{path.stem}", f"{path.parent.name}/{path.name}"),
        (f"{path.parent.name}/{path.stem}-{number}" for number in count(2)),
    )
    return next(name for name in names if name not in known and name not in PUBLICATIONS)


def relocated(record: SourceRecord, layout: Layout) -> SourceRecord:
    """The record in its present place. A workspace that moved alone may find another file of the same name there."""
    if record.moved_from and not _shares_rows(record, layout):
        raise GproError(
            f"{record.source} was read from {record.moved_from}, but the workspace has moved, and {record.location} "
            f"beside it has other rows. Say which to read with --data {record.source}=FILE."
        )
    return replace(record, moved_from=None)


def _shares_rows(record: SourceRecord, layout: Layout) -> bool:
    """Whether most of the first rows at the record's location are the source's. Their golds may differ."""
    rows: list[tuple[str, tuple[int, ...]]] = []
    with suppress(GproError):  # It lacks the source's columns, for example.
        source = open_source(record)
        for _, row in map(partial(checked, own_grader=bool(record.grader)), islice(source.rows(), _ROWS_COMPARED)):
            if isinstance(row, DataRow):
                with suppress(RowError):
                    files = map(source.read_image, row.images)
                    rows.append((row.question, tuple(map(zlib.crc32, files))))
    stored = Store(layout).rows(_STORED_ROWS, [record.source, [question for question, _ in rows]])
    known = {(row["question"], tuple(row["files"])) for row in stored}
    return 2 * sum(row in known for row in rows) > len(rows)


def open_source(record: SourceRecord) -> Source:
    path = Path(record.location)
    if path.is_absolute() and not path.exists():
        raise GproError(
            f"{record.source} is no longer at {path}. Point at it with --data {record.source}=NEW_PLACE, or run "
            f"`gpro-data remove-source {shlex.quote(record.source)}`."
        )
    if record.kind in PUBLICATIONS:
        return PublishedSource(record.kind, path)
    columns = Columns(record.columns, keep_sentences=bool(record.grader))
    return open_own_data(record.kind, record.location, columns, record.image_root)
