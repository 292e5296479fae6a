"""Making spooled rows fit their tables, so that no odd value can keep the others out of the database."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

import pyarrow as pa
from duckdb import DuckDBPyConnection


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
