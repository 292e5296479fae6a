"""Results waiting on disk for their turn in the database.

A result is safe from a crash once it is here. Whoever next opens the database moves it in.
"""

import json
import logging
import time
import uuid
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
from duckdb import DuckDBPyConnection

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
    "charges": ("charge_id",),
    "batches": ("tag",),
    "image_files": (),
}
_BYTES_PER_TRANSACTION = 32 << 20


def write(folder: Path, tables: Mapping[str, Sequence[Row]]) -> None:
    """Keep rows for several tables; they reach the database together or not at all."""
    folder.mkdir(exist_ok=True)
    draft = folder / f"{time.time_ns():020d}-{uuid.uuid4().hex[:8]}.partial"
    try:
        draft.write_text(json.dumps(tables), encoding="ascii")
        draft.replace(draft.with_suffix(".json"))
    except OSError:
        draft.unlink(missing_ok=True)
        raise


def is_empty(folder: Path) -> bool:
    return next(folder.glob("*.json"), None) is None


def drain(folder: Path, database: DuckDBPyConnection) -> None:
    batch: list[Path] = []
    size = 0
    for path in sorted(folder.glob("*.json")):
        batch.append(path)
        if (size := size + path.stat().st_size) >= _BYTES_PER_TRANSACTION:
            _move_in(batch, database)
            batch, size = [], 0
    if batch:
        _move_in(batch, database)


def _move_in(paths: Sequence[Path], database: DuckDBPyConnection) -> None:
    tables: dict[str, list[Row]] = defaultdict(list)
    for path in paths:
        try:
            content = json.loads(path.read_bytes())
        except ValueError:  # Only a power cut leaves this. The rows are missing, so they are done again.
            log.warning("Setting aside %s, which is damaged.", path)
            path.replace(path.with_suffix(".damaged"))
            continue
        for table, rows in content.items():
            tables[table] += rows
    database.begin()
    for table, key in KEYS.items():
        if rows := tables[table]:
            if key:
                rows = list({tuple(row[name] for name in key): row for row in rows}.values())
            names = dict.fromkeys(name for row in rows for name in row)
            database.register("spooled", pa.table({name: [row.get(name) for row in rows] for name in names}))
            database.execute(f"INSERT {'OR REPLACE' if key else ''} INTO {table} BY NAME FROM spooled")
            database.unregister("spooled")
    database.commit()
    for path in paths:
        path.unlink(missing_ok=True)
