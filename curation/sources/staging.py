"""Reading a source into Parquet files beside the database, so that the database stays free meanwhile."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from duckdb import DuckDBPyConnection

from ...core.console import Progress
from ...core.errors import GproError, RowError
from ...core.hashing import content_key
from ...core.records import input_id_of, sample_id_of
from ...data.images.files import ImageRecord
from ...data.images.inspection import FORMAT_2_STAMP, Finding, ImageInspector
from ...data.images.pixels import OUT_OF_MEMORY
from ...data.readers.files import BATCH_BYTES
from ...data.readers.published import PublishedSource
from ...data.readers.rows import DataRow, Positioned, checked
from ...data.readers.source import Source
from ...store.database import Store
from ...store.spool import Row

STAGED_TABLES = ("source_rows", "rejected_rows", "image_files", "watched_files")
_ROWS_PER_BATCH = 256
_ROWS_PER_GROUP = 8192


def stage_source(store: Store, name: str, source: Source, folder: Path, *, own_grader: bool = False) -> str:
    """Write one file per table of STAGED_TABLES into `folder`, or stop if most rows cannot be used.

    Returns the names of the layouts that were recognised.
    """
    with store.open() as database:
        schemas = {table: database.sql(f"FROM {table} LIMIT 0").to_arrow_table().schema for table in STAGED_TABLES}
    trusted = not store.layout.image_alarm(name).exists()
    earlier = {
        row["name"]: (
            row["stamp"] if trusted or row["stamp"] == FORMAT_2_STAMP else "",
            ImageRecord(*(row[field] for field in ImageRecord._fields)),
        )
        for row in store.snapshot("FROM image_files WHERE source = ?", [name]).rows
    }
    inspector = ImageInspector(source, earlier, store.layout.embedded_images)
    tally = _Tally()
    layouts: dict[str, None] = {}
    with ExitStack() as stack:
        files = {
            table: stack.enter_context(_StagedFile(folder / f"{table}.parquet", schema))
            for table, schema in schemas.items()
        }
        with Progress(f"Reading {name}", None) as progress:
            for batch in _batches(checked(row, own_grader=own_grader) for row in source.rows()):
                images = [image for _, row in batch if isinstance(row, DataRow) for image in row.images]
                if fresh := inspector.inspect(images):  # Kept at once: decoding is the slow part.
                    store.write(image_files=[_image_row(name, *item) for item in fresh.items()])
                for position, row in batch:
                    table, values = _table_row(row, inspector)
                    files[table].add({"source": name, "position": position, **values})
                    tally.add(position, values)
                    if isinstance(row, DataRow):
                        layouts |= dict.fromkeys(row.layouts)
                progress.advance(len(batch))
        tally.check(name, takes_image_root=not isinstance(source, PublishedSource))
        if tally.reasons[OUT_OF_MEMORY]:  # No file has this stamp, so the next ingest tries those rows again.
            source.watched["."] = OUT_OF_MEMORY
        for item in inspector.found.items():
            files["image_files"].add(_image_row(name, *item))
        for path, stamp in source.watched.items():
            files["watched_files"].add({"source": name, "path": path, "stamp": stamp})
    return ", ".join(layouts)


def _batches(rows: Iterable[Positioned]) -> Iterator[list[Positioned]]:
    """Bounded by the size of the images that the rows hold, too, but large enough to keep the decoders busy."""
    batch, size = [], 0
    for position, row in rows:
        batch.append((position, row))
        size += sum(map(len, row.images)) if isinstance(row, DataRow) else 0
        if len(batch) == _ROWS_PER_BATCH or size >= 4 * BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def load_staged(database: DuckDBPyConnection, name: str, folder: Path) -> None:
    """Replace the source's rows. Those that changed or went are thereby retired; their responses stay."""
    for table in STAGED_TABLES:
        database.execute(f"DELETE FROM {table} WHERE source = ?", [name])
        # Through Arrow: DuckDB would read [ and * in a path as a pattern.
        with pq.ParquetFile(folder / f"{table}.parquet") as file:
            batches = file.iter_batches(_ROWS_PER_GROUP, use_threads=False)
            database.register("staged", pa.RecordBatchReader.from_batches(file.schema_arrow, batches))
            database.execute(f"INSERT INTO {table} FROM staged")
            database.unregister("staged")


def _image_row(source: str, name: str, finding: Finding) -> Row:
    return {"source": source, "name": name, "stamp": finding[0], **finding[1]._asdict()}


def _table_row(row: DataRow | RowError, inspector: ImageInspector) -> tuple[str, Row]:
    try:
        if isinstance(row, RowError):
            raise row
        return "source_rows", _sample_row(row, [inspector.record(image) for image in row.images])
    except RowError as error:
        return "rejected_rows", {
            "reason": error.reason,
            "detail": error.detail.encode(errors="replace").decode()[:500],
        }


def _sample_row(row: DataRow, images: Sequence[ImageRecord]) -> Row:
    digests = [image.digest for image in images]
    input_id = input_id_of(row.question, row.choices, digests)
    return {
        "sample_id": sample_id_of(input_id, row.answers),
        "input_id": input_id,
        "id": row.id,
        "question": row.question,
        "choices": row.choices,
        "answer": row.answers[0],
        "also_accepted": row.answers[1:],
        "images": [image._asdict() for image in images],
        "category": row.category,
        "solution": row.solution,
        "description": row.description,
        "facts": [fact._asdict() for fact in row.facts],
        "group_keys": (digests or [input_id]) + ([content_key(row.twin)] if row.twin else []),
    }


class _Tally:
    def __init__(self) -> None:
        self._read = 0
        self.reasons: Counter[str] = Counter()
        self._examples: dict[str, str] = {}

    def add(self, position: int, values: Row) -> None:
        self._read += 1
        if reason := values.get("reason"):
            self.reasons[reason] += 1
            self._examples.setdefault(reason, " ".join(f"at position {position}: {values['detail']}".split()))

    def check(self, name: str, *, takes_image_root: bool) -> None:
        if self._read == 0:
            raise GproError(f"{name} has no rows. Check --data.")
        if 2 * self.reasons.total() > self._read:
            counts = self.reasons.most_common(3)
            elsewhere = takes_image_root and counts[0][0] == "missing image"
            advice = (
                "Give the images' folder with --image-root, or fix the file"
                if elsewhere
                else "Fix the file or --column"
            )
            raise GproError(
                f"{self.reasons.total():,} of {self._read:,} rows of {name} cannot be used, so none were taken. "
                f"{advice}: {', '.join(f'{reason} ({count:,})' for reason, count in counts)}; "
                f"first {self._examples[counts[0][0]].rstrip(':')}"
            )


class _StagedFile:
    def __init__(self, path: Path, schema: pa.Schema) -> None:
        self._writer, self._schema = pq.ParquetWriter(path, schema), schema
        self._rows: list[Row] = []

    def __enter__(self) -> "_StagedFile":
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        with self._writer:
            if error is None:
                self._flush()

    def add(self, row: Row) -> None:
        self._rows.append(row)
        if len(self._rows) >= _ROWS_PER_GROUP:
            self._flush()

    def _flush(self) -> None:
        self._writer.write_table(pa.Table.from_pylist(self._rows, self._schema))
        self._rows = []
