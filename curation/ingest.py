"""`ingest`: read data into the workspace, accounting for every row."""

import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..core.claims import claim
from ..core.errors import UsageError
from ..core.hashing import content_key
from ..core.layout import Layout, PathLike
from ..data.fields import Columns
from ..data.sources import file_stamp
from ..grading import grader_version
from ..inference.regrading import regrade
from ..store.database import Store
from ..store.sample_index import rebuild_sample_index
from ..store.sources import SourceRecord, read_sources, save_source
from ..store.summaries import SourceSummary, summarise_sources
from .source_names import find_source, open_source
from .staging import load_staged, stage_source

# Raise this when a reader's output changes, so that sources are read again.
READER_VERSION = 1


def ingest(
    data: PathLike | Sequence[PathLike] = (),
    *,
    columns: Mapping[str, str] | None = None,
    holdout: float | None = None,
    workspace: PathLike | None = None,
) -> list[SourceSummary]:
    """Read each source that is new or has changed. Without `data`, that is the workspace's own sources.

    `columns` and `holdout` are remembered for each source.
    """
    layout = Layout.at(workspace)
    arguments = [os.fspath(item) for item in ([data] if isinstance(data, str | os.PathLike) else data)]
    Columns(columns or {})
    if holdout is not None and not 0 <= holdout <= 1:
        raise UsageError("--holdout is a share between 0 and 1, such as 0.1.")

    known = read_sources(Store(layout)) if layout.database.is_file() else {}
    wanted: dict[str, SourceRecord] = {}
    for argument in arguments:
        record = find_source(argument, known | wanted)
        wanted[record.source] = record
    if not (wanted := wanted or known):
        raise UsageError("Give --data a file of questions.")

    store = Store(layout, create=True)
    with claim(layout.root / "ingest.lock", "Another ingest", wait=True):
        known = read_sources(store)
        for record in wanted.values():
            record = replace(record, columns=columns or record.columns)
            record = record if holdout is None else replace(record, holdout=holdout)
            _refresh(store, record, known.get(record.source))
    regrade(store)
    return [summary for summary in summarise_sources(store) if summary.source in wanted]


def _refresh(store: Store, record: SourceRecord, stored: SourceRecord | None) -> None:
    source = open_source(record)
    fingerprint = content_key(READER_VERSION, grader_version(), dict(record.columns), record.kind, source.label)
    record = replace(record, fingerprint=fingerprint)
    watched = store.snapshot("SELECT path, stamp FROM watched_files WHERE source = ?", [record.source])
    unchanged = (
        stored is not None
        and stored.fingerprint == fingerprint
        and all(file_stamp(source.folder / row["path"]) == row["stamp"] for row in watched.rows)
    )
    if unchanged and record == stored:
        return

    staging = store.layout.root / "staging"
    staging.mkdir(exist_ok=True)
    try:
        if not unchanged:
            stage_source(store, record.source, source, staging)
        with store.open() as database:
            database.begin()
            save_source(database, record, store.layout.root)
            if not unchanged:
                load_staged(database, record.source, staging)
            rebuild_sample_index(database)
            database.commit()
    finally:
        shutil.rmtree(staging)
