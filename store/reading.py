"""A store for commands that only look, which also opens a workspace that the user cannot write to."""

import logging
import os
import shutil
import tempfile
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

import duckdb
from duckdb import DuckDBPyConnection
from filelock import Timeout

from ..core.layout import Layout
from ..core.locks import is_leased
from . import spool
from .database import WAIT_SECONDS, Store, connect_to_query
from .migrations import migrate

log = logging.getLogger(__name__)

# Connections to one file share their settings, which the first one locks.
_ONE_THREAD_AT_A_TIME = threading.Lock()


@contextmanager
def store_to_read(layout: Layout) -> Iterator[Store]:
    if all(os.access(path, os.W_OK) or not path.exists() for path in (layout.root, layout.database, layout.spool)):
        yield Store(layout)
    else:
        with tempfile.TemporaryDirectory(prefix="gpro-data-") as scratch:
            yield _UnwritableStore(layout, Layout(Path(scratch)))


class _UnwritableStore(Store):
    """Reads the database in place. If that needs a migration or spooled results first, they go into a copy."""

    def __init__(self, layout: Layout, scratch: Layout) -> None:
        super().__init__(layout)
        self._scratch = scratch

    @contextmanager
    def open(self, *, read_only: bool = False, wait: float = WAIT_SECONDS) -> Iterator[DuckDBPyConnection]:
        if not self._scratch.database.exists():
            with self._connect_when_free(wait) as database:
                if spool.is_empty(self.layout.spool) and _is_up_to_date(database):
                    yield database
                    return
                self._copy()
        with Store(self._scratch).open(read_only=read_only, wait=wait) as database:
            yield database

    def _make_spool(self) -> None:
        """Nothing is written here, and an archive may have dropped the empty folder."""

    def _take_turn(self, timeout: float) -> AbstractContextManager[object]:
        """The lease cannot be taken, but a job that holds it is still waited for."""
        if is_leased(self._lease_file):
            raise Timeout(str(self._lease_file))
        return _ONE_THREAD_AT_A_TIME

    def _connect(self) -> DuckDBPyConnection:
        return connect_to_query(self.layout.database)

    def _copy(self) -> None:
        log.info("The workspace is read-only, so it is brought up to date in a temporary copy.")
        self._scratch.spool.mkdir()
        # The database comes last: closing any handle on it gives up this process's lock.
        for path in (*self.layout.spool.glob("*.json"), *self.layout.root.glob("*.duckdb.wal*"), self.layout.database):
            with suppress(FileNotFoundError):  # A job on another host has moved it into the database.
                shutil.copyfile(path, self._scratch.root / path.relative_to(self.layout.root))


def _is_up_to_date(database: DuckDBPyConnection) -> bool:
    try:
        migrate(database)
    except duckdb.InvalidInputException:  # How a read-only connection refuses a change.
        return False
    return True
