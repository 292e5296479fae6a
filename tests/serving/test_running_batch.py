"""Long replies, from a random model that never stops."""

import asyncio
import json
from contextlib import asynccontextmanager

import pytest
from aiohttp.test_utils import TestClient, TestServer

from gpro_data.core.errors import UsageError
from gpro_data.core.settings import AskSettings, ImageFit
from gpro_data.models.assistant import Assistant
from gpro_data.models.backbone.model import Backbone
from gpro_data.models.backbone.prefill import PromptReader
from gpro_data.models.decoding.batch import Batch
from gpro_data.models.policy import Policy
from gpro_data.serving.server import browser_origin, chat_app
from support.tiny_models import tiny_qwen

URL = "/v1/chat/completions"
STORY = [{"role": "user", "content": "Tell a story."}]


@pytest.fixture
def assistant():
    backbone = Backbone(*tiny_qwen())
    backbone.stop_tokens, backbone.context_length = {-1}, 1_000_000
    ask = AskSettings(prompt="", max_new_tokens=24, image_fit=ImageFit(max_pixels=3136, multiple=28))
    return Assistant("endless", Policy(PromptReader(backbone, cache_bytes=0)), ask)


@pytest.fixture
def talk(assistant):
    """Runs a conversation with the server on loopback."""

    async def run(conversation, key, origins):
        async with TestClient(TestServer(chat_app(assistant, key, origins))) as http, asyncio.timeout(120):
            return await conversation(http)

    return lambda conversation, key=None, origins=(): asyncio.run(run(conversation, key, origins))


async def reply(http, **options):
    response = await http.post(URL, json={"messages": STORY} | options)
    assert response.status == 200, await response.text()
    return await response.json()


async def text(http, **options):
    return (await reply(http, **options))["choices"][0]["message"]["content"]


@asynccontextmanager
async def endless_stream(http):
    response = await http.post(URL, json={"messages": STORY, "stream": True, "max_tokens": 10**9, "temperature": 1})
    assert (await response.content.readline()).startswith(b"data: ")
    yield
    response.close()


@pytest.fixture
def batches(monkeypatch):
    sizes, run = [], Batch.run
    monkeypatch.setattr(Batch, "run", lambda self, rows: sizes.append(len(rows)) or run(self, rows))
    return sizes


def test_a_stream_has_many_chunks_that_add_up_to_the_whole_reply(talk):
    async def conversation(http):
        options = {"temperature": 1, "seed": 1, "n": 2}
        response = await http.post(URL, json={"messages": STORY, "stream": True} | options)
        *events, done, _ = (await response.text()).split("\n\n")
        assert (done, response.content_type) == ("data: [DONE]", "text/event-stream")
        chunks = [json.loads(event.removeprefix("data: "))["choices"][0] for event in events]
        for whole in (await reply(http, **options))["choices"]:
            own = [chunk for chunk in chunks if chunk["index"] == whole["index"]]
            assert "".join(chunk["delta"]["content"] for chunk in own) == whole["message"]["content"]
            assert [chunk["finish_reason"] for chunk in own] == [None] * (len(own) - 1) + ["length"]
            assert len(own) > 5 and [chunk["delta"].get("role") for chunk in own[:2]] == ["assistant", None]

    talk(conversation)


def test_a_request_joins_the_running_batch_and_a_departed_client_leaves_it(talk, batches):
    async def conversation(http):
        alone = await text(http)
        async with endless_stream(http), endless_stream(http):
            assert await text(http) == alone and max(batches) == 3
        waiting = asyncio.create_task(reply(http, max_tokens=10**9))  # It never streams, so no write can fail.
        await text(http)
        waiting.cancel()
        while batches != [1] * 24:  # Until the server has seen all three hang up. Otherwise this times out.
            batches.clear()
            assert await text(http) == alone

    talk(conversation)


def test_a_stop_string_ends_the_decoding_too(talk):
    async def conversation(http):
        whole = await text(http)
        stop = next(character for character in whole[5:] if character.isalnum())
        stopped = await reply(http, stop=stop, max_tokens=10**9)
        assert stopped["choices"][0]["message"]["content"] == whole[: whole.index(stop)]
        assert stopped["choices"][0]["finish_reason"] == "stop" and stopped["usage"]["completion_tokens"] <= 24

    talk(conversation)


def test_what_a_chat_ui_sends_is_followed(talk):
    async def conversation(http):
        greedy, sampled = await text(http), {"temperature": 2, "seed": 0}
        assert await text(http, **sampled) != greedy
        for narrowest in ({"top_k": 1}, {"top_p": 0}, {"min_p": 1}):
            assert await text(http, **sampled, **narrowest) == greedy
        for penalty in ("presence_penalty", "frequency_penalty", "repetition_penalty"):
            assert await text(http, **{penalty: 0.1 if "repetition" in penalty else -2}) != greedy
        idle = {"user": "me", "tools": [], "min_tokens": 0, "guided_choice": None, "top_k": -1}
        assert await text(http, messages=[{"role": "system", "content": ""}, *STORY], **idle) == greedy

    talk(conversation)


def test_max_tokens_is_clamped_to_the_context(talk, assistant):
    assistant.policy.backbone.context_length = 40
    answer = talk(lambda http: reply(http, max_tokens=4096))
    assert (answer["usage"]["total_tokens"], answer["choices"][0]["finish_reason"]) == (40, "length")


def test_a_bug_in_a_step_fails_its_requests_and_the_server_goes_on(talk, monkeypatch):
    async def conversation(http):
        response = await http.post(URL, json={"messages": STORY, "stream": True, "max_tokens": 10**9})
        with monkeypatch.context() as patch:
            patch.setattr(Batch, "run", lambda *_: 1 / 0)
            assert "server_error" in (await response.text()).split("\n\n")[-2]
            assert (await http.post(URL, json={"messages": STORY, "stream": True})).status == 500
        assert await text(http)

    talk(conversation)


def test_only_pages_of_a_named_origin_may_call_it(talk):
    async def conversation(http):
        for origin, is_named in (("https://chat.example", True), ("https://chat.example.other", False)):
            asking = {"Origin": origin, "Access-Control-Request-Headers": "authorization"}
            preflight = await http.options(URL, headers=asking)
            assert preflight.status == (204 if is_named else 403)
            assert preflight.headers.get("Access-Control-Allow-Headers") == ("authorization" if is_named else None)
            for key, status in (("secret", 200), ("guess", 401)):
                headers = {"Origin": origin, "Authorization": f"Bearer {key}"}
                response = await http.post(URL, json={"messages": STORY, "stream": True}, headers=headers)
                assert response.status == status and await response.read()
                assert response.headers.get("Access-Control-Allow-Origin") == (origin if is_named else None)

    talk(conversation, "secret", {browser_origin("HTTPS://Chat.example:443/")})


@pytest.mark.parametrize("given", ["*", "null", "localhost:3000", "https://*.example", "http://localhost/chat", ""])
def test_what_is_not_one_origin_is_refused(given):
    with pytest.raises(UsageError, match="--allow-origin takes one site"):
        browser_origin(given)
