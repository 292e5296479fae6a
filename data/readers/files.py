"""Reading the user's own data files, one row at a time."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ...core.errors import GproError, RowError, first_line
from ..images.files import MAX_IMAGE_BYTES
from .fields import Columns
from .records import rows_of
from .rows import Positioned
from .spreadsheets import read_delimited, read_workbook

# Rows may hold their images, so batches are bounded by size.
BATCH_BYTES = 16 << 20
# A Parquet file records only its rows' mean size, and counts an image that is repeated once.
_MOST_PARQUET_ROWS = 64
MAX_LINE_CHARACTERS = 2 * MAX_IMAGE_BYTES
MAX_JSON_BYTES = 1 << 30

# Numbers stay as they were typed: 3.10 is not 3.1.
_JSON = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=lambda _: None)


def read_own_file(path: Path, columns: Columns) -> Iterator[Positioned]:
    try:
        yield from READERS[path.suffix.lower()](path, columns)
    except UnicodeDecodeError as error:
        raise not_utf8(path) from error


def not_utf8(path: Path) -> GproError:
    return GproError(f'{path.name} is not UTF-8 text. Save it as UTF-8 (in Excel, choose "CSV UTF-8").')


def json_lines(path: Path) -> Iterator[tuple[int, Any]]:
    """Each line's number and value, or its error."""
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS), ""), 1):
            if len(line) == MAX_LINE_CHARACTERS:
                raise GproError(
                    f"{path.name} line {number} is over {MAX_LINE_CHARACTERS >> 20} MB. Put one row per line."
                )
            # Joining files leaves each one's byte order mark at the start of a line.
            if line := line.strip().removeprefix("\ufeff"):
                if number == 1 and line.startswith("["):
                    raise GproError(
                        f"{path.name} starts a JSON array. Put one object per line, or name the file .json."
                    )
                try:
                    yield number, _JSON.decode(line)
                except (ValueError, RecursionError) as error:
                    yield number, RowError("broken JSON", first_line(error))


def _read_jsonl(path: Path, columns: Columns) -> Iterator[Positioned]:
    return rows_of(lambda: json_lines(path), columns, path.name)


def _read_json(path: Path, columns: Columns) -> Iterator[Positioned]:
    if path.stat().st_size > MAX_JSON_BYTES:
        raise GproError(f"{path.name} passes {MAX_JSON_BYTES >> 30} GB. Save it as JSONL or Parquet, which stream.")
    try:
        content = _JSON.decode(path.read_text(encoding="utf-8-sig"))
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":  # One object per line, as many tools write under this name.
            return _read_jsonl(path, columns)
        raise GproError(f"{path.name} is not valid JSON. Fix line {error.lineno}: {error.msg}.") from error
    except RecursionError as error:
        raise GproError(f"{path.name} is nested too deeply to be a list of rows.") from error
    if isinstance(content, dict) and not columns.fit(content):
        lists = [value for value in content.values() if isinstance(value, list)]
        if len(lists) == 1 and all(isinstance(item, dict) for item in lists[0]):  # {"data": [...]}
            content = lists[0]
        elif all(isinstance(value, dict) for value in content.values()):  # Keyed by id.
            content = [{"id": key, **value} for key, value in content.items()]
    elif isinstance(content, dict) and all(isinstance(value, dict) for value in content.values()):
        raise GproError(f'{path.name} is laid out by column. Save it with to_json(orient="records").')
    return rows_of(lambda: enumerate(content if isinstance(content, list) else [content], 1), columns, path.name)


def _rows_per_batch(rows: int, size: int, most: int) -> int:
    return max(1, min(most, rows * BATCH_BYTES // max(1, size)))


def arrow_records(table: pa.Table | pa.RecordBatch) -> Iterator[dict[str, Any]]:
    # Through their shortest text, or a float32 36.9 would become 36.900001525878906.
    columns = [column.cast(pa.string()) if pa.types.is_float32(column.type) else column for column in table.columns]
    whole = pa.table(columns, names=table.schema.names)
    for batch in whole.to_batches(_rows_per_batch(whole.num_rows, whole.nbytes, whole.num_rows)):
        yield from batch.to_pylist()


def parquet_records(path: Path) -> Iterator[dict[str, Any]]:
    try:
        with pq.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20) as file:
            for number in range(file.num_row_groups):
                group = file.metadata.row_group(number)
                rows = _rows_per_batch(group.num_rows, group.total_byte_size, _MOST_PARQUET_ROWS)
                for batch in file.iter_batches(rows, row_groups=[number], use_threads=False):
                    yield from arrow_records(batch)
    except pa.ArrowException as error:
        raise GproError(f"{path.name} is not a whole Parquet file; copy it again ({first_line(error)})") from error


def _read_parquet(path: Path, columns: Columns) -> Iterator[Positioned]:
    return rows_of(lambda: enumerate(parquet_records(path), 1), columns, path.name)


READERS: dict[str, Callable[[Path, Columns], Iterator[Positioned]]] = {
    ".jsonl": _read_jsonl,
    ".ndjson": _read_jsonl,
    ".json": _read_json,
    ".parquet": _read_parquet,
    ".csv": read_delimited,
    ".tsv": read_delimited,
    ".xlsx": read_workbook,
}
