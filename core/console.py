"""Talking to the user on stderr: messages, progress with the time left, and questions before money is spent.

Text from files, servers and models never acts on the terminal that shows it.
"""

import logging
import re
import time
from collections.abc import Iterator
from datetime import timedelta
from types import TracebackType
from typing import Self

from rich.console import Console, ConsoleOptions, RenderableType
from rich.progress import BarColumn, TextColumn
from rich.progress import Progress as Bar
from rich.segment import Segment

from .errors import GproError

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

LOG_EVERY_SECONDS = 20.0


def spell_controls(text: str, form: str = "\\x{:02x}") -> str:
    """Each control character but tab and newline is spelt out as its code, in the given `form`."""
    return _CONTROL.sub(lambda found: form.format(ord(found[0])), text)


class _TextConsole(Console):
    """Sends the terminal only its own colours and cursor moves, never a code that was inside some text."""

    def render(self, renderable: RenderableType, options: ConsoleOptions | None = None) -> Iterator[Segment]:
        for segment in super().render(renderable, options):
            yield segment if segment.control else segment._replace(text=spell_controls(segment.text))


stderr = _TextConsole(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


class MessageHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        stderr.print(("Warning: " if record.levelno >= logging.WARNING else "") + self.format(record))


class Progress:
    """Counts work towards `total`. Work `done` by earlier runs does not count towards the rate.

    The time left is reckoned from the first result on. The wait for that one is no guide: a whole batch of images is
    encoded before it.
    """

    def __init__(self, label: str, total: int | None, *, unit: str = "rows", done: int = 0) -> None:
        self._label, self._total, self._unit = label, total, unit
        self._done = self._done_before = self._done_when_logged = done
        self._started = self._logged = time.monotonic()
        self._first_result: tuple[float, int] | None = None  # When it came, and how much was done by then.
        self._note = ""
        self._bar = Bar(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=16),
            TextColumn("{task.fields[state]}", markup=False),
            console=stderr,
            transient=True,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task(label, total=total, completed=done, state="")

    def __enter__(self) -> Self:
        if stderr.is_interactive:
            self._bar.start()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if stderr.is_interactive:
            self._bar.stop()
        if self._done != self._done_when_logged:
            self._log()

    def advance(self, count: int = 1, note: str = "") -> None:
        self._done += count
        self._note = note
        if count and self._first_result is None:
            self._first_result = time.monotonic(), self._done
        if stderr.is_interactive:
            self._bar.update(self._task, completed=self._done, state=self._state())
        elif time.monotonic() - self._logged >= LOG_EVERY_SECONDS:
            self._log()

    def _log(self) -> None:
        self._logged, self._done_when_logged = time.monotonic(), self._done
        stderr.print(f"{self._label}: {self._state()}")

    def _state(self) -> str:
        now = time.monotonic()
        count = f"{self._done:,}" if self._total is None else f"{self._done:,}/{self._total:,}"
        since, before = self._first_result or (now, self._done)
        if self._total is not None and before < self._done < self._total:
            rate = (self._done - before) / max(now - since, 1e-6)
            clock = f"{timedelta(seconds=round((self._total - self._done) / rate))} left"
        else:
            rate = (self._done - self._done_before) / max(now - self._started, 1e-6)
            clock = f"{timedelta(seconds=round(now - self._started))} taken"
        speed = f"{rate:,.0f}/s" if rate >= 100 else f"{rate:.3g}/s" if rate else "starting"
        return ", ".join(filter(None, [f"{count} {self._unit}", speed, clock, self._note]))


def require_consent(question: str) -> None:
    stderr.print(f"{question} [y/N] ", end="")
    try:
        answer = input()
    except (EOFError, OSError):
        stderr.print()
        raise GproError("Nobody is here to answer, so nothing was sent. Add --yes to agree.") from None
    if answer.strip().lower() not in ("y", "yes"):
        raise GproError("Nothing was sent.")
