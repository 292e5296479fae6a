import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from gpro_data.cli.options import parse_count
from support.chat_server import completion
from support.datasets import digit_rows, write_jsonl


def test_the_four_stages_pick_up_from_each_other(cli, student, tmp_path):
    data = write_jsonl(tmp_path / "rows.jsonl", digit_rows(tmp_path, 16))
    steps = [
        (
            ("mine", "--model", student, "--data", data, "--prompt", "plain", "--max-new-tokens", 48),
            "attribute",
        ),
        (("attribute", "--teacher", "probe"), "build-curriculum"),
        (("build-curriculum", "--size", "0.02k"), "train"),
        (("train", "--steps", 1), "evaluate"),
    ]
    for arguments, following in steps:
        outcome = cli(*arguments)
        assert outcome.code == 0, outcome.err
        assert f"Next: gpro-data {following}" in outcome.out
        assert "/s, " in outcome.err and "/s, " not in outcome.out
        assert cli("status", "--json").json["next_command"].split()[1] == following
    assert cli("mine", "--model", "latest", "--limit", 4).code == 0
    assert [run["solved"] + run["failed"] + run["cut_off"] for run in cli("status", "--json").json["runs"]] == [16, 4]
    assert "Checkpoint: gpro-run/checkpoints/gpr-" in cli("status").out


def test_the_demo_ends_with_causes_a_comparison_and_what_to_type(cli, monkeypatch):
    """The whole loop on real weights."""
    brief = {"warm_start": {"epochs": 1}, "ppo": {"steps": 1, "batch_size": 2, "rollouts": 4}}
    monkeypatch.setattr("gpro_data.cli.improve_commands.DEMO_CONFIG", brief)
    monkeypatch.setattr("gpro_data.cli.improve_commands.DEMO_TOKEN_CAP", 12)
    outcome = cli("demo", "--charts", 4)
    assert outcome.code == 0, outcome.err
    for expected in ("perception errors", "On 5 test questions", "95% interval", "report.html", "gpro-data improve"):
        assert expected in outcome.out
    (curriculum,) = Path("gpro-demo/curricula").glob("*/manifest.json")
    assert list(json.loads(curriculum.read_text())["sources"]) == ["train-4"]
    assert "Before and after" in Path("gpro-demo/report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("arguments", "code", "advice"),
    [
        ("mine --model smolvlm-256m --data absent.jsonl", 1, "Check --data"),
        ("mine --model smolvlm-256m --data prompts.jsonl", 1, "--column question="),
        ("mine --model smolvlm256m --data rows.jsonl", 2, "Did you mean smolvlm-256m?"),
        ("mine --model images --data rows.jsonl", 2, "no config.json"),
        ("mine --model latest --data rows.jsonl", 1, "gpro-data train"),
        ("mine --model smolvlm-256m --data rows.jsonl --column answer", 2, "FIELD=COLUMN"),
        ("mine --model smolvlm-256m --data rows.jsonl --column gold=answer", 2, "The fields are"),
        ("mine --model smolvlm-256m --data rows.jsonl --prompt thinking", 2, "think, plain"),
        ("mine --data rows.jsonl", 2, "--model"),
        ("attribute --teacher probe", 1, "Run `gpro-data mine` first"),
        ("build-curriculum --size 30k", 1, "Run `gpro-data mine` first"),
        ("build-curriculum --size lots", 2, "such as 200 or 30k"),
        ("train", 1, "gpro-data build-curriculum"),
        ("train --curriculum images", 1, "gpro-data build-curriculum"),
        ("status --workspace rows.jsonl", 2, "a folder"),
        ("minee", 2, "--help"),
    ],
)
def test_an_expected_error_is_one_line_that_says_what_to_do(cli, tmp_path, arguments, code, advice):
    rows = digit_rows(tmp_path, 2)
    write_jsonl(tmp_path / "rows.jsonl", rows)
    write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": "Why?", "answer": "1", "image": rows[0]["image"]}])
    outcome = cli(*arguments.split())
    assert (outcome.code, outcome.out) == (code, "")
    assert advice in outcome.err and outcome.err.count("\n") == 1


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (("build-curriculum", "--teacher", "gpt-4"), "Run `gpro-data attribute` first"),
        (("attribute", "--teacher", "gpt-4"), "set OPENAI_API_KEY"),
        (("attribute", "--teacher", "probe", "--model", "other"), "has not been mined"),
        (("sql", "SELECT nothing FROM samples"), "nothing"),
        (("sql", "DELETE FROM responses"), "only reads"),
        (("sql", "SELECT 1; DROP TABLE grades"), "only reads"),
    ],
)
def test_errors_after_mining(cli, mined, arguments, advice):
    outcome = cli(*arguments)
    assert outcome.code != 0 and advice in outcome.err and outcome.err.count("\n") == 1


def test_sql_prints_json_rows_and_keeps_text_as_text(cli, mined):
    assert cli("sql", "SELECT count(*) AS n, 1.5 AS n, 'nan'::DOUBLE AS x FROM samples", "--json").json == [
        {"n": 32, "n_1": 1.5, "x": None}
    ]
    assert r"[red]x[/red] :smile: \x1b[2J" in cli("sql", "SELECT '[red]x[/red] :smile: ' || chr(27) || '[2J' AS t").out


CODES = "\x1b]0;title\x07\x9b2J"
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def test_control_codes_in_names_and_replies_are_shown_and_not_sent(cli, serve, tmp_path):
    data = write_jsonl(tmp_path / f"rows{CODES}.jsonl", [*digit_rows(tmp_path, 2), {"question": "", "answer": "1"}])
    server, workspace = serve(lambda request: completion(f"{CODES} The answer is 9.")), f"run{CODES}"
    row = {"question": "How many?", "answer": "3", "response": "\x9b2J 3"}
    (graded := tmp_path / f"graded{CODES}.jsonl").write_text(json.dumps(row, ensure_ascii=False) + "\n{\n", "utf-8")
    for arguments in [
        ("mine", "--model", f"student{CODES}", "--data", data, "--server", server.url, "--rollouts", 0),
        ("attribute", "--teacher", f"teacher{CODES}", "--server", server.url, "--dry-run"),
        ("status",),
        ("report",),
        ("sql", "SELECT response FROM failures"),
        ("grade", graded),
    ]:
        outcome = cli("--workspace", workspace, *arguments)
        assert not CONTROL.search(outcome.out + outcome.err), arguments
        assert "]0;title" in outcome.out + outcome.err, arguments
    assert json.loads(outcome.out).items() >= row.items()


def test_a_terminal_gets_our_colours_but_no_code_from_a_bar_a_warning_or_a_traceback():
    script = f"""
import logging
from gpro_data.cli import main, score_views
from gpro_data.core.console import Progress
from gpro_data.core.records import Reply

@main.app.command()
def speak():
    score_views.show_answer(Reply("", "stop", 1, pieces=({CODES!r},), routes=("1",)))
    with Progress("label" + {CODES!r}, 2) as progress:
        progress.advance(note="note" + {CODES!r})
    logging.getLogger("library").warning("said %s", {CODES!r})
    raise RuntimeError("bug" + {CODES!r})

main.main()
"""
    terminal = {"TERM": "xterm", "TTY_COMPATIBLE": "1", "NO_COLOR": "", "COLUMNS": "200"}
    done = subprocess.run([sys.executable, "-c", script, "speak"], capture_output=True, env=os.environ | terminal)
    out, err = done.stdout.decode(), done.stderr.decode()
    assert out.startswith("\x1b[1;34m\\x1b]0;title") and "\x1b[?25l" in err  # A blue token, and a live bar.
    assert all(f"{name}\\x1b]0;title" in err for name in ("label", "note", "said ", "bug")), err
    assert not any(code in out + err for code in ("\x1b]", "\x07", "\x9b"))


def test_the_workspace_comes_from_the_flag_or_the_environment(cli, mined, monkeypatch):
    mined.rename("it's [here]")
    assert cli("status", "--json").json["runs"] == []
    assert cli("--workspace", "it's [here]", "status", "--json").json["runs"]
    monkeypatch.setenv("GPRO_WORKSPACE", "it's [here]")
    assert cli("status", "--json").json["runs"]


@pytest.mark.parametrize(("text", "count"), [("30k", 30_000), ("30,000", 30_000), ("1.5M", 1_500_000), ("7", 7)])
def test_counts(text, count):
    assert parse_count(text) == count


def test_help_imports_nothing_heavy():
    script = (
        "import sys; from gpro_data.cli.main import run; run(['mine', '--help']);"
        "print({'torch', 'duckdb', 'numpy', 'pyarrow', 'openai', 'PIL'} & set(sys.modules))"
    )
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "--rollouts" in output and output.endswith("set()\n")
