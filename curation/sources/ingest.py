"""`ingest`: read data into the workspace, accounting for every row."""

import logging
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from ...core.errors import GproError, UsageError
from ...core.hashing import content_key
from ...core.layout import Layout, PathLike, Paths, as_strings
from ...core.locks import claim
from ...data.graders import checked_grader
from ...data.images.inspection import PACK_FILE
from ...data.readers.fields import Columns
from ...data.readers.locations import locate_image_root
from ...data.readers.published import PUBLICATIONS
from ...data.readers.source import file_stamp
from ...evaluation.benchmarks import Benchmark
from ...grading import grader_version
from ...inference.runner import regrade
from ...store.database import Store
from ...store.sample_index import rebuild_sample_index
from ...store.sources import SourceRecord, delete_source, known_sources, read_sources, save_source
from ...store.summaries import SourceSummary, summarise_sources
from .decontamination import BenchmarkCache, benchmarks_for, leak_fingerprint, record_leaks
from .grouping import find_copies
from .naming import find_source, open_source, relocated
from .staging import load_staged, stage_source

log = logging.getLogger(__name__)

# Raise this when a reader's output changes, so that sources are read again.
READER_VERSION = 3

_BEYOND_THE_PACK = """
SELECT DISTINCT source FROM image_files SEMI JOIN sources USING (source)
WHERE storage = 'workspace' AND start + size > ?
"""


def ingest(
    data: Paths = (),
    *,
    columns: Mapping[str, str] | None = None,
    image_root: PathLike | None = None,
    grader: str | None = None,
    holdout: float | None = None,
    decontaminate: Paths = (),
    workspace: PathLike | None = None,
) -> list[SourceSummary]:
    """Read each source that is new or has changed. The other arguments are remembered for each source.

    Without `data`, the sources are the workspace's own or, if it has none, the three published ones.
    An empty `image_root` or `grader` goes back to the default.
    """
    layout = Layout.at(workspace)
    Columns(columns or {})
    root = None if image_root is None else locate_image_root(image_root)
    grader = grader and checked_grader(grader)
    if holdout is not None and not 0 <= holdout <= 1:
        raise UsageError("--holdout is a share between 0 and 1, such as 0.1.")

    known = known_sources(layout)
    wanted: dict[str, SourceRecord] = {}
    for argument in as_strings(data) or ([] if known else PUBLICATIONS):
        record = find_source(argument, known | wanted, layout)
        wanted[record.source] = record
    records = [
        replace(
            relocated(record, layout),
            columns=record.columns if record.kind in PUBLICATIONS else {**record.columns, **(columns or {})},
            image_root=record.image_root if root is None or record.kind in PUBLICATIONS else root,
            grader=record.grader if grader is None else grader,
            holdout=record.holdout if holdout is None else holdout,
            benchmarks=benchmarks_for(record, as_strings(decontaminate)),
        )
        for record in (wanted or known).values()
    ]

    store, cache = Store(layout, create=True), BenchmarkCache()
    with _sole_ingest(store):
        known = read_sources(store)
        records = [_refresh(store, record, known.get(record.source), cache, bool(decontaminate)) for record in records]
        _mend(store)
    regrade(store)
    for record in records:
        if unchecked := [Benchmark.named(text).name for text in record.benchmarks_unchecked]:
            log.warning(
                "%s could not be checked for items of %s. Run `gpro-data download --benchmark all`, or give "
                "--decontaminate NAME=PATH.",
                record.source,
                ", ".join(unchecked),
            )
    names = {record.source for record in records}
    return [summary for summary in summarise_sources(store) if summary.source in names]


def remove_source(name: str, *, workspace: PathLike | None = None) -> list[SourceSummary]:
    """Take a source's rows out of the workspace, and return the sources that are left.

    No file, response or label is deleted: ingest the same rows again, and their work is back.
    """
    store = Store(Layout.at(workspace))
    with _sole_ingest(store):
        if name not in (known := read_sources(store)):
            raise UsageError(f"No source is called {name}. The workspace has {', '.join(known) or 'none'}.")
        with store.open() as database:
            database.begin()
            delete_source(database, name)
            rebuild_sample_index(database)
            database.commit()
        store.layout.image_alarm(name).unlink(missing_ok=True)
    regrade(store)
    return summarise_sources(store)


def mend_sources(store: Store) -> None:
    """Read again the sources whose images were found changed or gone, without looking for other edits."""
    with _sole_ingest(store):
        _mend(store)


@contextmanager
def _sole_ingest(store: Store) -> Iterator[None]:
    with claim(store.layout.root / "ingest.lock", "Another ingest", wait=True):
        # Before any source fills a deleted pack again, which would hide the loss from the others.
        pack = store.layout.embedded_images / PACK_FILE
        for row in store.rows(_BEYOND_THE_PACK, [pack.stat().st_size if pack.is_file() else 0]):
            store.layout.image_alarm(row["source"]).touch()
        yield


def _mend(store: Store) -> None:
    for record in read_sources(store).values():
        if store.layout.image_alarm(record.source).exists():
            try:
                _refresh(store, relocated(record, store.layout), record, BenchmarkCache(), retry_benchmarks=False)
            except GproError as error:  # The work at hand may not need this source.
                log.warning("The images of %s cannot be restored. %s", record.source, error)
    if copies := find_copies(store, _folders(store)):  # Of images that an earlier version read.
        with store.open() as database:
            database.begin()
            rebuild_sample_index(database, copies)
            database.commit()


def _folders(store: Store) -> dict[str, Path]:
    return {name: record.folder for name, record in read_sources(store).items()}


def _refresh(
    store: Store, record: SourceRecord, stored: SourceRecord | None, cache: BenchmarkCache, retry_benchmarks: bool
) -> SourceRecord:
    source = open_source(record)
    # With an image root, the data is watched by its absolute path, which would not show that other data took its place.
    places = (record.location, record.image_root) if record.image_root else source.label
    fingerprint = content_key(
        READER_VERSION, grader_version(), bool(record.grader), dict(record.columns), record.kind, places
    )
    record = replace(record, fingerprint=fingerprint)
    alarm = store.layout.image_alarm(record.source)
    watched = store.snapshot("SELECT path, stamp FROM watched_files WHERE source = ?", [record.source])
    reread = (
        stored is None
        or alarm.exists()
        or stored.fingerprint != fingerprint
        or any(file_stamp(source.folder / row["path"]) != row["stamp"] for row in watched.rows)
    )
    recheck = reread or record.leak_fingerprint != leak_fingerprint(record)
    recheck |= retry_benchmarks and bool(record.benchmarks_unchecked)
    if not recheck and record == stored:
        return record

    record, items = cache.fetch(record) if recheck else (record, [])
    staging = store.layout.root / "staging"
    staging.mkdir(exist_ok=True)
    try:
        if reread:
            layout = stage_source(store, record.source, source, staging, own_grader=bool(record.grader))
            record = replace(record, layout=layout)
        del source  # An archive's index is large.
        copies = find_copies(store, _folders(store) | {record.source: record.folder})
        with store.open() as database:
            database.begin()
            save_source(database, record, store.layout.root)
            if reread:
                load_staged(database, record.source, staging)
            if recheck:
                record_leaks(database, record, items)
            rebuild_sample_index(database, copies)
            database.commit()
        if reread:
            alarm.unlink(missing_ok=True)
    finally:
        shutil.rmtree(staging)
    return record
