import signal
import socket
import subprocess
import sys
import threading
import time
import zlib
from pathlib import Path

import pytest

import gpro_data
from gpro_data.data.images.pixels import pixel_digest
from support.chat_server import Response, completion, failure
from support.datasets import digit_rows, noise_image, write_jsonl

pytestmark = pytest.mark.usefixtures("impatient")
ROLLOUTS = "SELECT DISTINCT list(rollout ORDER BY rollout) FROM attempts GROUP BY sample_id ORDER BY 1"


@pytest.fixture
def data(tmp_path):
    return write_jsonl(tmp_path / "rows.jsonl", digit_rows(tmp_path, 12))


def says_one(request):
    return completion(*["\\boxed{1}"] * request.body.get("n", 1))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def test_every_sampling_setting_is_sent_and_rollouts_go_in_one_request(data, serve, query):
    server = serve(says_one)
    result = gpro_data.mine("qwen2.5-vl-7b", data, servers=[server.url.removesuffix("/v1")])
    assert (result.run.solved, query(ROLLOUTS)) == (3, [([0],), ([0, 1, 2, 3, 4],)])
    names = ("model", "temperature", "top_p", "top_k", "repetition_penalty", "max_tokens", "n")
    assert {tuple(map(request.body.get, names)) for request in server.requests} == {
        ("Qwen/Qwen2.5-VL-7B-Instruct", 0, 1, -1, 1, 2048, None),
        ("Qwen/Qwen2.5-VL-7B-Instruct", 1, 1, -1, 1, 2048, 4),
    }
    assert (len(server.requests), server.requests[0].path) == (12 + 9, "/v1/chat/completions")


def test_images_are_resized_here_and_lose_their_metadata(tmp_path, serve):
    noise_image(0, (640, 480)).save(tmp_path / "photo.jpg", comment="taken at home")
    data = write_jsonl(tmp_path / "rows.jsonl", [{"question": "Where?", "answer": "1", "image": "photo.jpg"}])
    server = serve(says_one)
    for model in ("qwen2.5-vl-7b", "other"):
        gpro_data.mine(model, data, servers=[server.url])
    resized, whole = (request.images[0] for request in server.requests)
    assert (resized.size, whole.info) == ((644, 476), {})
    assert [pixel_digest(whole)] == gpro_data.sql("SELECT images[1].digest AS d FROM samples")["d"].tolist()


@pytest.mark.parametrize("refuses", [False, True], ids=["ignores n", "refuses n"])
def test_a_server_without_n_still_gives_every_rollout(data, serve, query, refuses):
    server = serve(lambda r: failure(400, "n must be 1") if refuses and "n" in r.body else completion("\\boxed{1}"))
    gpro_data.mine("other", data, servers=[server.url])
    assert query(ROLLOUTS) == [([0],), ([0, 1, 2, 3, 4],)]
    assert len({request.body["seed"] for request in server.requests}) == 12 + 9 * 4


def test_any_model_can_be_mined_and_its_reasoning_reaches_the_teacher(data, serve, cli, query):
    from support.chat_server import judgement

    student = serve(lambda request: completion("\\boxed{1}", reasoning_content="It looks like one."))
    outcome = cli("mine", "--model", "lab/other-vlm", "--data", data, "--server", student.url, "--rollouts", 0)
    assert "To train lab/other-vlm afterwards" in outcome.err
    teacher = serve(lambda request: completion(judgement(wrong_passage="looks like one")))
    gpro_data.attribute("judge", skip_audit=True, servers=[teacher.url])
    assert query("SELECT DISTINCT wrong_passage FROM attributions") == [("looks like one",)]
    assert gpro_data.attribute("probe").remaining == 0  # At the server that it was mined through.


def test_overflow_and_refusals_stay_with_their_rows(data, serve, query):
    def respond(request):
        if "picture aa?" in request.text:
            return failure(400, "'max_tokens' is too large: this model's maximum context length is 99 tokens")
        return completion(None, finish_reason="content_filter") if "picture c?" in request.text else says_one(request)

    result = gpro_data.mine("other", data, servers=[serve(respond).url])
    assert (result.run.answered, result.run.skipped) == (10, {"refusal": 1, "rejected request": 1})


def test_load_is_spread_and_concurrency_is_bounded(data, serve):
    lock, busy, peaks = threading.Lock(), [], []

    def respond(request):
        with lock:
            busy.append(1)
            peaks.append(len(busy))
        time.sleep(0.05)
        with lock:
            busy.pop()
        return says_one(request)

    servers = [serve(respond), serve(respond)]
    gpro_data.mine("other", data, servers=[server.url for server in servers], concurrency=4)
    assert 2 <= max(peaks) <= 4
    assert min(len(server.requests) for server in servers) >= 5


def test_a_dead_server_is_left_and_tried_again(data, serve):
    port, revived = free_port(), []

    def respond(request):
        if len(alive.requests) == 5:
            revived.append(serve(says_one, port=port))
        time.sleep(0.05)
        return says_one(request)

    alive = serve(respond)
    result = gpro_data.mine("other", data, servers=[f"http://127.0.0.1:{port}/v1", alive.url], concurrency=2)
    assert result.run.answered == 12 and revived[0].requests


def test_no_server_at_all_is_one_line(data, cli):
    outcome = cli("mine", "--model", "other", "--data", data, "--server", f"http://127.0.0.1:{free_port()}")
    assert outcome.code == 1 and "Check that it is up" in outcome.err.splitlines()[-1]


def test_a_server_may_know_the_model_by_its_alias(data, serve):
    server = serve(lambda r: says_one(r) if r.body["model"] == "qwen2.5-vl-7b" else failure(404, "No such model"))
    assert gpro_data.mine("qwen2.5-vl-7b", data, servers=[server.url]).run.answered == 12


def test_several_models_stand_side_by_side_and_the_latest_is_the_default(data, serve, query):
    server = serve(lambda request: completion(f"\\boxed{{{request.body['model'][-1]}}}"))
    for model in ("m1", "m2"):
        gpro_data.mine(model, data, servers=[server.url], rollouts=0)
    assert query("SELECT model, count(*) FROM failures GROUP BY 1 ORDER BY 1") == [("m1", 9), ("m2", 9)]
    assert [gpro_data.attribute("probe", model=model).run.model for model in (None, "m1")] == ["m2", "m1"]


def mine_one_at_a_time(data, server):
    return ["mine", "--model", "other", "--data", data, "--server", server.url, "--concurrency", "1", "--rollouts", "0"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_other_commands_work_beside_a_run_and_stopping_it_repeats_only_what_was_in_flight(
    data, serve, cli, query, number
):
    held, release = threading.Event(), threading.Event()

    def respond(request):
        if len(server.requests) == 7:
            held.set()
            release.wait(60)
        return says_one(request)

    server = serve(respond)
    arguments = mine_one_at_a_time(data, server)
    with subprocess.Popen(
        [sys.executable, "-m", "gpro_data", *arguments], stderr=subprocess.PIPE, text=True
    ) as process:
        assert held.wait(60)
        assert query("SELECT count(*) FROM attempts") == [(6,)]
        assert cli("attribute", "--teacher", "gpt-4", "--dry-run").code == 0
        if number == signal.SIGKILL:
            assert "already running" in cli(*arguments).err
        process.send_signal(number)
        while (line := process.stderr.readline()) and "Stopping" not in line:
            pass
        release.set()
        assert process.wait() == (-number if number == signal.SIGKILL else 1)
    assert cli(*arguments).code == 0
    assert query("SELECT count(*), count(DISTINCT sample_id) FROM attempts") == [(12, 12)]
    assert len(server.requests) == 12 + (number == signal.SIGKILL)


def test_a_full_disk_stops_the_run_and_loses_only_what_was_in_flight(data, serve, cli, query, monkeypatch):
    server = serve(says_one)

    def open_on_a_full_disk(path, mode, **options):
        if mode == "wb" and len(server.requests) >= 5:
            Path(path).write_text("{")
            raise OSError(28, "No space left on device")
        return open(path, mode, **options)  # noqa: PTH123

    arguments = mine_one_at_a_time(data, server)
    with monkeypatch.context() as patch:
        patch.setattr("gpro_data.store.spool.open", open_on_a_full_disk, raising=False)
        assert "No space left on device" in cli(*arguments).err
    cli(*arguments)
    assert (query("SELECT count(*) FROM attempts"), len(server.requests)) == ([(12,)], 13)


def test_a_server_that_only_fails_does_not_use_up_a_rows_attempts(data, serve):
    def slow(request):
        time.sleep(0.05)
        return says_one(request)

    servers = [serve(lambda request: failure(500)).url, serve(slow).url]
    assert gpro_data.mine("other", data, servers=servers, concurrency=4, rollouts=0).run.answered == 12


def many_rows(tmp_path, count):
    noise_image(0, (32, 32)).save(tmp_path / "one.png")
    rows = [{"question": f"What is {number}?", "answer": "1", "image": "one.png"} for number in range(count)]
    return write_jsonl(tmp_path / "many.jsonl", rows)


@pytest.mark.parametrize("usage", [{"prompt_tokens": 9, "completion_tokens": 0}, None])
def test_empty_replies_with_no_tokens_stop_the_run_and_are_asked_again(tmp_path, serve, query, usage):
    empty = Response(completion("").body | {"usage": usage})
    data, server = many_rows(tmp_path, 150), serve(lambda r: says_one(r) if len(server.requests) <= 5 else empty)
    with pytest.raises(gpro_data.GproError, match="empty reply"):
        gpro_data.mine("other", data, servers=[server.url], concurrency=2)
    assert query("FROM failures") == [] and len(server.requests) < 120
    server.respond = says_one
    assert gpro_data.mine("other", data, servers=[server.url]).run.solved == 150


def test_a_model_that_ends_at_once_has_answered(data, serve, query):
    server = serve(lambda request: completion(*[""] * request.body.get("n", 1), usage=(9, request.body.get("n", 1))))
    assert gpro_data.mine("other", data, servers=[server.url]).run.failed == 12
    assert query(ROLLOUTS) == [([0, 1, 2, 3, 4],)]


@pytest.mark.parametrize(
    "refusal", [failure(400, "No sampling here"), completion(None, finish_reason="content_filter")]
)
def test_refused_rollouts_are_listed_and_fail_the_command(data, serve, cli, query, refusal):
    server = serve(lambda request: refusal if request.body["temperature"] else says_one(request))
    arguments = ("mine", "--model", "other", "--data", data, "--server", server.url)
    outcome = cli(*arguments)
    assert outcome.code == 1 and "9 failures lack sampled attempts" in outcome.err
    assert query("SELECT count(*) FROM skipped_rollouts") == [(9,)]
    server.respond = says_one
    assert cli(*arguments).code == 0 and query("FROM skipped_rollouts") == []


def test_n_may_be_refused_in_any_words(data, serve, query):
    server = serve(lambda request: failure(400, "One at a time, please") if "n" in request.body else says_one(request))
    gpro_data.mine("other", data, servers=[server.url])
    assert query(ROLLOUTS) == [([0],), ([0, 1, 2, 3, 4],)]


@pytest.mark.parametrize("command", ["mine", "evaluate"])
def test_a_run_resumes_past_over_a_hundred_refused_rows(tmp_path, serve, cli, query, command):
    def respond(request):
        if zlib.crc32(request.text.encode()) % 3:
            return failure(400, "too long")
        return failure(401) if stops and len(server.requests) > 200 else says_one(request)

    server, stops = serve(respond), True
    arguments = (command, "--model", "other", "--data", many_rows(tmp_path, 240), "--server", server.url)
    assert "refused the key" in cli(*arguments, "--concurrency", 2).err
    stops = False
    assert cli(*arguments, "--concurrency", 2).code == 0
    ((answered, refused),) = query("SELECT (SELECT count(*) FROM responses), (SELECT count(*) FROM ask_errors)")
    assert answered + refused == 240 and refused > 120


def test_claude_is_asked_with_a_temperature_and_no_top_p(data, serve, caplog):
    both = failure(400, "`temperature` and `top_p` cannot both be specified for this model. Please use only one.")
    server = serve(lambda request: both if {"temperature", "top_p"} <= request.body.keys() else says_one(request))
    assert gpro_data.mine("other", data, servers=[server.url]).run.answered == 12
    assert {request.body["temperature"] for request in server.requests} == {0, 1} and "greedy" not in caplog.text


def test_a_reasoning_model_is_a_student_whose_answers_are_not_called_greedy(data, serve, caplog):
    def respond(request):
        for name in request.body.keys() & {"temperature", "top_p", "max_tokens", "top_k"}:
            return failure(400, f"Unsupported parameter: '{name}' is not supported with this model.")
        return says_one(request)

    url = serve(respond).url
    assert gpro_data.mine("other", data, servers=[url]).run.answered == 12
    (result,) = gpro_data.evaluate("other", data=data, servers=[url])
    assert "none of its answers is greedy" in caplog.text and "none of its answers is greedy" in result.notes[-1]
