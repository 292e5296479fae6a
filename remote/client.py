"""The one client for served students, teachers and judges: its retries, and the workers that keep it busy."""

import asyncio
import email.utils
import gc
import json
import logging
import random
import re
import sys
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self, TypeVar

from tenacity import AsyncRetrying, RetryCallState, retry_if_exception_type

from ..core.errors import GproError, RowError
from ..core.interrupts import Interrupted, stop_requests
from .chat import ChatReply, Json
from .endpoints import Endpoint, host_of
from .transport import ConnectionLost, ErrorReply, Garbled, NotConnected, Transport

if TYPE_CHECKING:
    from openai import AsyncOpenAI

log = logging.getLogger(__name__)

T = TypeVar("T")


# Wraps each try of a request, so that it can be paid for.
Meter = Callable[[], AbstractAsyncContextManager[None]]

_REFUSAL = re.compile(
    r"(?i)unsupported|not support|unexpected|unknown|unrecogni[sz]ed|not permitted|must be (?:1|one)\b"
    r"|only (?:one|1|n ?= ?1)\b|cannot be greater|invalid value|not enabled|is deprecated"
)
# Servers' own words for a parameter.
_OTHER_NAMES = {"json_schema": "response_format", "n_cmpl": "n", "Multiple candidates": "n", "candidateCount": "n"}
_LONGEST_RETRY_AFTER = 3600.0
_PAUSE_WORTH_TELLING = 10.0


@dataclass(frozen=True)
class RetryPolicy:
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


class NotFound(NoSuchModel):
    """HTTP 404. In a call about a stored batch or file, it is that which is missing."""


class Stopping(Exception):
    """The job is ending, so the request was not sent."""


class _TryAgain(Exception):
    def __init__(self, why: str, *, counts: bool) -> None:
        super().__init__(why)
        self.counts = counts  # False when the trouble was not this request's.


@dataclass
class _Server:
    transport: Transport
    host: str
    busy: int = 0
    failures: int = 0
    garbled: int = 0  # Those of its failures that were a garbled reply.
    resting_until: float = 0.0
    refused: set[str] = field(default_factory=set)  # Optional parameters that it does not take.

    def is_ready(self, now: float) -> bool:
        """A garbled reply may be billed, so after one the server gets a single request at a time."""
        return self.resting_until <= now and not (self.garbled and self.busy)


class ChatClient:
    """Keeps at most `concurrency` requests in flight, each at the least busy server that is up."""

    def __init__(self, endpoint: Endpoint, concurrency: int) -> None:
        self._endpoint, self._retries = endpoint, RetryPolicy()
        self.concurrency, self._slots = concurrency, asyncio.Semaphore(concurrency)
        timeout = endpoint.timeout_seconds or self._retries.timeout_seconds
        _allow_open_files(concurrency)
        self._servers = [_Server(Transport(url, endpoint, timeout), host_of(url)) for url in endpoint.urls]
        self._ever_connected = False
        self._last_reply = time.monotonic()
        self.stopping = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        for server in self._servers:
            await server.transport.close()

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
                    return _parsed(await server.transport.chat(sent))
            except ErrorReply as error:
                if refused := _refused_parameters(error, sent.keys() & optional.keys()):
                    server.refused |= refused
                    raise _TryAgain("a parameter was refused", counts=False) from None
                raise

        return await self._with_retries(post)

    async def call(self, request: Callable[["AsyncOpenAI"], Awaitable[T]]) -> T:
        """Any other call of the API, under the same retries."""
        return await self._with_retries(lambda server: server.transport.sdk(request))

    async def sleep(self, seconds: float) -> None:
        """In short naps, so that a long pause does not hold up stopping."""
        until = time.monotonic() + seconds
        while not self.stopping and (left := until - time.monotonic()) > 0:
            await asyncio.sleep(min(left, 0.2))

    async def _with_retries(self, request: Callable[[_Server], Awaitable[T]]) -> T:
        try:  # Outside the retry layer, which costs more CPU than sending a request does.
            return await self._attempt(request)
        except _TryAgain as error:
            first_failure, strikes = [error], 0

        async def attempt() -> T:
            if first_failure:
                raise first_failure.pop()
            return await self._attempt(request)

        def out_of_attempts(state: RetryCallState) -> bool:
            nonlocal strikes
            error = state.outcome.exception() if state.outcome else None
            strikes += isinstance(error, _TryAgain) and error.counts
            return strikes >= self._retries.attempts

        retrying = AsyncRetrying(
            retry=retry_if_exception_type(_TryAgain),
            stop=out_of_attempts,
            wait=lambda state: self._delay(state.attempt_number) * random.random(),
            sleep=self.sleep,
            reraise=True,
        )
        try:
            return await retrying(attempt)
        except _TryAgain as error:
            raise GaveUp("server error", str(error)) from error

    def _delay(self, failures: int) -> float:
        return float(min(self._retries.longest_delay, self._retries.first_delay * 2 ** min(failures - 1, 20)))

    async def _free_server(self) -> _Server:
        while not self.stopping:
            now = time.monotonic()
            if ready := [server for server in self._servers if server.is_ready(now)]:
                return min(ready, key=lambda server: server.busy)
            await self.sleep(max(min(server.resting_until for server in self._servers) - now, 0.02))
        raise Stopping

    async def _attempt(self, request: Callable[[_Server], Awaitable[T]]) -> T:
        async with self._slots:
            server = await self._free_server()
            server.busy += 1
            try:
                reply = await request(server)
            except NotConnected as error:
                raise self._trouble(server, str(error), counts=False, rest=None) from None
            except Garbled as error:
                self._ever_connected = True
                raise self._garbled(server, str(error)) from None
            except ConnectionLost as error:
                self._ever_connected = True
                raise self._trouble(server, str(error), counts=True, rest=self._rest_if_others_can_work()) from None
            except ErrorReply as error:
                self._ever_connected = True
                raise self._meaning_of(error, server) from None
            finally:
                server.busy -= 1
        server.failures = server.garbled = 0
        self._last_reply, self._ever_connected = time.monotonic(), True
        return reply

    def _garbled(self, server: _Server, why: str) -> Exception:
        server.garbled += server.resting_until <= time.monotonic()
        # More than one request's attempts, so that no single row can stop the run.
        if all(each.garbled > self._retries.attempts for each in self._servers):
            return GproError(
                f"{self._endpoint.hosts} does not answer as an OpenAI-compatible server: {why}. "
                "Check the URL, and any gateway or proxy on the way, then run again."
            )
        return self._trouble(server, why, counts=True, rest=None)

    def _rest_if_others_can_work(self) -> float | None:
        """A broken server fails fast, so it would always be the least busy and draw every retry."""
        return None if len(self._servers) > 1 else 0

    def _meaning_of(self, error: ErrorReply, server: _Server) -> Exception:
        status, said = error.status, self._endpoint.redact(str(error))[:300]
        if error.is_out_of_money:
            return GproError(f"The account at {server.host} is out of quota. Add credit, then run the command again.")
        if status in (401, 403):
            return GproError(f"{server.host} refused the key (HTTP {status}). Check {self._endpoint.key_variable}.")
        if status == 407:
            return GproError("The proxy asks for a login (HTTP 407). Check the user name and password in its URL.")
        if status < 400 or status in (404, 405) or "model_not_found" in error.codes:
            kind = NotFound if status == 404 else NoSuchModel
            return kind(f"{server.host} has no such model or path. Check the name and the URL ({status} {said})")
        if status in (429, 502, 503) and not error.is_too_large:
            return self._trouble(server, f"HTTP {status}: {said}", counts=status != 429, rest=_retry_after(error))
        if status >= 500 or status in (408, 409):
            return self._trouble(server, f"HTTP {status}: {said}", counts=True, rest=self._rest_if_others_can_work())
        self._last_reply = time.monotonic()
        return Rejected("rejected request", said)

    def _trouble(self, server: _Server, why: str, *, counts: bool, rest: float | None) -> Exception:
        """Rest the server for all workers: for `rest` seconds, or if that is None, longer at each failure."""
        now, why = time.monotonic(), self._endpoint.redact(why)
        if rest is not None and now + rest >= max(now, server.resting_until) + _PAUSE_WORTH_TELLING:
            until = time.strftime("%H:%M:%S", time.localtime(time.time() + rest))
            log.warning(
                "%s asks for a pause, so it gets no request for %d s, until %s (%s)", server.host, rest, until, why
            )
        if server.resting_until <= now:  # Requests that fail together are one failure.
            server.failures += 1
            if rest is None and server.failures == 1 and (self._ever_connected or len(self._servers) > 1):
                log.info("%s is not taking requests (%s). It will be tried again.", server.host, why)
            rest = self._delay(server.failures) if rest is None else rest
        server.resting_until = max(server.resting_until, now + (rest or 0))

        is_silent = now - self._last_reply > self._retries.outage_seconds
        if (is_silent or not self._ever_connected) and all(each.failures >= 3 for each in self._servers):
            return GproError(f"No answer from {self._endpoint.hosts}. Check that it is up, then run again ({why})")
        return _TryAgain(why, counts=counts)


def _allow_open_files(connections: int) -> None:
    """The usual soft limit is 1,024, and each request in flight needs one."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < (wanted := 2 * connections + 256):  # No limit is given as -1.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))


def _parsed(content: bytes) -> ChatReply:
    try:
        return ChatReply.model_validate(json.loads(content))
    except (ValueError, RecursionError):
        raise Garbled("its reply is not a chat completion") from None


def _refused_parameters(error: ErrorReply, sent: set[str]) -> set[str]:
    """Those that the error is about. A context overflow also mentions max_tokens, but does not refuse it."""
    if error.status not in (400, 422, 500, 501):
        return set()
    said = f"{error} {error.parameter}"
    for other_name, name in _OTHER_NAMES.items():
        said = said.replace(other_name, name)
    named = {name for name in sent if re.search(rf"(?<![\w\\]){name}\b", said)}
    if "cannot both be specified" in said:  # Claude takes either one, and only the temperature can ask for greedy.
        return named - {"temperature"}
    return named if _REFUSAL.search(said) else set()


def _retry_after(error: ErrorReply) -> float | None:
    for name, scale in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        with suppress(KeyError, ValueError):
            return min(float(error.headers[name]) * scale, _LONGEST_RETRY_AFTER)
    date = email.utils.parsedate_tz(error.headers.get("retry-after", ""))
    return None if date is None else min(email.utils.mktime_tz(date) - time.time(), _LONGEST_RETRY_AFTER)


def work_through(client: ChatClient, items: Iterable[T], work: Callable[[T], Awaitable[None]]) -> None:
    """Do `work` on each item. After an error or a signal, requests in flight finish first: they are paid for."""
    remaining = iter(items)
    errors: list[Exception] = []

    async def worker() -> None:
        try:
            with suppress(Stopping):
                while not client.stopping and (item := next(remaining, None)) is not None:
                    await work(item)
        except Exception as error:
            client.stopping = True
            errors.append(error)

    async def run_workers() -> None:
        async with client:
            # More workers than slots, so that a request is always ready when a slot comes free.
            await asyncio.gather(*(worker() for _ in range(2 * client.concurrency - 1)))

    # On a thread of its own, since a notebook already runs a loop on this one.
    loop = asyncio.new_event_loop()
    task = loop.create_task(run_workers())
    with (
        stop_requests(on_request=lambda: setattr(client, "stopping", True)) as stop,
        ThreadPoolExecutor(1) as pool,
    ):
        gc.freeze()  # A full collection would walk every imported module while all requests wait.
        finished = pool.submit(loop.run_until_complete, task)
        try:
            finished.result()
        finally:
            loop.call_soon_threadsafe(task.cancel)
            pool.shutdown()
            loop.close()
            gc.unfreeze()
    if errors:
        raise errors[0]
    if stop.is_set():
        raise Interrupted


class FailureStreak:
    """Tells a bad row from a bad setting or a broken server, which fail row after row."""

    LIMIT = 100

    def __init__(self) -> None:
        self._length = 0
        self._given_up, self._last_given_up = 0, ""

    def clear(self) -> None:
        self._length = 0

    def add(self, error: RowError) -> None:
        if isinstance(error, GaveUp):
            self._given_up, self._last_given_up = self._given_up + 1, str(error)
        self._length += isinstance(error, GaveUp | Rejected)
        if self._length >= self.LIMIT:
            raise GproError(f"{self.LIMIT} requests in a row failed. Check the server and the settings ({error})")

    def check_none_gave_up(self) -> None:
        if self._given_up:
            raise GproError(f"{self._given_up:,} rows are left undone. Run again to retry them ({self._last_given_up})")
