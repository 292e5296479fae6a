"""Printing results. Text from data and models is never read as markup or as terminal control codes."""

import dataclasses
import json
import math
import sys
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any, TextIO

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..core.console import spell_controls

MAX_ROWS_SHOWN = 1000


class TextOnlyStream:
    """Stands in for stdout, so that no `print` can send the terminal a control code."""

    def __init__(self, stream: TextIO) -> None:
        # By this name rich finds the real stream, and keeps its colours. What it prints goes through `as_text`.
        self.rich_proxied_file = stream

    def write(self, text: str) -> int:
        self.rich_proxied_file.write(spell_controls(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.rich_proxied_file, name)


def as_text(value: object) -> Text:
    return Text(spell_controls(str(value)))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], left: int = 1) -> None:
    """The first `left` columns hold text, and the rest numbers."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for place, name in enumerate(header):
        table.add_column(as_text(name), justify="left" if place < left else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(as_text, row))
    # In a pipe nothing is wrapped, so that other tools see one line per row.
    console = Console(width=None if sys.stdout.isatty() else 100_000)
    console.print(table)
    console.print()


def print_result(names: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    shown = [["NULL" if value is None else value for value in row] for row in rows[:MAX_ROWS_SHOWN]]
    print_table(names, shown, left=len(names))
    if len(rows) > len(shown):
        print(f"{len(shown):,} of {len(rows):,} rows are shown. --json prints them all.")


def _jsonable(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return _jsonable(vars(value))
    if isinstance(value, dict):
        return {str(name): _jsonable(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_jsonable, value))
    if isinstance(value, float | Decimal):
        return float(value) if math.isfinite(value) else None
    return value


def print_json(value: Any) -> None:
    print(json.dumps(_jsonable(value), indent=2, default=str))
