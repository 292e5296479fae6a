"""A teacher or judge that does not work is stopped early, and its rows are not blamed."""

import itertools
import json

import pytest

import gpro_data
from support.chat_server import Response, completion, failure, judgement
from support.datasets import noise_image
from support.failures import mine_failures, unaudited
from support.openai_server import DOLLARS_EACH, MODEL, USAGE, WEB_PAGE, record_of

JUNK = completion("As a language model, I like turtles.", usage=USAGE)
ROWS = 110


def attribute(cli, *options):
    return cli("attribute", "--skip-audit", "--teacher", MODEL, "--yes", *options)


@pytest.mark.parametrize("options", [("--concurrency", 4), ("--batch",)], ids=["online", "batch"])
def test_junk_from_the_start_costs_few_rows_and_leaves_them_pending(tmp_path, openai_at, cli, query, options):
    mine_failures(tmp_path, ROWS)
    fake = openai_at()
    fake.reply = JUNK
    outcome = attribute(cli, *options)
    assert outcome.code == 1 and "hold no label" in outcome.err and "turtles" in outcome.err
    assert 20 <= fake.billed.total() <= 24
    assert query("SELECT dollars FROM spending") == [(pytest.approx(fake.dollars),)]
    fake.reply = None
    assert attribute(cli, *options).code == 0
    assert query("SELECT count(*) FROM attributions") == [(ROWS,)]
    assert len(fake.batches) == (3 if "--batch" in options else 0)


@pytest.mark.parametrize(
    "options", [("--concurrency", 1), ("--batch", "--queue-tokens", 6000)], ids=["online", "batch"]
)
def test_a_teacher_that_turns_to_junk_is_stopped(tmp_path, openai_at, cli, options):
    mine_failures(tmp_path, ROWS)
    fake = openai_at()
    assert attribute(cli, "--limit", 1).code == 0
    fake.reply = completion("", finish_reason="length", usage=USAGE)
    outcome = attribute(cli, *options)
    assert outcome.code == 1 and "--reply-tokens" in outcome.err and 21 <= fake.billed.total() < 35


def test_a_few_rows_that_are_all_junk_are_a_failure_too(tmp_path, openai_at, cli, query):
    mine_failures(tmp_path, 3)
    openai_at().reply = JUNK
    assert (attribute(cli).code, query("FROM labels")) == (1, [])


def test_rows_that_are_hard_never_stop_a_teacher_that_works(tmp_path, serve):
    mine_failures(tmp_path, 60)
    easy = []

    def respond(request):
        if len(server.requests) % 4 == 3 and len(server.requests) <= 60:
            easy.append(record_of(request)["question"])
            return completion(judgement())
        return JUNK

    server = serve(respond)
    for retry in (False, False, True):
        result = unaudited("judge", servers=[server.url], concurrency=1, retry_problems=retry)
        assert (result.causes, result.problems) == ({"perception": len(easy)}, {"invalid reply": 45})
    assert len(server.requests) == 60 + 45


@pytest.mark.parametrize("reply", [WEB_PAGE, Response({"status": "ok"})], ids=["page", "other JSON"])
def test_a_server_that_stops_sending_completions_is_left_after_a_few_tries(tmp_path, openai_at, cli, query, reply):
    mine_failures(tmp_path, ROWS)
    fake = openai_at(trouble=itertools.chain([None], itertools.repeat(reply)))
    outcome = attribute(cli, "--concurrency", 4)
    assert outcome.code == 1 and len(fake.server.requests) <= 20
    assert "does not answer as an OpenAI-compatible server" in outcome.err
    assert query("SELECT count(*) FROM labels") == [(1,)]
    assert (gpro_data.status().spending == pytest.approx(DOLLARS_EACH)) == (reply is WEB_PAGE)


@pytest.mark.parametrize("path", ["/v1/batches", "/v1/files/"], ids=["submitting", "collecting"])
def test_a_web_page_from_the_batch_api_loses_nothing(tmp_path, openai_at, cli, query, path):
    mine_failures(tmp_path, 3)
    fake = openai_at()
    fake.server.respond = lambda request: WEB_PAGE if request.path.startswith(path) else fake(request)
    outcome = attribute(cli, "--batch")
    assert outcome.code == 1 and "web page" in outcome.err
    fake.server.respond = fake
    assert attribute(cli, "--batch").code == 0
    assert (query("SELECT count(*) FROM attributions"), fake.billed.total()) == ([(3,)], 3)


def test_web_pages_in_a_batchs_results_leave_its_rows_pending(tmp_path, openai_at, cli, query):
    mine_failures(tmp_path, 3)
    openai_at().reply = Response(WEB_PAGE.body.decode())
    assert attribute(cli, "--batch").code == 1
    assert (query("FROM labels"), gpro_data.status().open_batches) == ([], 0)


def test_an_account_without_credit_is_not_blamed_on_the_rows(tmp_path, openai_at, cli, query):
    mine_failures(tmp_path, 3)
    fake = openai_at()
    assert attribute(cli, "--limit", 1).code == 0
    fake.reply = failure(400, "Your credit balance is too low to access the Anthropic API.")
    for options in ((), ("--batch",)):
        assert "Add credit" in attribute(cli, *options).err
    assert query("FROM label_problems") == []


def test_a_judge_that_gives_no_marks_is_stopped_and_gives_no_score(tmp_path, serve, cli, query):
    (tmp_path / "copy" / "images").mkdir(parents=True)
    noise_image(0).save(tmp_path / "copy" / "images" / "0.png")
    rows = {
        f"v1_{n}": {"question": f"What is {n}?", "answer": "1", "imagename": "0.png", "capability": ["ocr"]}
        for n in range(30)
    }
    (tmp_path / "copy" / "mm-vet.json").write_text(json.dumps(rows))
    gpro_data.evaluate("m", benchmarks="mmvet=copy", servers=[serve(lambda request: completion("1")).url])
    judge = serve(lambda request: JUNK)
    judging = ("evaluate", "--judge", "j", "--judge-server", judge.url, "--json")
    outcome = cli(*judging)
    assert outcome.code == 1 and "hold no mark" in outcome.err and len(judge.requests) <= 3 * (7 + 15)
    judge.respond = lambda request: JUNK if "What is 7?" in request.content.decode() else completion("1.0")
    assert cli(*judging).json[0]["model"]["accuracy"] == pytest.approx(29 / 30)
