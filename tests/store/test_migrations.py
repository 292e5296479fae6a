"""What format 3 puts right in the work of format 2."""

import json

import duckdb
import pytest

import gpro_data
from gpro_data.core.layout import Layout
from gpro_data.store.database import Store
from gpro_data.store.migrations import SCHEMA
from support.chat_server import completion, judgement
from support.datasets import digit_rows, write_jsonl

pytestmark = pytest.mark.usefixtures("impatient")


def back_to_format_2(*statements):
    """Rewrite the workspace with the tables, columns and settings of format 2, then run `statements` on it."""
    path = Layout.at(None).database
    Store(Layout.at(None)).rows("SELECT 1")
    newer = path.rename(path.with_name("newer.duckdb"))
    with duckdb.connect(path) as database:
        database.execute(SCHEMA)
        query = (
            "SELECT table_name, list(column_name) FROM information_schema.columns WHERE table_name != 'meta' GROUP BY 1"
        )
        tables = database.execute(query).fetchall()
        database.execute(f"ATTACH '{newer}' (READ_ONLY)")
        for table, columns in tables:
            names = ", ".join(f'"{column}"' for column in columns)
            database.execute(f"INSERT INTO {table} BY NAME SELECT {names} FROM newer.{table}")
        database.execute("INSERT INTO meta VALUES ('schema_version', '2')")
        database.execute("""UPDATE runs SET settings = json_merge_patch(settings, '{"variant": null}')""")
        for statement in statements:
            database.execute(statement)


@pytest.fixture
def data(tmp_path):
    return write_jsonl(tmp_path / "rows.jsonl", digit_rows(tmp_path, 8))


def test_served_work_stays_with_the_models_that_did_it(data, serve):
    student, teacher = serve(lambda request: completion("1")), serve(lambda request: completion(judgement()))
    gpro_data.mine("m", data, servers=[student.url], rollouts=0)
    before = gpro_data.attribute("judge", skip_audit=True, servers=[teacher.url]).run
    back_to_format_2()
    assert gpro_data.mine("m", servers=[student.url], rollouts=0).run == before and len(student.requests) == 8
    assert gpro_data.attribute("judge", skip_audit=True, servers=[teacher.url]).run == before
    assert gpro_data.sql("SELECT DISTINCT teacher_key FROM labels").size == 1
    assert gpro_data.mine("m", servers=[serve(lambda request: completion("99")).url], rollouts=0).run.solved == 0


@pytest.mark.parametrize("spooled", [False, True])
def test_stored_empty_replies_are_asked_again_and_their_labels_go_stale(data, serve, query, spooled):
    student = serve(lambda request: completion("", usage=(9, 1)) if "picture c?" in request.text else completion("99"))
    gpro_data.mine("m", data, servers=[student.url], rollouts=0)
    gpro_data.attribute("judge", skip_audit=True, servers=[serve(lambda request: completion(judgement())).url])
    gpro_data.evaluate("m", data=data, servers=[student.url])
    empty = [row | {"tokens": 0} for row in Store(Layout.at(None)).rows("FROM responses WHERE response = ''")]
    back_to_format_2("UPDATE responses SET tokens = 0 WHERE response = ''" if not spooled else "SELECT 1")
    if spooled:
        (Layout.at(None).spool / "0.json").write_text(json.dumps({"responses": empty}))
    counts = ", ".join(f"(SELECT count(*) FROM {view})" for view in ("failures", "attributions", "stale_labels"))
    assert query(f"SELECT {counts}, (SELECT count(score) FROM scores)") == [(7, 7, 1, 7)]
    student.respond = lambda request: completion("99")
    run = gpro_data.mine("m", servers=[student.url], rollouts=0).run
    assert (run.failed, sum(run.causes.values()), len(student.requests)) == (8, 7, 17)


def test_a_run_of_held_out_rows_alone_stops_being_the_latest(data, serve):
    options = {"servers": [serve(lambda request: completion("1")).url], "rollouts": 0}
    mined = gpro_data.mine("m", data, holdout=0.4, prompt="brief", **options).run
    held_out = gpro_data.mine("m", held_out=True, prompt="plain", **options).run
    back_to_format_2(f"UPDATE runs SET used_at = '2100-01-01' WHERE run_id = '{held_out.run_id}'")
    assert gpro_data.status().runs[-1] == mined
