"""`sql`: the user's own read-only queries."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import duckdb

from ..core.errors import GproError, UsageError
from ..core.layout import Layout, PathLike
from ..store.reading import store_to_read

if TYPE_CHECKING:
    import pandas as pd


@contextmanager
def _result_of(query: str, workspace: PathLike | None) -> Iterator[duckdb.DuckDBPyConnection]:
    with store_to_read(Layout.at(workspace)) as store, store.open(read_only=True) as database:
        try:
            statements = database.extract_statements(query)
            # Only for a clearer message. It is the connection that refuses to write.
            if [statement.type.name for statement in statements] not in (["SELECT"], ["EXPLAIN"]):
                raise UsageError("Give one query that only reads, such as SELECT, DESCRIBE or SHOW TABLES.")
            yield database.execute(statements[0])
        except duckdb.PermissionException as error:
            raise UsageError(
                "A query only reads the workspace, and cannot write or read other files. To save a result or join it "
                "with a file, use --json, or the pandas frame that `gpro_data.sql` returns."
            ) from error
        except duckdb.Error as error:
            said = " ".join(str(error).partition("\n\nLINE")[0].split())
            raise GproError(f"{said} (`gpro-data sql 'SHOW TABLES'` lists what can be queried)") from error


def sql(query: str, *, workspace: PathLike | None = None) -> "pd.DataFrame":
    """The result of a read-only query on the workspace, as a pandas frame."""
    with _result_of(query, workspace) as result:
        return result.df()


def sql_rows(query: str, *, workspace: PathLike | None = None) -> tuple[list[str], list[tuple[Any, ...]]]:
    """Column names and rows. A name that repeats, as after a join, gets a number."""
    with _result_of(query, workspace) as result:
        names = [column[0] for column in result.description]
        repeats = [names[:place].count(name) for place, name in enumerate(names)]
        return [f"{name}_{n}" if n else name for name, n in zip(names, repeats, strict=True)], result.fetchall()
