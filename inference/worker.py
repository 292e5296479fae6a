"""One process of a `WorkerPool`: it holds the model on one device, and talks to the pool over stdin and stdout.

The pool sends a `Load`, or a `Run` and then lists of tasks, of which the last is empty. The worker ends each of the
two with `Done` or `Failed`.
"""

import logging
import os
import pickle
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from queue import SimpleQueue
from typing import IO, Any

from ..core.errors import GproError
from ..models.catalog import ModelSpec
from ..models.loader import ModelLoader
from .tasks import Answer, Skip, Task, without_images

PACKAGE_LOG = logging.getLogger(__name__.partition(".")[0])


@dataclass(frozen=True)
class Load:
    spec: ModelSpec
    route_shares: tuple[tuple[float, ...], ...] | None


@dataclass(frozen=True)
class Took:
    """It has started on this many more of the tasks that it was sent."""

    count: int


@dataclass(frozen=True)
class Delivered:
    results: Sequence[Answer | Skip]
    finished: int


@dataclass(frozen=True)
class Logged:
    level: int
    text: str


@dataclass(frozen=True)
class Done:
    pass


@dataclass(frozen=True)
class Failed:
    """`trace` is given for a bug, and not for an error that the user can put right."""

    message: str
    trace: str | None = None


Report = Took | Delivered | Logged | Done | Failed


def send(pipe: IO[bytes], message: object) -> None:
    with suppress(BrokenPipeError):  # Whoever reads from the other process notices that it has gone.
        pipe.write(pickle.dumps(message))
        pipe.flush()


def received(pipe: IO[bytes]) -> Iterator[Any]:
    """Until the other process closes the pipe or dies, which may be in the middle of a message."""
    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            yield pickle.load(pipe)


class _Forwarder(logging.Handler):
    def __init__(self, report: Callable[[Report], None]) -> None:
        super().__init__()
        self._report = report

    def emit(self, record: logging.LogRecord) -> None:
        self._report(Logged(record.levelno, record.getMessage()))


def main() -> None:
    replies, turn = os.fdopen(os.dup(sys.stdout.fileno()), "wb"), threading.Lock()
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # A library or the user's grader may print.
    inbox: SimpleQueue[Any] = SimpleQueue()

    def report(message: Report) -> None:
        with turn:
            send(replies, message)

    def listen() -> None:
        try:
            for message in received(sys.stdin.buffer):
                inbox.put(message)
        finally:
            os._exit(1)  # The pipe closes with the pool's process, even at kill -9.

    threading.Thread(target=listen, daemon=True).start()
    PACKAGE_LOG.addHandler(_Forwarder(report))
    try:
        _follow_orders(inbox, report)
    except GproError as error:
        report(Failed(str(error)))
    except Exception as error:
        report(Failed(repr(error), traceback.format_exc()))
    os._exit(1)


def _follow_orders(inbox: SimpleQueue[Any], report: Callable[[Report], None]) -> None:
    from .local import LocalBackend

    def tasks() -> Iterator[Task]:
        while chunk := inbox.get():
            report(Took(len(chunk)))
            yield from chunk

    def deliver(results: Sequence[Answer | Skip], finished: int) -> None:
        report(Delivered(without_images(results), finished))

    loader, backend = ModelLoader(), None
    while True:
        if isinstance(order := inbox.get(), Load):
            backend = None  # Frees the memory before it is needed again.
            PACKAGE_LOG.setLevel(logging.WARNING)  # The pool says once what is being loaded.
            backend = LocalBackend(order.spec, loader, order.route_shares)
            PACKAGE_LOG.setLevel(logging.INFO)
        elif backend is not None:
            backend.work(order, tasks(), deliver)
        report(Done())
