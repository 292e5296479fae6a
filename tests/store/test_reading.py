"""Commands that only look must change nothing, and must work where nothing can be changed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import duckdb
import pytest

import gpro_data
from gpro_data.core.layout import Layout
from gpro_data.core.locks import is_leased, lease
from gpro_data.store.database import Store
from gpro_data.store.migrations import SCHEMA
from support.chat_server import completion
from support.datasets import digit_rows, write_jsonl

# Root ignores permissions, unless it gives up the capability to.
AS_A_PLAIN_USER = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-all"] if os.geteuid() == 0 else []
RUN_EACH = """
import contextlib, io, json, os, sys
from gpro_data.cli.main import run
for arguments in json.loads(sys.argv[1]):
    assert not os.access(arguments[-1], os.W_OK)
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        code = run(arguments)
    print(json.dumps([code, out.getvalue(), err.getvalue()]))
"""


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_no_query_writes_a_file(tmp_path, cli):
    Store(Layout.at(None), create=True).rows("SELECT 1")
    Path("x.csv").write_text("mine\n")
    before = contents(tmp_path)
    for text in [
        "EXPLAIN ANALYZE COPY (SELECT 1) TO 'x.csv'",
        "EXPLAIN ANALYZE COPY (SELECT 1 AS a, 2 AS b) TO 'parts' (FORMAT parquet, PARTITION_BY a)",
        "WITH copied AS (COPY (SELECT 1) TO 'x.csv') FROM copied",
        "FROM enable_logging(storage = 'file', storage_path = 'logs')",
        "FROM enable_profiling(format = 'json', save_location = 'profile.json')",
        "EXPLAIN ANALYZE COPY (SELECT 1) TO 'gpro-run/workspace.duckdb' (FORMAT csv, USE_TMP_FILE false)",
        "EXPLAIN ANALYZE COPY (SELECT 1) TO 'gpro-run/workspace.duckdb.wal' (FORMAT csv, USE_TMP_FILE false)",
        "EXPLAIN ANALYZE DELETE FROM meta",
    ]:
        outcome = cli("sql", text)
        assert outcome.code != 0 and outcome.err.count("\n") == 1, text
        assert contents(tmp_path) == before, text
    for text in ["EXPLAIN ANALYZE FROM samples", "SHOW TABLES", "DESCRIBE failures", "SELECT '{\"a\": 1}'->>'a'"]:
        assert cli("sql", text).code == 0, text


def test_a_read_only_workspace_can_be_looked_at(tmp_path, serve):
    data = write_jsonl(tmp_path / "rows.jsonl", digit_rows(tmp_path, 4))
    server = serve(lambda request: completion("The answer is 9."))
    for name in ("current", "spooled"):
        gpro_data.mine("student", data, servers=[server.url], rollouts=0, workspace=f"kept/{name}")
    Path("kept/current/spool").rmdir()
    charge = {"charge_id": "c", "model": "m", "dollars": 2.5, "settled": True, "charged_at": "2026-01-01"}
    Store(Layout.at("kept/spooled")).write(charges=[charge])
    Path("kept/older").mkdir()
    with duckdb.connect("kept/older/workspace.duckdb") as database:
        database.execute("PRAGMA disable_checkpoint_on_shutdown")  # As a kill leaves it: all is in the write-ahead log.
        database.execute(SCHEMA + "INSERT INTO meta VALUES ('schema_version', '2')")
        database.execute("INSERT INTO charges VALUES ('c', 'm', 1.5, true, '2026-01-01')")
    before = contents(tmp_path / "kept")
    for path in before:
        path.chmod(0o555 if path.is_dir() else 0o444)

    spent = {"current": 0, "spooled": 2.5, "older": 1.5}
    total = "SELECT coalesce(sum(dollars), 0) AS spending FROM spending"
    commands = {f"status {name}": ["status", "--json", "-w", f"kept/{name}"] for name in spent}
    commands |= {f"sql {name}": ["sql", total, "--json", "-w", f"kept/{name}"] for name in spent}
    commands |= {name: ["report", "--out", f"{name}.html", "-w", f"kept/{name}"] for name in ("current", "spooled")}
    commands["report inside"] = ["report", "-w", "kept/current"]
    commands["copy"] = ["sql", "EXPLAIN ANALYZE COPY (SELECT 1) TO 'x.csv'", "-w", "kept/current"]
    (scratch := tmp_path / "scratch").mkdir()
    command = [*AS_A_PLAIN_USER, sys.executable, "-c", RUN_EACH, json.dumps(list(commands.values()))]
    printed = subprocess.check_output(command, env=os.environ | {"TMPDIR": str(scratch)})
    outcomes = dict(zip(commands, map(json.loads, printed.splitlines()), strict=True))

    assert {name for name, (code, _, _) in outcomes.items() if code} == {"report inside", "copy"}, outcomes
    for name, dollars in spent.items():
        assert json.loads(outcomes[f"status {name}"][1])["spending"] == dollars
        assert json.loads(outcomes[f"sql {name}"][1]) == [{"spending": dollars}]
        assert ("temporary copy" in outcomes[f"status {name}"][2]) == (name != "current")
    assert all("4 of 4 mined" in Path(f"{name}.html").read_text("utf-8") for name in ("current", "spooled"))
    assert "--out" in outcomes["report inside"][2] and not Path("x.csv").exists()
    assert contents(tmp_path / "kept") == before and not list(scratch.glob("gpro-data-*"))


@pytest.mark.parametrize(("seconds_ago", "held"), [(0, True), (3600, False)])
def test_a_reader_waits_only_for_a_lease_with_a_recent_heartbeat(tmp_path, seconds_ago, held):
    path = tmp_path / "workspace.lock"
    assert not is_leased(path)
    with lease(path).acquire():
        os.utime(path, (beat := path.stat().st_mtime - seconds_ago, beat))
        assert is_leased(path) == held
