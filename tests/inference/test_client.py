"""The client against servers that answer as the real services do."""

import asyncio
from contextlib import closing

import pytest

from gpro_data.inference.client import ChatClient
from gpro_data.inference.endpoints import Endpoint
from support.chat_server import ChatServer, Response, completion, failure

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
