"""Creating a workspace's schema, and bringing an older one up to date."""

from importlib.resources import files

from duckdb import CatalogException, DuckDBPyConnection

from ..core.errors import GproError
from ..core.hashing import content_key


def _sql(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


_FORGET_EMPTY_REPLIES = _sql("empty_replies.sql")
SCHEMA, OLDEST_VERSION = _sql("schema.sql"), 2
# Each script takes a workspace one version further, starting at OLDEST_VERSION. A released script never changes.
MIGRATIONS = (_sql("migration_3.sql") + _FORGET_EMPTY_REPLIES, _sql("migration_4.sql"))
SCHEMA_VERSION = OLDEST_VERSION + len(MIGRATIONS)
_VIEWS = _sql("views.sql")


def migrate(database: DuckDBPyConnection) -> None:
    try:
        meta = dict(database.execute("SELECT key, value FROM meta").fetchall())
    except CatalogException:  # A new workspace.
        meta = {}
    version, views = int(meta.get("schema_version", 0)), content_key(_VIEWS)
    if version > SCHEMA_VERSION:
        raise GproError(f"This workspace is in format {version}, from a newer gpro-data. Upgrade gpro-data.")
    if 0 < version < OLDEST_VERSION:
        raise GproError(
            f"This workspace is in format {version}, from before the first release, and cannot be opened. "
            "Give --workspace a new folder."
        )
    if version == SCHEMA_VERSION and meta.get("views") == views:
        return
    scripts = MIGRATIONS[version - OLDEST_VERSION :] if version else (SCHEMA, *MIGRATIONS)
    database.begin()
    for script in (*scripts, _VIEWS):
        database.execute(script)
    database.execute(
        "INSERT OR REPLACE INTO meta VALUES ('schema_version', ?), ('views', ?)", [str(SCHEMA_VERSION), views]
    )
    database.commit()


def forget_empty_replies(database: DuckDBPyConnection) -> None:
    database.execute(f"BEGIN; {_FORGET_EMPTY_REPLIES} COMMIT")
