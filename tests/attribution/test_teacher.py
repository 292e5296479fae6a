import json

import pytest

import gpro_data
from gpro_data.data.images import pixel_digest
from support.chat_server import completion, failure, judgement


def test_the_teacher_gets_question_images_response_and_gold_and_gives_a_record(mined, serve, query, cli):
    server = serve(lambda request: completion(judgement("reasoning"), model="judge-0301"))
    assert cli("attribute", "--teacher", "judge", "--server", server.url).code == 0
    sent = {
        (*map(json.loads(request.text).get, ("question", "gold_answer", "student_response")), pixel_digest(image))
        for request in server.requests
        for image in request.images
    }
    assert sent == set(
        query("SELECT question, answer, response, images[1].digest FROM failures JOIN samples USING (sample_id)")
    )
    assert query("SELECT teacher, teacher_model, cause, subtype, count(*) FROM attributions GROUP BY ALL") == [
        ("judge", "judge-0301", "reasoning", "logic", len(sent))
    ]


def test_nothing_is_asked_twice_and_a_larger_limit_extends_the_sample(mined, serve):
    server = serve(lambda request: completion(judgement()))
    for limit in (5, 5, 8):
        gpro_data.attribute("judge", servers=[server.url], limit=limit)
    assert len(server.requests) == len({request.text for request in server.requests}) == 8


@pytest.mark.parametrize(
    ("reply", "problem"),
    [
        (completion(None, refusal="No."), "refusal"),
        (completion(judgement(), finish_reason="content_filter"), "refusal"),
        (completion(judgement(), finish_reason="length"), "cut-off reply"),
        (completion(judgement("eyesight")), "invalid reply"),
        (completion("It is perception."), "invalid reply"),
        (failure(400, "too many pixels"), "rejected request"),
    ],
)
def test_a_bad_reply_stays_with_its_row_and_is_never_a_label(mined, serve, reply, problem):
    server = serve(lambda request: reply if len(server.requests) == 2 else completion(judgement()))
    for _ in range(2):
        result = gpro_data.attribute("judge", servers=[server.url], limit=4, concurrency=1)
    assert (result.causes, result.problems, len(server.requests)) == ({"perception": 3}, {problem: 1}, 4)


def test_the_openai_key_never_goes_to_a_server(mined, serve, monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, "openai-secret")
    server = serve(lambda request: completion(judgement()))
    gpro_data.attribute("judge", servers=[server.url], limit=1)
    monkeypatch.setenv("GPRO_SERVER_API_KEY", "ours")
    gpro_data.attribute("judge", servers=[server.url], limit=2)
    assert "openai-secret" not in str([request.headers for request in server.requests])
    assert server.requests[1].headers["authorization"] == "Bearer ours"
