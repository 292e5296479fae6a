"""Creating a workspace's schema, and bringing an older one up to date."""

from importlib.resources import files

from duckdb import CatalogException, DuckDBPyConnection

from ..core.errors import GproError
from ..core.hashing import content_key


def _sql(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


_FORGET_EMPTY_REPLIES = _sql("empty_replies.sql")
# Script n takes a workspace from version n to n + 1. A released script never changes.
MIGRATIONS = (
    _sql("schema.sql"),
    _sql("migration_2.sql"),
    _sql("migration_3_splits.sql") + _sql("migration_3_keys.sql") + _FORGET_EMPTY_REPLIES,
)
SCHEMA_VERSION = len(MIGRATIONS)
_VIEWS = _sql("views.sql")


def migrate(database: DuckDBPyConnection) -> None:
    try:
        meta = dict(database.execute("SELECT key, value FROM meta").fetchall())
    except CatalogException:  # A new workspace.
        meta = {}
    version, views = int(meta.get("schema_version", 0)), content_key(_VIEWS)
    if version > SCHEMA_VERSION:
        raise GproError(f"This workspace is in format {version}, from a newer gpro-data. Upgrade gpro-data.")
    if version == SCHEMA_VERSION and meta.get("views") == views:
        return
    database.begin()
    for script in (*MIGRATIONS[version:], _VIEWS):
        database.execute(script)
    database.execute(
        "INSERT OR REPLACE INTO meta VALUES ('schema_version', ?), ('views', ?)", [str(SCHEMA_VERSION), views]
    )
    database.commit()


def forget_empty_replies(database: DuckDBPyConnection) -> None:
    database.execute(f"BEGIN; {_FORGET_EMPTY_REPLIES} COMMIT")
