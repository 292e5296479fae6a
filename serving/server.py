"""`serve`: a checkpoint behind an OpenAI-compatible endpoint, since other servers have no GPR layer."""

import asyncio
import json
import secrets
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from aiohttp import web
from pydantic import ValidationError

from ..core.environment import read_environment
from ..core.errors import GproError, RowError, UsageError
from ..core.hashing import derive_seed
from ..core.layout import PathLike, as_strings
from ..core.settings import first_problem
from ..models.assistant import Assistant, load
from ..remote.chat import Json
from ..remote.endpoints import is_loopback
from .protocol import ChatRequest
from .worker import Delta, Ending, Job, ModelWorker

MAX_REQUEST_BYTES = 64 << 20
_WORKER = web.AppKey("worker", ModelWorker)
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


class _Failed(Exception):
    """The model's thread met a bug, which it has logged."""


def _problem(status: int, message: str) -> Json:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": None}}


def _error(status: int, message: str) -> web.Response:
    return web.json_response(_problem(status, message), status=status)


def browser_origin(given: str) -> str:
    """As a browser writes it in the Origin header."""
    with suppress(ValueError):
        url = urlsplit(given.lower().removesuffix("/"))
        if url.scheme and url.hostname and not any((url.path, url.query, url.fragment, url.username, "*" in given)):
            return f"{url.scheme}://{url.netloc.removesuffix(_DEFAULT_PORTS.get(url.scheme, ''))}"
    raise UsageError(f"--allow-origin takes one site with no path, such as http://localhost:3000, and not {given!r}.")


def chat_app(assistant: Assistant, key: str | None, origins: Collection[str] = ()) -> web.Application:
    """Without a `key`, it answers only requests addressed to this machine by name. Pages of `origins` may call it."""
    name = Path(assistant.name).name

    @web.middleware
    async def guard(
        request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        if key is None and not is_loopback(request.url.host or ""):  # A web page could point its own name here.
            return _error(403, "Address this server as 127.0.0.1 or localhost.")
        if request.method == "OPTIONS":  # A browser asks first, and without the key.
            return _preflight(request, origins)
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
        except _Failed as error:
            return _error(500, str(error))

    async def let_pages_read(request: web.Request, response: web.StreamResponse) -> None:
        response.headers["Vary"] = "Origin"
        if (origin := request.headers.get("Origin", "")) in origins:
            response.headers["Access-Control-Allow-Origin"] = origin

    async def working(app: web.Application) -> AsyncIterator[None]:
        app[_WORKER] = ModelWorker(assistant)
        yield
        await asyncio.to_thread(app[_WORKER].close)

    started = int(time.time())  # By this, a client can see that the weights may have changed.

    async def models(request: web.Request) -> web.Response:
        listed = {"id": name, "object": "model", "created": started, "owned_by": "gpro-data"}
        return web.json_response({"object": "list", "data": [listed]})

    async def complete(request: web.Request) -> web.StreamResponse:
        if request.content_type != "application/json":  # A web page can send no such request unasked.
            return _error(415, "Send Content-Type: application/json.")
        try:
            asked = ChatRequest.model_validate_json(await request.read())
        except (ConnectionError, web.RequestPayloadError):  # The client hung up, or its encoding is broken.
            return _error(400, "The request's body did not arrive whole.")
        # Routes may be sampled too, so a greedy request gets a fixed seed, and with it the same answer each time.
        seed = asked.seed if asked.seed is not None else secrets.randbits(60) if asked.temperature else 0
        sent: asyncio.Queue[Delta | Exception] = asyncio.Queue()
        loop = asyncio.get_running_loop()
        job = Job(
            await asyncio.to_thread(asked.conversation),
            asked.sampling,
            asked.max_completion_tokens or asked.max_tokens or assistant.settings.max_new_tokens,
            [derive_seed(seed, n) for n in range(asked.n or 1)],
            asked.stops,
            lambda delta: loop.call_soon_threadsafe(sent.put_nowait, delta),
        )
        head: Json = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": name}
        request.app[_WORKER].submit(job)
        try:
            deltas = _deltas(sent, len(job.seeds))
            return await (_stream(request, asked, head, deltas) if asked.stream else _whole(head, deltas))
        finally:
            job.abandoned.set()

    app = web.Application(middlewares=[guard], client_max_size=MAX_REQUEST_BYTES)
    app.add_routes([web.get("/v1/models", models), web.post("/v1/chat/completions", complete)])
    app.on_response_prepare.append(let_pages_read)
    app.cleanup_ctx.append(working)
    return app


def _preflight(request: web.Request, origins: Collection[str]) -> web.Response:
    if request.headers.get("Origin") not in origins:
        return _error(403, "A web page may call this server only if --allow-origin names its site.")
    allowed = {
        "Access-Control-Allow-Methods": "GET, POST",
        "Access-Control-Allow-Headers": request.headers.get("Access-Control-Request-Headers", ""),
        "Access-Control-Allow-Private-Network": "true",
    }
    return web.Response(status=204, headers=allowed)


async def _deltas(sent: asyncio.Queue[Delta | Exception], choices: int) -> AsyncIterator[Delta]:
    while choices:
        if isinstance(delta := await sent.get(), Exception):
            raise delta if isinstance(delta, RowError) else _Failed("The model failed. The server's log says why.")
        choices -= delta.ending is not None
        yield delta


def _usage(endings: Collection[Ending]) -> Json:
    prompt, tokens = max(each.prompt_tokens for each in endings), sum(each.tokens for each in endings)
    return {"prompt_tokens": prompt, "completion_tokens": tokens, "total_tokens": prompt + tokens}


def _choice(index: int, ending: Ending | None, **content: Json) -> Json:
    ended = {"finish_reason": ending.finish_reason, "route_counts": ending.route_counts} if ending else {}
    return {"index": index, **content, "finish_reason": None} | ended


async def _whole(head: Json, deltas: AsyncIterator[Delta]) -> web.Response:
    texts: dict[int, str] = {}
    endings: dict[int, Ending] = {}
    async for delta in deltas:
        texts[delta.index] = texts.get(delta.index, "") + delta.text
        if delta.ending:
            endings[delta.index] = delta.ending
    choices = [_choice(n, endings[n], message={"role": "assistant", "content": texts[n]}) for n in sorted(texts)]
    return web.json_response(
        head | {"object": "chat.completion", "choices": choices, "usage": _usage(endings.values())}
    )


async def _stream(
    request: web.Request, asked: ChatRequest, head: Json, deltas: AsyncIterator[Delta]
) -> web.StreamResponse:
    """It begins with the first text, so that a prompt which cannot be read still gets an error status."""
    # The last header keeps nginx from holding the stream back.
    headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    response, head = web.StreamResponse(headers=headers), head | {"object": "chat.completion.chunk"}
    begun: set[int] = set()
    endings: list[Ending] = []

    async def send(event: Json | str) -> None:
        await response.prepare(request)
        await response.write(f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode())

    with suppress(ConnectionError):  # The client hung up.
        try:
            async for delta in deltas:
                role = {} if delta.index in begun else {"role": "assistant"}
                begun.add(delta.index)
                endings += [delta.ending] if delta.ending else []
                await send(
                    head | {"choices": [_choice(delta.index, delta.ending, delta=role | {"content": delta.text})]}
                )
        except (RowError, _Failed) as error:
            if not response.prepared:
                raise
            await send(_problem(500, str(error)))
            return response
        if asked.stream_options and asked.stream_options.include_usage:
            await send(head | {"choices": [], "usage": _usage(endings)})
        await send("[DONE]")
    return response


def serve(
    model: PathLike,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    allow_origins: str | Sequence[str] = (),
    slow_paths: bool | None = None,
    workspace: PathLike | None = None,
) -> None:
    """Until Ctrl-C or SIGTERM. Port 0 takes a free one. The address is printed once the model is ready.

    Web pages may call it only from `allow_origins`, such as `http://localhost:3000`.
    """
    secret, origins = read_environment().server_api_key, set(map(browser_origin, as_strings(allow_origins)))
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
        app = chat_app(assistant, secret.get_secret_value().strip() if secret else None, origins)
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/v1"
        web.run_app(
            app,
            sock=listener,
            access_log=None,
            handler_cancellation=True,  # When its client hangs up.
            print=lambda *_: print(f"Serving at {url}", flush=True),
        )
