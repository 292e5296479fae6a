"""Keeping benchmark items out of the training pool."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa
from duckdb import DuckDBPyConnection

from ...core.errors import GproError
from ...core.hashing import content_key
from ...data.benchmarks import BENCHMARKS, Benchmark
from ...data.leaks import MAX_DISTANCE, BenchmarkItem, items_by_picture, same_question, wording_of
from ...data.readers.published import PUBLICATIONS
from ...store.database import fetch_rows
from ...store.sources import SourceRecord

log = logging.getLogger(__name__)

_CANDIDATES = """
SELECT input_id, question, phash
FROM (SELECT input_id, question, unnest(images).phash AS phash FROM source_rows WHERE source = $source)
SEMI JOIN near USING (phash)
"""


def benchmarks_for(record: SourceRecord, requested: Sequence[str]) -> tuple[str, ...]:
    """What to check a source against. The published ones keep the five unless `none` is asked for."""
    if not requested and record.fingerprint:
        return record.benchmarks
    five = "all" in requested or (record.kind in PUBLICATIONS and "none" not in requested)
    named = [Benchmark.named(text) for text in requested if text not in ("all", "none")]
    for benchmark in named:
        benchmark.check_exists()
    unnamed = [name for name in BENCHMARKS if five and all(name != benchmark.name for benchmark in named)]
    return tuple(dict.fromkeys([*unnamed, *map(str, named)]))


def leak_fingerprint(record: SourceRecord) -> str:
    """Changes when a benchmark does, or becomes available."""
    files = [Benchmark.named(text).cache_file for text in record.benchmarks]
    return content_key(MAX_DISTANCE, [(file.name, file.is_file()) for file in files])


class BenchmarkShelf:
    """Fetches each benchmark at most once, however many sources are checked."""

    def __init__(self) -> None:
        self._items: dict[str, list[BenchmarkItem] | None] = {}

    def fetch(self, record: SourceRecord) -> tuple[SourceRecord, list[BenchmarkItem]]:
        """The items to check against, and the record with a note of which benchmarks those cover."""
        for text in record.benchmarks:
            if text not in self._items:
                benchmark = Benchmark.named(text)
                try:
                    self._items[text] = benchmark.items()
                except GproError as error:
                    if benchmark.path is not None and benchmark.path.exists():
                        raise
                    log.info("%s is not available. %s", benchmark.name, error)
                    self._items[text] = None
        checked = tuple(text for text in record.benchmarks if self._items[text] is not None)
        items = [item for text in checked for item in self._items[text] or ()]
        return replace(record, benchmarks_checked=checked, leak_fingerprint=leak_fingerprint(record)), items


def record_leaks(database: DuckDBPyConnection, record: SourceRecord, items: Sequence[BenchmarkItem]) -> None:
    # What a benchmark that is now out of reach once found still holds.
    unchecked = [Benchmark.named(text).name for text in record.benchmarks_unchecked]
    database.execute(
        "DELETE FROM leaks WHERE source = ? AND NOT list_contains(?::VARCHAR[], benchmark)", [record.source, unchecked]
    )
    if not items:
        return
    parameters = {"source": record.source}
    phashes = database.execute("SELECT DISTINCT phash FROM image_files WHERE source = $source", parameters).fetchall()
    near = items_by_picture((phash for (phash,) in phashes), items)
    database.register("near", pa.table({"phash": pa.array(near, pa.string())}))
    leaks = {}
    for row in fetch_rows(database, _CANDIDATES, parameters):
        wording = wording_of(row["question"])
        if match := next((item for item in near[row["phash"]] if same_question(wording, item.wording)), None):
            leaks[row["input_id"]] = match
    if text_only := {item.wording: item for item in items if not item.phashes}:
        query = "SELECT input_id, question FROM source_rows WHERE source = $source AND len(images) = 0"
        for input_id, question in database.execute(query, parameters).fetchall():
            if match := text_only.get(wording_of(question)):
                leaks[input_id] = match
    if leaks:
        rows = [parameters | {"input_id": key, "benchmark": m.benchmark, "item": m.item} for key, m in leaks.items()]
        database.register("found", pa.Table.from_pylist(rows))
        database.execute("INSERT INTO leaks BY NAME FROM found")
