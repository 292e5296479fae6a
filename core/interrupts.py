"""Stopping long jobs at a point where nothing is lost."""

import logging
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from .errors import GproError

log = logging.getLogger(__name__)


class Interrupted(GproError):
    def __init__(self) -> None:
        super().__init__("Stopped; the work so far is saved. Run the same command to go on.")


@contextmanager
def stop_requests(on_request: Callable[[], None] = lambda: None) -> Iterator[threading.Event]:
    """The first Ctrl-C or SIGTERM sets the event, for the job to save and stop. A second stops at once."""
    requested = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield requested
        return

    def handle(number: int, frame: object) -> None:
        # Schedulers and launchers may each pass on the same SIGTERM, so only Ctrl-C can insist.
        if not requested.is_set():
            requested.set()
            on_request()
            log.info("Stopping once the work in hand is saved. Ctrl-C stops at once.")
        elif number == signal.SIGINT:
            raise KeyboardInterrupt

    previous = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield requested
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
