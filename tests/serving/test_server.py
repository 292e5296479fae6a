import asyncio
import base64
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx2
import openai
import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

import gpro_data
from gpro_data.serving.protocol import ChatRequest
from gpro_data.serving.server import chat_app
from support.chat_server import completion
from support.datasets import encoded, noise_image
from support.training import train

IMAGE = encoded(noise_image(0))
INLINE = "data:image/png;base64," + base64.b64encode(IMAGE).decode()


def turn(url, text="How many?"):
    return {
        "role": "user",
        "content": [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}],
    }


@pytest.fixture(scope="module")
def checkpoint(curriculum, tmp_path_factory):
    return train(curriculum, tmp_path_factory.mktemp("served"), ppo={"steps": 0}).checkpoint


@pytest.fixture(scope="module")
def client(checkpoint):
    command = [sys.executable, "-m", "gpro_data", "serve", "--model", checkpoint, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().split()[-1]
            assert url.startswith("http://127.0.0.1:")
            yield openai.OpenAI(base_url=url, api_key="none", max_retries=0)
        finally:
            process.terminate()
    assert process.returncode == 0


def test_it_answers_as_the_loaded_checkpoint_does(client, checkpoint):
    expected = gpro_data.load(checkpoint).ask("How many?", IMAGE)
    (model,) = client.models.list()
    reply = client.chat.completions.create(model=model.id, messages=[turn(INLINE)])
    assert (reply.model, reply.choices[0].message.content) == (checkpoint.name, expected.text)
    assert (
        reply.usage.completion_tokens == expected.tokens and sum(reply.choices[0].route_counts) == 2 * expected.tokens
    )
    chunks = list(
        client.chat.completions.create(
            model="any", messages=[turn(INLINE)], stream=True, stream_options={"include_usage": True}
        )
    )
    assert "".join(chunk.choices[0].delta.content for chunk in chunks[:-1]) == expected.text
    assert chunks[-1].usage == reply.usage


def test_concurrent_requests_keep_their_own_settings(client):
    def answers(seed):
        options = {"n": 8, "temperature": 1, "seed": seed, "max_tokens": 1 + seed % 2}
        reply = client.chat.completions.create(model="any", messages=[turn(INLINE)], **options)
        assert {choice.finish_reason for choice in reply.choices} == {"length"} or seed % 2
        return [choice.message.content for choice in reply.choices]

    with ThreadPoolExecutor(6) as pool:
        together = list(pool.map(answers, range(6)))
    assert together == [answers(seed) for seed in range(6)] and len({tuple(each) for each in together}) > 3
    stopped = client.chat.completions.create(model="any", messages=[turn(INLINE)], stop=list("1234"))
    assert stopped.choices[0].message.content == ""


def test_a_conversation_is_tokenized_as_the_models_own_processor_would(student):
    reader = gpro_data.load(student).policy.reader
    turns = [
        {"role": "system", "content": "Be brief."},
        turn(INLINE),
        {"role": "assistant", "content": "3"},
        {"role": "user", "content": "Sure?"},
    ]
    message = ChatRequest.model_validate({"messages": turns}).conversation()
    (context,) = reader.read([message], gpro_data.load(student).settings)
    stock = [
        {
            "role": each.role,
            "content": [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image"} for p in each.parts()],
        }
        for each in message.turns
    ]
    text = reader.backbone.processor.apply_chat_template(stock, add_generation_prompt=True)
    assert "Be brief." in text
    assert context.prompt.ids == reader.backbone.processor(text=text, images=[noise_image(0)])["input_ids"][0]


def test_urls_and_paths_are_never_fetched(client, serve, tmp_path):
    watched = serve(lambda request: completion("fetched"))
    (tmp_path / "private.png").write_bytes(IMAGE)
    for url in (f"{watched.url}/image.png", str(tmp_path / "private.png"), (tmp_path / "private.png").as_uri()):
        with pytest.raises(openai.BadRequestError, match="no URL or path is fetched"):
            client.chat.completions.create(model="any", messages=[turn(url)])
    assert watched.requests == []


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"messages": [turn("data:image/png;base64,AAAA")]}, "not an image"),
        ({"messages": [turn(INLINE, "word " * 2000)]}, "prompt too long"),
        ({"messages": [{"role": "user", "content": ""}]}, "is empty"),
        ({"messages": [turn(INLINE, "word " * 2000)], "stream": True}, "prompt too long"),
        ({"top_p": 1.5}, "top_p: Input should be less"),
        ({"extra_body": {"guided_choice": ["1", "2"]}}, "guided_choice is not supported"),
        ({"extra_body": {"min_tokens": 5}}, "min_tokens is not supported"),
    ],
)
def test_a_bad_request_gets_its_reason(client, options, said):
    with pytest.raises(openai.BadRequestError, match=said):
        client.chat.completions.create(**{"model": "any", "messages": [turn(INLINE)]} | options)


def test_web_pages_and_other_machines_are_kept_out(client, cli):
    url = f"{client.base_url}chat/completions"
    assert httpx2.post(url, json={"messages": [turn(INLINE)]}, headers={"Host": "example.com"}).status_code == 403
    assert httpx2.post(url, content="{}", headers={"Content-Type": "text/plain"}).status_code == 415
    assert "Set GPRO_SERVER_API_KEY" in cli("serve", "--host", "0.0.0.0").err


def test_with_a_key_only_its_holders_are_answered(student):
    async def statuses():
        async with TestClient(TestServer(chat_app(gpro_data.load(student), "secret"))) as http:
            return [
                (await http.get("/v1/models", headers={"Authorization": f"Bearer {key}"})).status
                for key in ("secret", "guess")
            ]

    assert asyncio.run(statuses()) == [200, 401]


def test_a_client_that_hangs_up_mid_upload_leaves_no_traceback(student, caplog):
    async def hang_up():
        app, handled = chat_app(gpro_data.load(student), None), asyncio.Event()

        @web.middleware
        async def watch(request, handler):
            writer.close()
            try:
                return await handler(request)
            finally:
                handled.set()

        app.middlewares.insert(0, watch)
        runner = web.AppRunner(app)  # As `serve` runs it. A TestServer would cancel the handler instead.
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        _, writer = await asyncio.open_connection(*runner.addresses[0])
        headers = b"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: 999"
        writer.write(b"POST /v1/chat/completions HTTP/1.1\r\n" + headers + b"\r\n\r\n{")
        await asyncio.wait_for(handled.wait(), 60)
        await runner.cleanup()

    asyncio.run(hang_up())
    assert "Traceback" not in caplog.text
