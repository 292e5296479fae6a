"""`serve`: a checkpoint behind an OpenAI-compatible endpoint, since other servers have no GPR layer."""

import asyncio
import json
import secrets
import socket
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from aiohttp import web
from pydantic import ValidationError

from ..core.environment import read_environment
from ..core.errors import GproError, RowError, UsageError
from ..core.hashing import derive_seed
from ..core.layout import PathLike
from ..core.records import Message, Reply
from ..core.settings import first_problem
from ..inference.local import BatchSize
from ..models.assistant import Assistant, load, reply_of
from ..models.generation import decode
from ..remote.chat import Json
from ..remote.endpoints import is_loopback
from .protocol import ChatRequest

MAX_REQUEST_BYTES = 64 << 20
_BATCH = 32


@dataclass(frozen=True)
class _Job:
    message: Message
    temperature: float
    cap: int
    seed: int
    done: asyncio.Future[tuple[Reply, int] | RowError]


class _Batcher:
    """Requests that arrive while the model is busy, and ask for the same settings, are decoded together."""

    def __init__(self, assistant: Assistant) -> None:
        self._assistant, self._size = assistant, BatchSize(_BATCH)
        self._waiting: list[_Job] = []
        self._model = asyncio.Lock()

    async def answer(self, jobs: Sequence[_Job]) -> list[tuple[Reply, int] | RowError]:
        """Each job's reply and the length of its prompt."""
        self._waiting += jobs
        async with self._model:
            while pending := [job for job in jobs if not job.done.done()]:
                settings = (pending[0].temperature, pending[0].cap)
                batch = [job for job in self._waiting if (job.temperature, job.cap) == settings][:_BATCH]
                self._waiting = [job for job in self._waiting if job not in batch]
                try:
                    for job, result in zip(batch, await asyncio.to_thread(self._run, batch), strict=True):
                        job.done.set_result(result)
                except Exception as error:
                    for job in batch:
                        job.done.set_exception(error)
        return [job.done.result() for job in jobs]

    def _run(self, jobs: Sequence[_Job]) -> list[tuple[Reply, int] | RowError]:
        too_large = RowError("out of memory", "send fewer images, or lower max_tokens")
        return [result for _, results in self._size.run(self._decode, jobs) for result in results or [too_large]]

    def _decode(self, jobs: Sequence[_Job]) -> list[tuple[Reply, int] | RowError]:
        policy, ask = (
            self._assistant.policy,
            self._assistant.settings.model_copy(update={"max_new_tokens": jobs[0].cap}),
        )
        read = policy.reader.read([job.message for job in jobs], ask)
        usable = [(each, job.seed) for each, job in zip(read, jobs, strict=True) if not isinstance(each, RowError)]
        contexts, seeds = [context for context, _ in usable], [seed for _, seed in usable]
        options = {"temperature": jobs[0].temperature, "max_new_tokens": jobs[0].cap}
        completions = iter(decode(policy, contexts, seeds, **options) if usable else ())  # type: ignore[arg-type]
        return [
            each if isinstance(each, RowError) else (reply_of(policy, next(completions)), each.length) for each in read
        ]


def _error(status: int, message: str) -> web.Response:
    error = {"message": message, "type": "invalid_request_error", "param": None, "code": None}
    return web.json_response({"error": error}, status=status)


def _stopped(reply: Reply, stops: Sequence[str]) -> Reply:
    places = [reply.text.index(stop) for stop in stops if stop in reply.text]
    return replace(reply, text=reply.text[: min(places)], finish_reason="stop") if places else reply


def chat_app(assistant: Assistant, key: str | None) -> web.Application:
    """Without a `key`, it answers only requests addressed to this machine by name."""
    name, batcher = Path(assistant.name).name, _Batcher(assistant)

    @web.middleware
    async def guard(
        request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        if key is None and not is_loopback(request.url.host or ""):  # A web page could point its own name here.
            return _error(403, "Address this server as 127.0.0.1 or localhost.")
        given = request.headers.get("Authorization", "").encode(errors="replace")
        if key is not None and not secrets.compare_digest(given, f"Bearer {key}".encode()):
            return _error(401, "Wrong API key.")
        try:
            return await handler(request)
        except web.HTTPException as error:
            return _error(error.status, error.text or error.reason)
        except ValidationError as error:
            return _error(400, first_problem(error))
        except RowError as error:
            return _error(400, str(error))

    started = int(time.time())  # By this, a client can see that the weights may have changed.

    async def models(request: web.Request) -> web.Response:
        listed = {"id": name, "object": "model", "created": started, "owned_by": "gpro-data"}
        return web.json_response({"object": "list", "data": [listed]})

    async def complete(request: web.Request) -> web.Response:
        if request.content_type != "application/json":  # A web page can send no such request unasked.
            return _error(415, "Send Content-Type: application/json.")
        try:
            asked = ChatRequest.model_validate_json(await request.read())
        except (ConnectionError, web.RequestPayloadError):  # The client hung up, or its encoding is broken.
            return _error(400, "The request's body did not arrive whole.")
        message, temperature = await asyncio.to_thread(asked.conversation), asked.temperature or 0
        cap = asked.max_completion_tokens or asked.max_tokens or assistant.settings.max_new_tokens
        # Routes may be sampled too, so a greedy request gets a fixed seed, and with it the same answer each time.
        seed = asked.seed if asked.seed is not None else secrets.randbits(60) if temperature else 0
        future = asyncio.get_running_loop().create_future
        jobs = [_Job(message, temperature, cap, derive_seed(seed, n), future()) for n in range(asked.n or 1)]
        replies, prompt_tokens = [], 0
        for result in await batcher.answer(jobs):
            if isinstance(result, RowError):
                raise result
            replies.append(_stopped(result[0], asked.stops))
            prompt_tokens = result[1]
        return _response(asked, name, replies, prompt_tokens)

    app = web.Application(middlewares=[guard], client_max_size=MAX_REQUEST_BYTES)
    app.add_routes([web.get("/v1/models", models), web.post("/v1/chat/completions", complete)])
    return app


def _response(asked: ChatRequest, name: str, replies: Sequence[Reply], prompt_tokens: int) -> web.Response:
    tokens = sum(reply.tokens or 0 for reply in replies)
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": tokens, "total_tokens": prompt_tokens + tokens}
    head: Json = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": name}
    choices = [
        {
            "index": index,
            "finish_reason": reply.finish_reason,
            "delta" if asked.stream else "message": {"role": "assistant", "content": reply.text},
            "route_counts": reply.route_counts,
        }
        for index, reply in enumerate(replies)
    ]
    if not asked.stream:
        return web.json_response(head | {"object": "chat.completion", "choices": choices, "usage": usage})
    chunks: list[Json] = [{"choices": [choice]} for choice in choices]
    if asked.stream_options and asked.stream_options.include_usage:
        chunks.append({"choices": [], "usage": usage})
    events = [*(json.dumps(head | {"object": "chat.completion.chunk"} | chunk) for chunk in chunks), "[DONE]"]
    return web.Response(text="".join(f"data: {event}\n\n" for event in events), content_type="text/event-stream")


def serve(
    model: PathLike,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    slow_paths: bool | None = None,
    workspace: PathLike | None = None,
) -> None:
    """Until Ctrl-C or SIGTERM. Port 0 takes a free one. The address is printed once the model is ready."""
    secret = read_environment().server_api_key
    if secret is None and not is_loopback(host):
        raise UsageError("Set GPRO_SERVER_API_KEY to serve other machines; clients then send it as their API key.")
    try:  # Before the weights load, which can take minutes.
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise GproError(
            f"Cannot listen on {host} port {port} ({error.strerror}). Choose another with --port."
        ) from error
    with listener:
        assistant = load(model, slow_paths=slow_paths, workspace=workspace)
        app = chat_app(assistant, secret.get_secret_value().strip() if secret else None)
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/v1"
        web.run_app(app, sock=listener, access_log=None, print=lambda *_: print(f"Serving at {url}", flush=True))
