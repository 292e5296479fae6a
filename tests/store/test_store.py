import json
import subprocess
import sys

import duckdb
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpro_data
from gpro_data.core.layout import Layout
from gpro_data.core.locks import claim
from gpro_data.core.records import Picture, Question
from gpro_data.store import spool
from gpro_data.store.database import Store, WorkspaceBusy
from gpro_data.store.sample_index import connected_roots

ERROR = {"run_id": "r", "input_id": "i", "reason": "why", "detail": None, "rollout": 0}


@pytest.fixture
def store():
    store = Store(Layout.at(None), create=True)
    store.rows("SELECT 1")
    return store


def holder(script, *arguments):
    """A process that has done `script` and waits to be killed."""
    command = [
        sys.executable,
        "-c",
        f"import sys\n{script}\nprint(flush=True); input()",
        *map(str, arguments),
    ]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    process.stdout.readline()
    return process


@pytest.mark.parametrize(
    ("view", "columns"),
    [
        ("samples", "sample_id source question answer"),
        ("attempts", "sample_id model rollout response correct finish_reason"),
        ("failures", "sample_id model response pass_rate"),
        ("attributions", "sample_id teacher cause"),
        ("rejects", "source position reason"),
    ],
)
def test_the_documented_views(store, view, columns):
    assert list(gpro_data.sql(f"FROM {view}").columns[: len(columns.split())]) == columns.split()


def test_stored_keys_never_change():
    question = Question("How many?", ("3",), ("2", "3"), (Picture("abc", bytes),))
    assert (question.input_id, question.sample_id) == ("79a326715d4da208414d6527", "6810f8f6d3e5932d196cb00b")


def test_a_writer_goes_on_while_another_program_has_the_file_open(store):
    with holder("import duckdb; c = duckdb.connect(sys.argv[1], read_only=True)", store.layout.database) as process:
        with store.draining():
            store.write(ask_errors=[ERROR])
        with pytest.raises(WorkspaceBusy), store.open(wait=0.1):
            pass
        process.kill()
    assert store.rows("FROM ask_errors") == [ERROR]


def test_a_spool_file_moved_in_twice_does_no_harm(store):
    store.write(ask_errors=[ERROR])
    (path,) = store.layout.spool.iterdir()
    content = path.read_bytes()
    store.rows("SELECT 1")
    path.write_bytes(content)
    (store.layout.spool / "0-torn.json").write_bytes(content[:9])
    assert store.rows("FROM ask_errors") == [ERROR]


def test_a_claim_refuses_a_second_job_and_dies_with_its_holder(tmp_path):
    script = "from gpro_data.core.locks import lease; l = lease(sys.argv[1]); l.acquire()"
    with holder(script, tmp_path / "job.lock") as process:
        with (
            pytest.raises(gpro_data.GproError, match=f"process {process.pid}"),
            claim(tmp_path / "job.lock", "It"),
        ):
            pass
        process.kill()
    with claim(tmp_path / "job.lock", "It"):
        assert (tmp_path / "job.lock").exists()


@pytest.mark.parametrize(("version", "advice"), [("99", "Upgrade gpro-data"), ("1", "a new folder")])
def test_a_workspace_in_an_unknown_format_is_left_alone(store, version, advice):
    with duckdb.connect(store.layout.database) as database:
        database.execute("UPDATE meta SET value = ? WHERE key = 'schema_version'", [version])
    before = store.layout.database.read_bytes()
    with pytest.raises(gpro_data.GproError, match=f"format {version}.*{advice}"):
        gpro_data.status()
    assert store.layout.database.read_bytes() == before


def test_running_out_of_memory_is_a_plain_error(store):
    with pytest.raises(gpro_data.GproError, match="ran out of memory"), store.open() as database:
        database.execute("SET memory_limit = '8MB'; SELECT list(range) FROM range(100000000)")
    assert store.rows("FROM ask_errors") == []


def test_an_older_workspace_is_migrated_whole_or_not_at_all(store, monkeypatch):
    from gpro_data.store import migrations

    released = migrations.MIGRATIONS

    def next_release(script):
        monkeypatch.setattr(migrations, "MIGRATIONS", (*released, script))
        monkeypatch.setattr(migrations, "SCHEMA_VERSION", migrations.OLDEST_VERSION + len(released) + 1)

    store.write(ask_errors=[ERROR])
    next_release("CREATE TABLE added (x INT); SELECT error('half way')")
    with pytest.raises(duckdb.Error):
        store.rows("SELECT 1")
    next_release("CREATE TABLE added (x INT)")
    assert store.rows("FROM ask_errors") == [ERROR]
    assert store.rows("FROM added") == []


@given(st.lists(st.lists(st.sampled_from("abcdefghij"), min_size=1, max_size=3), max_size=10))
def test_groups_are_the_connected_keys(links):
    groups = []
    for keys in links:
        touching = [group for group in groups if group & set(keys)]
        groups = [group for group in groups if group not in touching] + [set(keys).union(*touching)]
    assert connected_roots(links) == {key: min(group) for group in groups for key in group}


RESPONSE = {"run_id": "r", "input_id": "i", "rollout": 0, "response": "7", "finish_reason": "stop", "tokens": 1}
LABEL = {"run_id": "r", "sample_id": "s", "teacher_key": "k", "teacher": "t", "labelled_at": "2026-01-02T03:04:05"}
ODD = ["\ud83d", 2**32, -(2**70), float("nan"), None, True, "", [], ["\udc00"], {"a": 1}, [{"question": 1}], 1.5]


def test_a_row_keeps_all_but_its_odd_value(store):
    facts = [{"question": "Why \ud83d", "answer": "2"}]
    store.write(responses=[RESPONSE | {"tokens": 2**32}], ask_errors=[ERROR | {"detail": "cut \ud83d"}])
    store.write(labels=[LABEL | {"cause": "reasoning", "facts": facts, "input_tokens": 2**64, "output_tokens": 3}])
    assert store.rows("SELECT response, tokens FROM responses") == [{"response": "7", "tokens": None}]
    assert store.rows("SELECT detail FROM ask_errors") == [{"detail": "cut ?"}]
    (label,) = store.rows("FROM labels")
    assert (label["cause"], label["facts"][0]["question"], label["output_tokens"]) == ("reasoning", "Why ?", 3)
    assert list(store.layout.spool.iterdir()) == []


@pytest.mark.parametrize(("table", "row"), [("responses", RESPONSE), ("labels", LABEL | {"facts": None})])
def test_no_value_in_any_column_locks_the_workspace_or_costs_another_row(store, table, row):
    with store.open() as database:
        for number, (column, value) in enumerate((column, value) for column in [*row, "unknown"] for value in ODD):
            store.write(**{table: [row | {column: value}, row | {"run_id": f"good {number}"}]})
            spool.drain(store.layout.spool, database)
    assert store.rows(f"SELECT count(*) AS n FROM {table} WHERE run_id LIKE 'good %'") == [{"n": number + 1}]


@pytest.mark.parametrize("content", [[], {"labels": 1}, {"labels": [1]}, {"labels": [{"cause": "reasoning"}]}])
def test_what_cannot_be_stored_is_set_aside_whole(store, content):
    (store.layout.spool / "0-odd.json").write_text(json.dumps(content))
    store.write(ask_errors=[ERROR])
    assert store.rows("FROM ask_errors") == [ERROR]
    assert [json.loads(path.read_text()) for path in store.layout.spool.iterdir()] == [content]
