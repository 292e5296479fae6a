"""Keeping a bounded number of requests in flight."""

import asyncio
import gc
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from ..core.errors import GproError, RowError
from ..core.interrupts import Interrupted, stop_requests
from .client import ChatClient, GaveUp, Rejected, Stopping

T = TypeVar("T")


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
