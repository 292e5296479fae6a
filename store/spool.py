"""Results waiting on disk for their turn in the database.

A result is safe from a crash once it is here. Whoever next opens the database moves it in.
"""

import json
import logging
import os
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
from duckdb import DuckDBPyConnection

from .migrations import forget_empty_replies

log = logging.getLogger(__name__)


Row = dict[str, Any]

# The tables that take spooled rows, with their keys. A later row replaces an earlier one, so a file
# that is moved in twice does no harm. Image facts have no key: their reader takes any matching row.
KEYS: dict[str, tuple[str, ...]] = {
    "runs": ("run_id",),
    "responses": ("run_id", "input_id", "rollout"),
    "grades": ("run_id", "sample_id", "rollout"),
    "ask_errors": ("run_id", "input_id"),
    "labels": ("run_id", "sample_id", "teacher_key"),
    "verifications": ("run_id", "sample_id", "teacher_key"),
    "audit_results": ("teacher_key", "cases_from"),
    "charges": ("charge_id",),
    "batches": ("tag",),
    "evaluations": ("evaluation_id",),
    "marks": ("evaluation_id", "role", "position"),
    "judgements": ("case_key", "judge"),
    "benchmark_images": ("digest",),
    "sightings": ("subject", "variant", "url"),
    "image_files": (),
}
_BYTES_PER_TRANSACTION = 8 << 20
# NaN and infinity are read as missing: one of them would spoil every sum.
_DECODER = json.JSONDecoder(parse_constant=lambda _: None)
# What a row can cause. A full disk is none of these, and leaves the spool as it is.
_ODD_VALUE = (
    duckdb.DataError,
    duckdb.IntegrityError,
    duckdb.ProgrammingError,
    duckdb.NotSupportedError,
    pa.ArrowException,
    ValueError,
    TypeError,
    KeyError,
    OverflowError,
)


def write(folder: Path, tables: Mapping[str, Sequence[Row]]) -> None:
    """Keep rows for several tables; they reach the database together or not at all."""
    # Plain strings, since this runs for every reply, and pathlib would take longer than the disk.
    name = f"{folder}/{time.time_ns():020d}-{os.urandom(4).hex()}"
    try:
        with open(f"{name}.partial", "wb") as file:
            file.write(json.dumps(tables).encode())
        os.replace(f"{name}.partial", f"{name}.json")
    except OSError:
        Path(f"{name}.partial").unlink(missing_ok=True)
        raise


def is_empty(folder: Path) -> bool:
    return next(folder.glob("*.json"), None) is None


def drain(folder: Path, database: DuckDBPyConnection) -> None:
    tables: dict[str, list[Row]] = defaultdict(list)
    taken: list[str] = []
    size, met_empty_reply = 0, False
    # As names: a long wait can leave a million files, and paths take ten times the memory.
    names = sorted(name for name in os.listdir(folder) if name.endswith(".json"))
    for name in names:
        with open(path := f"{folder}/{name}", "rb", buffering=0) as file:
            encoded = file.read()
        if (content := _parsed(encoded)) is None:  # A power cut leaves this. The missing rows are done again.
            log.warning("Setting aside %s, which is damaged.", path)
            os.replace(path, path.removesuffix(".json") + ".damaged")
            continue
        for table, rows in content.items():
            tables[table] += rows
        met_empty_reply |= any(
            row.get("response") == "" and not row.get("tokens") for row in content.get("responses", ())
        )
        taken.append(path)
        if (size := size + len(encoded)) >= _BYTES_PER_TRANSACTION:
            _move_in(tables, taken, database)
            tables, taken, size = defaultdict(list), [], 0
    if taken:
        _move_in(tables, taken, database)
    if met_empty_reply:  # An older release may have left it here, where the migration could not see it.
        forget_empty_replies(database)


def _parsed(encoded: bytes) -> dict[str, list[Row]] | None:
    try:
        content = _DECODER.decode(encoded.decode())
    except (ValueError, RecursionError):
        return None
    is_tables = isinstance(content, dict) and all(
        isinstance(rows, list) and all(isinstance(row, dict) for row in rows) for rows in content.values()
    )
    return content if is_tables else None


def _move_in(tables: dict[str, list[Row]], paths: Sequence[str], database: DuckDBPyConnection) -> None:
    try:
        _insert(tables, database)
    except _ODD_VALUE:
        database.rollback()
        fitted = {table: fit_rows(database, table, tables[table]) for table in KEYS if tables[table]}
        if hopeless := {table: rows for table, (_, rows) in fitted.items() if rows}:
            aside = Path(paths[0]).with_suffix(".damaged")
            aside.write_text(json.dumps(hopeless), encoding="utf-8")
            log.warning(
                "%d results cannot be stored, and are set aside in %s.", sum(map(len, hopeless.values())), aside
            )
        _insert({table: rows for table, (rows, _) in fitted.items()}, database)
    for path in paths:
        with suppress(FileNotFoundError):
            os.unlink(path)


def _insert(tables: Mapping[str, list[Row]], database: DuckDBPyConnection) -> None:
    database.begin()
    for table, key in KEYS.items():
        if rows := tables.get(table):
            if key:
                rows = list({tuple(row[name] for name in key): row for row in rows}.values())
            names = dict.fromkeys(name for row in rows for name in row)
            database.register("spooled", pa.table({name: [row.get(name) for row in rows] for name in names}))
            on_conflict = "" if not key else "OR IGNORE" if len(names) == len(key) else "OR REPLACE"
            database.execute(f"INSERT {on_conflict} INTO {table} BY NAME FROM spooled")
            database.unregister("spooled")
    database.commit()


def fit_rows(
    database: DuckDBPyConnection, table: str, rows: Sequence[dict[str, Any]]
) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """The rows with each value that its column cannot hold left empty; and apart, those that cannot do without it."""
    schema = database.sql(f"FROM {table} LIMIT 0").to_arrow_reader().schema
    required = [name for name, _, nullable, *_ in database.execute(f"DESCRIBE {table}").fetchall() if nullable == "NO"]
    fitted, hopeless = [], []
    for row in rows:
        values = {column.name: _fitted(row[column.name], column.type) for column in schema if column.name in row}
        if any(values.get(name) is None for name in required):
            hopeless.append(row)
        else:
            fitted.append(values)
    return fitted, hopeless


def _fitted(value: Any, kind: pa.DataType) -> Any:
    try:
        value = datetime.fromisoformat(value) if pa.types.is_timestamp(kind) else _without_lone_surrogates(value)
        return pa.scalar(value, kind).as_py()
    except (pa.ArrowException, ValueError, TypeError, OverflowError, RecursionError):
        return None


def _without_lone_surrogates(value: Any) -> Any:
    if isinstance(value, str):
        return value.encode(errors="replace").decode()
    if isinstance(value, list):
        return list(map(_without_lone_surrogates, value))
    if isinstance(value, dict):
        return {name: _without_lone_surrogates(item) for name, item in value.items()}
    return value
