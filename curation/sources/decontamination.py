"""Keeping benchmark items out of the training pool."""

import json
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
from duckdb import DuckDBPyConnection
from huggingface_hub import constants

from ...core.console import Progress
from ...core.errors import GproError, RowError, UsageError
from ...core.files import atomic_write
from ...core.hashing import content_key
from ...data.images.inspection import perceptual_hash
from ...data.images.pixels import decode_image
from ...data.leaks import MAX_DISTANCE, BenchmarkItem, items_by_picture, same_question, wording_of
from ...data.readers.fields import Columns
from ...data.readers.files import READERS
from ...data.readers.hub import HubDataset
from ...data.readers.published import PUBLICATIONS
from ...data.readers.source import OwnFile, Source, file_stamp
from ...evaluation.benchmarks import BENCHMARKS, Benchmark
from ...store.database import fetch_rows
from ...store.sources import SourceRecord

log = logging.getLogger(__name__)

# Raise this when wording_of or perceptual_hash changes.
_ITEMS_VERSION = 1

_CANDIDATES = """
SELECT input_id, question, phash
FROM (SELECT input_id, question, unnest(images).phash AS phash FROM source_rows WHERE source = $source)
SEMI JOIN near USING (phash)
"""


def check_readable(benchmark: Benchmark) -> None:
    if benchmark.split:
        raise UsageError(f"A split can be chosen only in `evaluate`. Give {benchmark.name} without one.")
    if benchmark.path is not None and not (
        benchmark.path.is_dir() or (benchmark.path.is_file() and benchmark.path.suffix.lower() in READERS)
    ):
        raise UsageError(f"No benchmark at {benchmark.path}. Give one of {', '.join(BENCHMARKS)}, or a data file.")


def items_file(benchmark: Benchmark) -> Path:
    """Where its items are cached. The name follows the files' stamps, so an edited benchmark is read again."""
    path = benchmark.path
    files = [] if path is None else sorted(path.rglob("*")) if path.is_dir() else [path]
    key = content_key(_ITEMS_VERSION, str(benchmark), [file_stamp(file) for file in files])
    return Path(constants.HF_ASSETS_CACHE) / "gpro-data" / "benchmarks" / f"{key}.json"


def benchmark_items(benchmark: Benchmark) -> list[BenchmarkItem]:
    if not (cache_file := items_file(benchmark)).is_file():
        check_readable(benchmark)
        items = _read_items(benchmark)
        with atomic_write(cache_file) as draft:
            draft.write_text(json.dumps(items), encoding="ascii")
    return [BenchmarkItem(*fields) for fields in json.loads(cache_file.read_bytes())]


def _source(benchmark: Benchmark) -> Source:
    unused = dict.fromkeys(("answer", "choices", "hint", "facts"), "")
    if benchmark.path is not None and benchmark.path.is_file():
        return OwnFile(benchmark.path, Columns(unused | ({"image": "imagename"} if benchmark.name == "mmvet" else {})))
    return HubDataset(str(benchmark.path or BENCHMARKS[benchmark.name].hub), Columns(unused), every_split=True)


def _read_items(benchmark: Benchmark) -> list[BenchmarkItem]:
    source, items = _source(benchmark), []
    with Progress(f"Reading {benchmark.name}", None) as progress:
        for position, row in source.rows():
            try:
                if isinstance(row, RowError):
                    raise row
                phashes = [perceptual_hash(decode_image(source.read_image(image))) for image in row.images]
            except RowError as error:  # With an item skipped, the check would only seem complete.
                raise GproError(f"Cannot read item {position} of {benchmark.name} ({error}). Fix it.") from error
            items.append(BenchmarkItem(benchmark.name, row.id or str(position), wording_of(row.question), phashes))
            progress.advance()
    if not items:
        raise GproError(f"{benchmark.name} has no items. Check --decontaminate.")
    return items


def others_of_the_five(named: Sequence[Benchmark]) -> list[str]:
    """The names of those that the user has not given a copy of."""
    return [name for name in BENCHMARKS if all(name != benchmark.name for benchmark in named)]


def benchmarks_for(record: SourceRecord, requested: Sequence[str]) -> tuple[str, ...]:
    """What to check a source against. The published ones keep the five unless `none` is asked for."""
    if not requested and record.fingerprint:
        return record.benchmarks
    five = "all" in requested or (record.kind in PUBLICATIONS and "none" not in requested)
    named = [Benchmark.named(text) for text in requested if text not in ("all", "none")]
    for benchmark in named:
        check_readable(benchmark)
    unnamed = others_of_the_five(named) if five else []
    return tuple(dict.fromkeys([*unnamed, *map(str, named)]))


def leak_fingerprint(record: SourceRecord) -> str:
    """Changes when a benchmark does, or becomes available."""
    files = [items_file(Benchmark.named(text)) for text in record.benchmarks]
    return content_key(MAX_DISTANCE, [(file.name, file.is_file()) for file in files])


class BenchmarkCache:
    """Fetches each benchmark at most once, however many sources are checked."""

    def __init__(self) -> None:
        self._items: dict[str, list[BenchmarkItem] | None] = {}

    def fetch(self, record: SourceRecord) -> tuple[SourceRecord, list[BenchmarkItem]]:
        """The items to check against, and the record with a note of which benchmarks those cover."""
        for text in record.benchmarks:
            if text not in self._items:
                benchmark = Benchmark.named(text)
                try:
                    self._items[text] = benchmark_items(benchmark)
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
