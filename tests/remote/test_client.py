"""The client against servers that answer as the real services do."""

import asyncio
from contextlib import closing

import pytest

from gpro_data import GproError
from gpro_data.remote.client import ChatClient, Rejected
from gpro_data.remote.endpoints import Endpoint
from support.chat_server import ChatServer, Response, completion, failure
from support.openai_server import FILTERED, TOO_LARGE

pytestmark = pytest.mark.usefixtures("impatient")
SAMPLING = {"temperature": 0, "top_p": 1, "n": 2}


def ask(respond, body=SAMPLING):
    """Returns the reply, and the bodies that the server was sent."""

    async def send(url):
        async with ChatClient(Endpoint((url,), None, is_openai=False), 1) as client:
            return await client.complete(body, {name: {} for name in body})

    with closing(ChatServer(respond)) as server:
        return asyncio.run(send(server.url)), [request.body for request in server.requests]


def gemini_failure(status, message, name):
    return Response([{"error": {"code": status, "message": message, "status": name}}], status)


@pytest.mark.parametrize(
    ("refused", "refusal"),
    [
        (
            "top_p",
            failure(400, "`temperature` and `top_p` cannot both be specified for this model. Please use only one."),
        ),
        ("top_p", failure(400, "Unsupported parameter: 'top_p' is not supported with this model.")),
        ("temperature", failure(400, "Unsupported value: 'temperature' does not support 0 with this model.")),
        ("temperature", failure(400, "`temperature` is deprecated for this model.")),
        ("n", gemini_failure(400, "Multiple candidates is not enabled for this model", "INVALID_ARGUMENT")),
    ],
)
def test_only_the_refused_parameter_is_dropped(refused, refusal):
    _, sent = ask(lambda request: refusal if refused in request.body else completion("4"))
    assert sent == [SAMPLING, {name: value for name, value in SAMPLING.items() if name != refused}]


@pytest.mark.parametrize(
    "said",
    [
        "Your credit balance is too low to access the Anthropic API.",
        "You have reached your specified API usage limits.",
    ],
)
def test_a_400_about_money_stops_the_run(said):
    with pytest.raises(GproError, match="Add credit"):
        ask(lambda request: failure(400, said, type="invalid_request_error"))


def test_a_request_too_large_for_the_rate_limit_is_not_retried():
    replies = iter([TOO_LARGE, completion("4")])
    with pytest.raises(Rejected, match="Request too large"):
        ask(lambda request: next(replies))


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        (FILTERED, "content_filter"),
        (completion("It is", finish_reason="content_filter: RECITATION"), "content_filter"),
        (Response({"choices": [{"finish_reason": "SAFETY", "message": None}]}), "content_filter"),
        (Response({"choices": [{"finish_reason": "length"}]}), "length"),
        (Response({"choices": [], "usage": {"prompt_tokens": 9, "total_tokens": 9}}), "error"),
    ],
)
def test_a_reply_that_was_stopped_is_read_and_paid_for_once(reply, reason):
    read, sent = ask(lambda request: reply)
    assert (read.choices[0].finish_reason, len(sent)) == (reason, 1)


@pytest.mark.parametrize("count", [-5, 2**32, "many"])
def test_a_token_count_that_cannot_be_true_is_unknown(count):
    reply = completion("4")
    reply.body["usage"] = {"prompt_tokens": 9, "completion_tokens": count}
    assert ask(lambda request: reply)[0].usage.completion_tokens is None


def test_a_long_pause_is_announced_once(serve, caplog, monkeypatch):
    server = serve(lambda request: failure(429, "Slow down.", retry_after="900"))

    async def stop_instead(client, seconds):
        client.stopping = True

    async def send():
        async with ChatClient(Endpoint((server.url,), None, is_openai=False), 3) as client:
            await asyncio.gather(*(client.complete({}, {}) for _ in range(3)), return_exceptions=True)

    monkeypatch.setattr(ChatClient, "sleep", stop_instead)
    asyncio.run(send())
    assert (len(server.requests), caplog.text.count("no request for 900 s")) == (3, 1)
