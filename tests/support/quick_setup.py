"""Sharing between tests two things that are slow to start: DuckDB's engine, and the list of certificates."""

import os
import uuid
from functools import cache

import duckdb
import httpx2

from gpro_data.store.database import _CONFIG, _NO_PROGRESS_BAR, Store

_connect, _create_ssl_context = Store._connect, httpx2.create_ssl_context


@cache
def _engine():
    return duckdb.connect(config=_CONFIG)


class _Attached:
    """A connection to a workspace's real file, which is locked, written and closed as it is in use."""

    def __init__(self, file):
        self._name, self._connection = f"workspace_{uuid.uuid4().hex}", _engine().cursor()
        quoted = str(file).replace("'", "''")
        self._connection.execute(f"ATTACH '{quoted}' AS {self._name}; USE {self._name}; {_NO_PROGRESS_BAR}")

    def __getattr__(self, name):
        return getattr(self._connection, name)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()

    def close(self):
        self._connection.close()
        _engine().cursor().execute(f"DETACH DATABASE IF EXISTS {self._name}").close()


def share_duckdb_engine(monkeypatch):
    """One `mine` opens its workspace about 25 times, and starting the engine is most of what that costs."""
    monkeypatch.setattr(
        Store,
        "_connect",
        lambda store: _Attached(file) if (file := store.layout.database).exists() else _connect(store),
    )


@cache
def _ssl_context(certificate_file, certificate_folder):
    return _create_ssl_context()


def share_ssl_context(monkeypatch):
    monkeypatch.setattr(
        httpx2, "create_ssl_context", lambda: _ssl_context(os.getenv("SSL_CERT_FILE"), os.getenv("SSL_CERT_DIR"))
    )
