"""A served model is known by more than its name."""

import random
import zlib

import pytest

import gpro_data
from gpro_data.remote.client import ChatClient
from gpro_data.remote.endpoints import server_endpoint
from gpro_data.remote.recognition import ParsedReply, Replay, answers_alike
from support.chat_server import Response, completion, judgement, vllm_card
from support.datasets import digit_rows, write_jsonl

pytestmark = pytest.mark.usefixtures("impatient")


@pytest.fixture
def data(tmp_path):
    return write_jsonl(tmp_path / "rows.jsonl", digit_rows(tmp_path, 40))


def says(text):
    return lambda request: completion(text)


def mine(data, *servers, **options):
    return gpro_data.mine("student", data, servers=[server.url for server in servers], rollouts=0, **options).run


def accuracy(data, server):
    return gpro_data.evaluate("student", data=data, servers=[server.url])[0].model.accuracy


def test_another_model_under_the_name_gets_its_own_score_and_each_keeps_its_work(data, serve):
    assert [accuracy(data, serve(says(text))) for text in ("1", "99")] == [0.25, 0]
    moved = serve(says("1"))
    assert accuracy(data, moved) == 0.25
    asked = len(moved.requests)
    assert accuracy(data, moved) == 0.25 and len(moved.requests) == asked < 40
    moved.close()
    assert accuracy(data, moved) == 0.25  # A stored score needs no server, at the address that gave it.


def test_a_server_that_was_never_met_and_is_down_inherits_nothing(data, serve):
    accuracy(data, serve(says("1")))
    (down := serve(says("1"))).close()
    with pytest.raises(gpro_data.GproError, match="Check that it is up"):
        accuracy(data, down)


def test_mining_follows_the_model_to_a_new_port_and_not_the_name(data, serve):
    first, moved = mine(data, serve(says("1"))), serve(says("1"))
    assert mine(data, moved) == first and len(moved.requests) == 13
    other = mine(data, serve(says("99")))
    assert other.run_id != first.run_id and (first.solved, other.solved) == (10, 0)
    with pytest.raises(gpro_data.GproError, match="serve different models"):
        mine(data, moved, serve(says("99")))


def test_new_weights_in_the_old_folder_on_the_old_port_are_noticed(data, serve):
    server = serve(says("1"), card=vllm_card("student", "/models/merged"))
    first = mine(data, server)
    assert mine(data, server) == first
    server.respond = says("99")
    assert mine(data, server).solved == 0


@pytest.mark.parametrize(
    ("root", "differs_once", "is_same"),
    [("/run/step-200", False, False), ("/scratch/step-100", False, True), ("/other/step-100", True, False)],
)
def test_two_fine_tunes_that_answer_almost_alike_are_told_apart_by_their_folders(
    data, serve, root, differs_once, is_same
):
    first = mine(data, serve(says("1"), card=vllm_card("student", "/run/step-100")))
    server = serve(
        lambda request: completion("2" if differs_once and "picture c?" in request.text else "1"),
        card=vllm_card("student", root),
    )
    assert (mine(data, server).run_id == first.run_id) == is_same


def test_sglang_is_asked_where_its_weights_are(data, serve):
    def sglang(path):
        return serve(
            lambda request: Response({"model_path": path}) if request.path == "/get_model_info" else completion("1"),
            card=lambda: {"id": "student", "root": "student", "owned_by": "sglang"},
        )

    first, other, again = (mine(data, sglang(path), limit=4).run_id for path in ("/a", "/b", "/a"))
    assert first == again != other


def test_probes_are_not_put_to_another_model(data, serve, query):
    mine(data, serve(says("1")))
    with pytest.raises(gpro_data.GproError, match="does not serve the student that was mined"):
        gpro_data.attribute("probe", servers=[serve(says("99")).url])
    assert query("FROM labels") == []
    assert gpro_data.attribute("probe", servers=[serve(says("1")).url]).remaining == 0


def test_a_teacher_keeps_its_labels_on_a_new_port_and_another_does_not_inherit_them(data, serve):
    mine(data, serve(says("1")))
    first, moved, other = (serve(says(judgement(cause))) for cause in ("perception", "perception", "reasoning"))
    causes = [
        gpro_data.attribute("judge", skip_audit=True, servers=[server.url]).causes for server in (first, moved, other)
    ]
    assert causes == [{"perception": 30}, {"perception": 30}, {"reasoning": 30}]
    assert len(moved.requests) == 8


def test_an_audit_is_of_the_teacher_that_is_served_now(serve):
    for cause in ("perception", "reasoning"):
        result = gpro_data.audit_teacher("judge", servers=[serve(says(judgement(cause))).url], cases=2)
        assert result.right[cause].share == 1


def test_checking_a_paid_teacher_needs_consent_and_is_counted(data, serve, cli, tmp_path):
    mine(data, serve(says("1")), limit=4)
    (tmp_path / "gpro-run" / "teachers.toml").write_text("[models.judge]\ninput = 1\noutput = 1")
    first, moved = serve(says(judgement())), serve(says(judgement()))
    spent = gpro_data.attribute("judge", skip_audit=True, servers=[first.url], yes=True).workspace_spending
    assert cli("attribute", "--teacher", "judge", "--skip-audit", "--server", moved.url, "--dry-run").code == 0
    assert (
        cli("attribute", "--teacher", "judge", "--skip-audit", "--server", moved.url).code == 1 and moved.requests == []
    )
    assert gpro_data.attribute(
        "judge", skip_audit=True, servers=[moved.url], yes=True
    ).workspace_spending == pytest.approx(2 * spent)


def model(weights, rng, *, slip):
    """Writes 200 words. At each it slips with the chance `slip`, and goes on differently from there."""

    def say(question):
        state, words = zlib.crc32(f"{weights} {question}".encode()), []
        for _ in range(200):
            state = zlib.crc32(str(state + (rng.random() < slip)).encode())
            words.append(f"{state % 1000:03}")
        # A third of the questions are open enough for a slip to change the answer.
        return ParsedReply(" ".join(words), state % 2 if question % 3 == 0 else f"{weights} {question}")

    return say


@pytest.mark.parametrize("slip", [0, 0.004, 0.5], ids=["steady", "rounding", "always samples"])
def test_noise_is_not_taken_for_another_model_nor_another_model_for_noise(slip):
    def alike(stored, served):
        async def ask(question):
            return served(question)

        replays = [Replay(stored(n), lambda _, n=n: ask(n)) for n in range(48)]
        return answers_alike(lambda: ChatClient(server_endpoint(["http://127.0.0.1:9"]), 4), replays, in_doubt=False)

    for seed in range(5):
        one, other = (model(weights, random.Random(seed), slip=slip) for weights in "ab")
        assert alike(one, one) and not alike(one, other)
