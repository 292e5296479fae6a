"""The one client for served students and teachers, with the one retry layer."""

import asyncio
import email.utils
import json
import logging
import random
import re
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Self, TypeVar

import httpx2
import openai
from tenacity import AsyncRetrying, RetryCallState, retry_if_exception_type

from ..core.errors import GproError, RowError, first_line
from .chat import ChatReply, Json
from .endpoints import Endpoint, host_of

log = logging.getLogger(__name__)

T = TypeVar("T")
# Wraps each sending of a request, retries included, so that it can be paid for.
Meter = Callable[[], AbstractAsyncContextManager[None]]

OUT_OF_MONEY = {
    "insufficient_quota",
    "credit_balance_exhausted",
    "organization_spend_limit_exceeded",
    "project_spend_limit_exceeded",
    "organization_usage_limit_exceeded",
}
_REFUSAL = re.compile(
    r"(?i)unsupported|not supported|not support|unexpected|unknown|unrecogni[sz]ed|not permitted|must be (?:1|one)\b"
    r"|only (?:one|1|n ?= ?1)\b|cannot be greater|invalid value"
)


@dataclass(frozen=True)
class Patience:
    attempts: int = 5  # For one request that a server keeps failing.
    first_delay: float = 0.5
    longest_delay: float = 30.0
    outage_seconds: float = 600.0  # With no reply at all, once there has been one.
    timeout_seconds: float = 600.0


class Rejected(RowError):
    """The server will not take this request, and would not the next time either."""


class GaveUp(RowError):
    """The request kept failing, but may work another day."""


class NoSuchModel(GproError):
    pass


class Stopping(Exception):
    """The job is ending, so the request was not sent."""


class _TryAgain(Exception):
    def __init__(self, why: str, *, counts: bool) -> None:
        super().__init__(why)
        self.counts = counts  # False when the trouble was not this request's.


@dataclass
class _Server:
    api: openai.AsyncOpenAI
    host: str
    busy: int = 0
    failures: int = 0
    resting_until: float = 0.0
    refused: set[str] = field(default_factory=set)  # Optional parameters that it does not take.


class ChatClient:
    """Sends each request to the least busy server that is up. Use it as an async context manager."""

    def __init__(self, endpoint: Endpoint, patience: Patience | None = None) -> None:
        self._endpoint, self._patience = endpoint, patience or Patience()
        self._servers = [_Server(self._api(url), host_of(url)) for url in endpoint.urls]
        self._last_reply: float | None = None
        self._started = time.monotonic()
        self.stopping = False

    def _api(self, url: str) -> openai.AsyncOpenAI:
        # Given no key, the SDK would take OPENAI_API_KEY; it also adds the account's ids from the environment.
        private = (
            {} if self._endpoint.is_openai else dict.fromkeys(("OpenAI-Organization", "OpenAI-Project"), openai.omit)
        )
        return openai.AsyncOpenAI(
            base_url=url,
            api_key=self._endpoint.key or "none",
            default_headers=private,  # type: ignore[arg-type]
            max_retries=0,
            timeout=openai.Timeout(self._patience.timeout_seconds, connect=10),
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        for server in self._servers:
            await server.api.close()

    async def complete(self, body: Json, optional: Mapping[str, Json], meter: Meter | None = None) -> ChatReply:
        """Raises Rejected or GaveUp for this request alone, and GproError when no request can succeed.

        `optional` names the parameters that a server may refuse, each with those to send in its place.
        """

        async def post(server: _Server) -> ChatReply:
            sent = dict(body)
            for name, replacement in optional.items():
                if name in server.refused and sent.pop(name, None) is not None:
                    sent |= replacement
            try:
                async with meter() if meter else nullcontext():
                    # Raw, because the SDK's typed call walks every nested value, which costs more than the request.
                    content = await server.api.post("/chat/completions", body=sent, cast_to=bytes)
                    return ChatReply.model_validate(json.loads(content))
            except openai.APIStatusError as error:
                if refused := _refused_parameters(error, sent.keys() & optional.keys()):
                    server.refused |= refused
                    raise _TryAgain("a parameter was refused", counts=False) from None
                raise

        return await self._with_retries(post)

    async def call(self, request: Callable[[openai.AsyncOpenAI], Awaitable[T]]) -> T:
        """Any other call of the API, under the same retries."""
        return await self._with_retries(lambda server: request(server.api))

    async def _with_retries(self, request: Callable[[_Server], Awaitable[T]]) -> T:
        strikes = 0

        def out_of_attempts(state: RetryCallState) -> bool:
            nonlocal strikes
            error = state.outcome.exception() if state.outcome else None
            strikes += isinstance(error, _TryAgain) and error.counts
            return strikes >= self._patience.attempts

        retrying = AsyncRetrying(
            retry=retry_if_exception_type(_TryAgain),
            stop=out_of_attempts,
            wait=lambda state: self._delay(state.attempt_number) * random.random(),
            sleep=self.sleep,
            reraise=True,
        )
        try:
            return await retrying(self._attempt, request)
        except _TryAgain as error:
            raise GaveUp("server error", str(error)) from error

    def _delay(self, failures: int) -> float:
        return float(min(self._patience.longest_delay, self._patience.first_delay * 2 ** min(failures - 1, 20)))

    async def sleep(self, seconds: float) -> None:
        """In short naps, so that a long pause does not hold up stopping."""
        until = time.monotonic() + seconds
        while not self.stopping and (left := until - time.monotonic()) > 0:
            await asyncio.sleep(min(left, 0.2))

    async def _free_server(self) -> _Server:
        while not self.stopping:
            now = time.monotonic()
            if ready := [server for server in self._servers if server.resting_until <= now]:
                return min(ready, key=lambda server: server.busy)
            await self.sleep(min(server.resting_until for server in self._servers) - now)
        raise Stopping

    async def _attempt(self, request: Callable[[_Server], Awaitable[T]]) -> T:
        server = await self._free_server()
        server.busy += 1
        try:
            reply = await request(server)
        except openai.APIStatusError as error:
            raise self._meaning_of(error, server) from None
        except openai.APIConnectionError as error:
            is_down = never_arrived(error)
            why = self._endpoint.redact(first_line(error.__cause__ or error))
            raise self._trouble(server, why, counts=not is_down, rest=None if is_down else 0) from None
        except ValueError:
            raise self._trouble(server, "its reply is not in the API's format", counts=True, rest=0) from None
        finally:
            server.busy -= 1
        server.failures, self._last_reply = 0, time.monotonic()
        return reply

    def _meaning_of(self, error: openai.APIStatusError, server: _Server) -> Exception:
        status, body = error.status_code, error.body
        said = body.get("message") or body.get("detail") or body if isinstance(body, dict) else body
        said = " ".join(self._endpoint.redact(str(said)).split())[:300]
        if status == 402 or OUT_OF_MONEY & {error.code, error.type}:
            return GproError(f"The account at {server.host} is out of quota. Add credit, then run the command again.")
        if status in (401, 403):
            return GproError(f"{server.host} refused the key (HTTP {status}). Check {self._endpoint.key_variable}.")
        if status in (404, 405) or error.code == "model_not_found":
            return NoSuchModel(f"{server.host} has no such model or path. Check the model's name and the URL ({said})")
        if status in (429, 502, 503):
            return self._trouble(server, f"HTTP {status}: {said}", counts=status != 429, rest=_retry_after(error))
        if status >= 500 or status in (408, 409):
            return self._trouble(server, f"HTTP {status}: {said}", counts=True, rest=0)
        self._last_reply = time.monotonic()
        return Rejected("rejected request", said)

    def _trouble(self, server: _Server, why: str, *, counts: bool, rest: float | None) -> Exception:
        """Rest the server for all workers: for `rest` seconds, or if that is None, longer at each failure."""
        now = time.monotonic()
        if server.resting_until <= now:  # Requests that fail together are one failure.
            server.failures += 1
            if rest is None and server.failures == 1:
                log.info("%s is not taking requests (%s). It will be tried again.", server.host, why)
        if rest is None:
            rest = self._delay(server.failures) if server.resting_until <= now else 0
        server.resting_until = max(server.resting_until, now + rest)

        never_reached = self._last_reply is None and not why.startswith("HTTP") and not counts
        silent_for = now - (self._last_reply or self._started)
        if (never_reached and all(each.failures >= 3 for each in self._servers)) or (
            silent_for > self._patience.outage_seconds and server.failures >= self._patience.attempts
        ):
            return GproError(f"No answer from {self._endpoint.hosts}. Check that it is up, then run again ({why})")
        return _TryAgain(why, counts=counts)


def never_arrived(error: openai.APIConnectionError) -> bool:
    """No connection was made, as opposed to one that broke with the request perhaps received."""
    return isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout)


def _refused_parameters(error: openai.APIStatusError, sent: set[str]) -> set[str]:
    """Those that the error is about. A context overflow also mentions max_tokens, but does not refuse it."""
    said = str(error.body).replace("json_schema", "response_format").replace("n_cmpl", "n")
    if error.status_code not in (400, 422, 500, 501) or not _REFUSAL.search(said):
        return set()
    return {name for name in sent if re.search(rf"(?<![\w\\]){name}\b", said)}


def _retry_after(error: openai.APIStatusError) -> float | None:
    headers = error.response.headers
    for name, scale in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        try:
            return min(float(headers[name]) * scale, 3600)
        except (KeyError, ValueError):
            continue
    date = email.utils.parsedate_tz(headers.get("retry-after", ""))
    return None if date is None else min(email.utils.mktime_tz(date) - time.time(), 3600)
