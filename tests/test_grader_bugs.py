"""A bug in the grader ends no job, and makes no answer wrong."""

import pytest

import gpro_data
from support.chat_server import completion
from support.datasets import digit_rows, write_jsonl
from support.grader_bugs import break_grader
from support.training import train


@pytest.fixture
def data(tmp_path):
    return write_jsonl(tmp_path / "rows.jsonl", digit_rows(tmp_path, 4))


@pytest.fixture
def server(serve, monkeypatch):
    """Right about picture a, and wrong about the rest. The grader fails on b, and on half of the sampled attempts."""

    def respond(request):
        if request.method != "POST":
            return completion("")
        if request.body.get("n"):
            return completion("3", "bug", "4", "bug")
        return completion("bug" if "picture b" in request.text else "1")

    break_grader(monkeypatch, "bug")
    return serve(respond)


def test_mining_sets_the_row_aside_until_the_grader_is_mended(data, server, query, monkeypatch):
    run = gpro_data.mine("m", data, servers=[server.url]).run
    assert (run.solved, run.failed, run.skipped, run.mean_pass_rate) == (1, 2, {"grader bug": 1}, 0.5)
    assert query("SELECT DISTINCT correct FROM attempts WHERE response = 'bug'") == [(None,)]
    assert gpro_data.mine("m", data, servers=[server.url]).run == run
    assert query("SELECT count(*) FROM attempts") == [(4 + 2 * 4,)]

    monkeypatch.setattr("gpro_data.grading.grader.visible_part", lambda response: response.replace("bug", "2"))
    monkeypatch.setattr("gpro_data.data.graders.grader_version", lambda: "mended")
    run = gpro_data.mine("m", data, servers=[server.url]).run
    assert (run.solved, run.failed, run.skipped) == (2, 2, {})


def test_evaluation_leaves_the_answer_out_and_says_so(data, server, cli):
    outcome = cli("evaluate", "--model", "m", "--data", data, "--server", server.url)
    assert "33.3" in outcome.out and "the grader failed on 1 answers" in outcome.out


def test_grade_gives_no_verdict(tmp_path, monkeypatch, cli):
    break_grader(monkeypatch, "bug")
    rows = [{"question": "How many?", "answer": "1", "response": response} for response in ("bug", "1")]
    outcome = cli("grade", write_jsonl(tmp_path / "responses.jsonl", rows))
    assert (outcome.code, outcome.out.count("verdict")) == (1, 1) and "line 1" in outcome.err


def test_ppo_leaves_the_rollout_out(curriculum, student, monkeypatch, float32):
    break_grader(monkeypatch, "1")
    ppo = {"steps": 1, "batch_size": 8, "validations": 0}
    result = train(curriculum, model=student, warm_start={"epochs": 0}, ppo=ppo)
    assert 0 < result.ppo[0]["rollouts"] < 8 * 4
