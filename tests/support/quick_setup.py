"""Sharing what is slow to start: DuckDB's engine, a workspace's open file, and the list of certificates."""

import os
import shutil
import subprocess
import threading
import uuid
from collections import Counter
from contextlib import contextmanager
from functools import cache

import duckdb
import httpx2

from gpro_data.store.database import _CONFIG, _NO_PROGRESS_BAR, Store

_connect, _create_ssl_context, _start_engine = Store._connect, httpx2.create_ssl_context, duckdb.connect


@cache
def _engine():
    return _start_engine(
        config=_CONFIG | {"threads": 1}
    )  # Handing a few rows to another thread costs more than it saves.


class _OpenFiles:
    """Workspaces' real files, which stay open between uses until something else may need them."""

    def __init__(self):
        self._names, self._users, self._lock = {}, Counter(), threading.RLock()
        self.has_company = False  # Another process may want a file at any time, so each is closed after every use.

    def connect(self, file):
        with self._lock:
            cursor = _engine().cursor()
            if file not in self._names:
                name, quoted = f"workspace_{uuid.uuid4().hex}", str(file).replace("'", "''")
                cursor.execute(f"ATTACH '{quoted}' AS {name}")
                self._names[file] = name
            self._users[file] += 1
            return cursor.execute(f"USE {self._names[file]}; {_NO_PROGRESS_BAR}")

    def done_with(self, file):
        with self._lock:
            self._users[file] -= 1
            if self.has_company:
                self.close_unused()

    def close_unused(self):
        with self._lock:
            for file in [file for file in self._names if not self._users[file]]:
                _engine().cursor().execute(f"DETACH {self._names.pop(file)}").close()


class _Connection:
    def __init__(self, files, file):
        self._files, self._file, self._cursor = files, file, files.connect(file)

    def __getattr__(self, name):
        return getattr(self._cursor, name)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()

    def close(self):
        self._cursor.close()
        if file := vars(self).pop("_file", None):
            self._files.done_with(file)


@contextmanager
def shared_duckdb_engine(monkeypatch):
    """One `mine` opens its workspace about 25 times, which is most of what it costs on a few rows."""
    files = _OpenFiles()

    def close_before(owner, name, starts_a_process=False):
        call = getattr(owner, name)

        def after_closing(*arguments, **options):
            files.has_company |= starts_a_process
            files.close_unused()
            return call(*arguments, **options)

        monkeypatch.setattr(owner, name, after_closing)

    for owner, name in ((duckdb, "connect"), (shutil, "copytree"), (shutil, "rmtree"), (os, "rename")):
        close_before(owner, name)
    close_before(subprocess.Popen, "__init__", starts_a_process=True)
    monkeypatch.setattr(
        Store,
        "_connect",
        lambda store: _Connection(files, file) if (file := store.layout.database).exists() else _connect(store),
    )
    try:
        yield
    finally:
        files.close_unused()


@cache
def _ssl_context(certificate_file, certificate_folder):
    return _create_ssl_context()


def share_ssl_context(monkeypatch):
    monkeypatch.setattr(
        httpx2, "create_ssl_context", lambda: _ssl_context(os.getenv("SSL_CERT_FILE"), os.getenv("SSL_CERT_DIR"))
    )
