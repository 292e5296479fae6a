"""Keeping a bounded number of requests in flight."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from ..core.interrupts import Interrupted, stop_requests
from .client import ChatClient, Stopping

T = TypeVar("T")


def work_through(
    client: ChatClient, items: Iterable[T], work: Callable[[T], Awaitable[None]], concurrency: int
) -> None:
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
            await asyncio.gather(*(worker() for _ in range(concurrency)))

    # On a thread of its own, since a notebook already runs a loop on this one.
    loop = asyncio.new_event_loop()
    task = loop.create_task(run_workers())
    with (
        stop_requests(on_request=lambda: setattr(client, "stopping", True)) as stop,
        ThreadPoolExecutor(1) as pool,
    ):
        finished = pool.submit(loop.run_until_complete, task)
        try:
            finished.result()
        finally:
            loop.call_soon_threadsafe(task.cancel)
            pool.shutdown()
            loop.close()
    if errors:
        raise errors[0]
    if stop.is_set():
        raise Interrupted
