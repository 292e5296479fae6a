"""Opening the workspace's DuckDB file.

Any open handle locks every other process out, so each use is brief, and a long job reads from a snapshot
and writes through the spool. DuckDB's own lock cannot be trusted across NFS hosts; a lease is taken first.
"""

import logging
import os
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
from duckdb import DuckDBPyConnection
from filelock import Timeout

from ..core.errors import GproError, first_line
from ..core.layout import Layout
from ..core.locks import lease
from . import spool
from .migrations import migrate
from .spool import Row

log = logging.getLogger(__name__)

Parameters = Mapping[str, Any] | Sequence[Any]

WAIT_SECONDS = 600.0
# Whoever reads the database drains first, so this only bounds the spool. Each drain pauses a fast job briefly.
DRAIN_EVERY_SECONDS = 10.0
_CONFIG: dict[str, Any] = {
    # Files that DuckDB 2 makes by default cannot be read by DuckDB 1.
    "storage_compatibility_version": "v1.4.0",
    # Past this, DuckDB spills to disk. The memory belongs to the model.
    "memory_limit": "1GB",
    # Hands a finished step's memory back at once, so that a query's steps do not add up.
    "allocator_flush_threshold": "1MB",
    "allocator_bulk_deallocation_flush_threshold": "1MB",
    "threads": min(4, os.cpu_count() or 1),
}
_NO_PROGRESS_BAR = "SET enable_progress_bar = false"  # It would print to stdout.
# Opening read-only guards the database alone: COPY can still write files, from inside EXPLAIN ANALYZE or WITH.
# DuckDB has no switch for writes only, so files cannot be read either. The first switch alone leaves the database's
# own files within reach.
_NO_FILES = """
SET enable_external_access = false;
SET disabled_filesystems = 'LocalFileSystem';
SET lock_configuration = true
"""


class WorkspaceBusy(GproError):
    pass


@dataclass(frozen=True)
class Snapshot:
    """A query's rows, readable once after the database has been closed."""

    count: int
    rows: Iterator[Row]


class Store:
    def __init__(self, layout: Layout, *, create: bool = False) -> None:
        self.layout = layout
        if create:
            layout.root.mkdir(parents=True, exist_ok=True)
        elif not layout.database.is_file():
            raise GproError(f"{layout.root} holds no workspace yet. Run `gpro-data mine` first, or give --workspace.")
        self._lease_file = layout.root / "workspace.lock"
        self._make_spool()

    def _make_spool(self) -> None:
        self.layout.spool.mkdir(exist_ok=True)

    @contextmanager
    def open(self, *, read_only: bool = False, wait: float = WAIT_SECONDS) -> Iterator[DuckDBPyConnection]:
        """A connection that sees every result written so far. A transaction left open is rolled back.

        A `read_only` one is fit for the user's own query: it can change neither the database nor any file.
        """
        try:
            with ExitStack() as stack:
                database = stack.enter_context(self._connect_when_free(wait))
                migrate(database)
                spool.drain(self.layout.spool, database)
                if read_only:
                    database.close()
                    database = stack.enter_context(connect_to_query(self.layout.database))
                yield database
        except duckdb.OutOfMemoryException as error:
            raise GproError(
                f"The database ran out of memory. Check the free memory and any `ulimit`, then run the command again "
                f"({first_line(error)})"
            ) from error
        except (duckdb.IOException, duckdb.FatalException, duckdb.TransactionException) as error:
            raise GproError(
                f"Cannot use {self.layout.database}. Check the disk's free space and run the command again "
                f"({first_line(error)})"
            ) from error

    @contextmanager
    def _connect_when_free(self, wait: float) -> Iterator[DuckDBPyConnection]:
        started, announced = time.monotonic(), False
        while True:
            with suppress(Timeout), ExitStack() as attempt:
                attempt.enter_context(self._take_turn(timeout=min(wait, 0.5)))
                try:
                    database = attempt.enter_context(self._connect())
                except (duckdb.IOException, duckdb.ConnectionException) as error:
                    if isinstance(error, duckdb.IOException) and "lock" not in str(error).lower().split():
                        raise GproError(f"Cannot open {self.layout.database}: {first_line(error)}") from error
                else:
                    held = attempt.pop_all()
                    break
            waited = time.monotonic() - started
            if waited >= wait:
                raise WorkspaceBusy(f"Another program keeps {self.layout.database} open. Close it and try again.")
            if waited > 3 and not announced:
                log.info("Waiting for another program to close %s.", self.layout.database)
                announced = True
            time.sleep(0.1)
        with held:
            yield database

    def _take_turn(self, timeout: float) -> AbstractContextManager[object]:
        return lease(self._lease_file).acquire(timeout=timeout, poll_interval=0.02)

    def _connect(self) -> DuckDBPyConnection:
        if not self.layout.database.exists():
            # Made aside and moved in, as a kill while DuckDB writes its header would leave a file it refuses.
            draft = self.layout.database.with_suffix(".partial")
            draft.unlink(missing_ok=True)
            duckdb.connect(draft, config=_CONFIG).close()
            draft.replace(self.layout.database)
        return duckdb.connect(self.layout.database, config=_CONFIG).execute(_NO_PROGRESS_BAR)

    def rows(self, query: str, parameters: Parameters = ()) -> list[Row]:
        with self.open() as database:
            return fetch_rows(database, query, parameters)

    def snapshot(self, query: str, parameters: Parameters = ()) -> Snapshot:
        """Copy a result of any size to a nameless file, which even a kill cleans up."""
        with ExitStack() as stack:
            file = stack.enter_context(tempfile.TemporaryFile(dir=self.layout.root))
            count = 0
            with self.open() as database:
                batches = database.sql(query, params=parameters or None).to_arrow_reader(128)
                with pa.ipc.new_stream(file, batches.schema) as writer:
                    for batch in batches:
                        writer.write_batch(batch)
                        count += batch.num_rows
            if count == 0:
                return Snapshot(0, iter(()))
            cleanup = stack.pop_all()

        def rows() -> Iterator[Row]:
            with cleanup:
                file.seek(0)
                for batch in pa.ipc.open_stream(file):
                    yield from batch.to_pylist()

        return Snapshot(count, rows())

    def write(self, **tables: Sequence[Row]) -> None:
        """Keep results. Never waits for the database."""
        spool.write(self.layout.spool, tables)

    @contextmanager
    def draining(self) -> Iterator[None]:
        """While a job writes, move its results into the database whenever that is free."""
        finished = threading.Event()

        def drain() -> None:
            # A failure here loses nothing: the rows stay spooled, and the next plain `open` reports it.
            with suppress(GproError, OSError):
                if not spool.is_empty(self.layout.spool):
                    with self.open(wait=0):
                        pass

        def keep_draining() -> None:
            pause = DRAIN_EVERY_SECONDS
            while not finished.wait(pause):
                started = time.monotonic()
                drain()
                # A larger factor could feed on itself: a longer pause leaves more to drain.
                pause = max(DRAIN_EVERY_SECONDS, 4 * (time.monotonic() - started))

        thread = threading.Thread(target=keep_draining, daemon=True)
        thread.start()
        try:
            yield
        finally:
            finished.set()
            thread.join()
            drain()


def connect_to_query(file: Path) -> DuckDBPyConnection:
    """A connection that writes nothing, not even what a query too large for the memory would spill."""
    database = duckdb.connect(file, read_only=True, config={"temp_directory": ""})
    return database.execute(_NO_PROGRESS_BAR).execute(_NO_FILES)


def fetch_rows(database: DuckDBPyConnection, query: str, parameters: Parameters = ()) -> list[Row]:
    result = database.execute(query, parameters)
    names = [column[0] for column in result.description]
    return [dict(zip(names, values, strict=True)) for values in result.fetchall()]
