"""From a file's records to its rows, with what only the whole file can show: how it counts, and what it shares."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import islice
from string import ascii_uppercase
from typing import Any

from ...core.errors import RowError
from .cells import as_text, fold
from .fields import Columns
from .rows import DataRow, Positioned, picks_an_option

# Each call goes through the data again. A record comes with its position, and may be the error that reading it gave.
Records = Callable[[], Iterable[tuple[int, Any]]]

# Records need not all have the same keys, so the columns are those of this many first records.
_RECORDS_CHECKED = 1000
_SMALL_NUMBER = re.compile(r"(\d\d?)(?:\.0+)?")
_ROW_NAME = re.compile(r"[\w-]{1,64}")
# Evidence that is this many times rarer than its opposite is taken for slips of the pen.
_SLIPS = 10


def rows_of(records: Records, columns: Columns, where: str) -> Iterator[Positioned]:
    """Each further question of one record takes a position of its own, so those after it move down."""
    _check_columns(records, columns, where)
    file, further = _WholeFile(records, columns), 0
    for position, record in records():
        rows = _rows_in(record, columns)
        for turn, row in enumerate(rows):
            if isinstance(row, DataRow):
                row = file.with_letter(file.with_shared_image(row, record))
            if isinstance(row, DataRow) and len(rows) > 1:
                row = replace(row, id=f"{row.id or position}#{turn + 1}")
            yield position + further + turn, row
        further += len(rows) - 1


def _check_columns(records: Records, columns: Columns, where: str) -> None:
    names: dict[str, Any] = {}  # Each with a cell that is filled, if there is one.
    for number, (_, record) in enumerate(islice(records(), _RECORDS_CHECKED)):
        if isinstance(record, dict):
            if number == 0 and columns.fit(record):
                return
            names |= {name: cell for name, cell in record.items() if names.get(name) is None}
    if names:
        columns.check(names, where)


def _rows_in(record: Any, columns: Columns) -> list[DataRow | RowError]:
    if isinstance(record, dict):
        return columns.rows(record)
    return [record if isinstance(record, RowError) else RowError("not a JSON object")]


def _number_in(row: DataRow) -> int | None:
    """The gold, if it could be the index of an option."""
    found = _SMALL_NUMBER.fullmatch(row.answers[0]) if row.choices and len(row.answers) == 1 else None
    return int(found[1]) if found and int(found[1]) <= len(row.choices) <= len(ascii_uppercase) else None


def _index_of(record: dict[str, Any]) -> str | None:
    with suppress(RowError):
        return next((as_text(cell, "index") for name, cell in record.items() if fold(name) == "index"), None)
    return None


def _row_named_by(row: DataRow) -> str | None:
    image = row.images[0] if len(row.images) == 1 else None
    return image if isinstance(image, str) and _ROW_NAME.fullmatch(image) else None


class _WholeFile:
    """The file is read again only when a row needs it."""

    def __init__(self, records: Records, columns: Columns) -> None:
        self._records, self._columns = records, columns

    def with_shared_image(self, row: DataRow, record: dict[str, Any]) -> DataRow:
        """VLMEvalKit stores an image once. Other rows have that row's `index` in its place."""
        if (name := _row_named_by(row)) and _index_of(record) and name in self._shared_images:
            return replace(row, images=self._shared_images[name], layouts=(*row.layouts, "images by row index"))
        return row

    def with_letter(self, row: DataRow) -> DataRow | RowError:
        if (number := _number_in(row)) is None or not self._first_indices:
            return row
        if len(self._first_indices) > 1:
            return RowError(
                "ambiguous answer index" if row.answers[0] in row.choices else "answer is not an option",
                "the answers look like indices, but the file does not show whether they count from 0 or from 1; "
                "write each as the option's letter",
            )
        (first,) = self._first_indices
        if not 0 <= number - first < len(row.choices):
            return RowError("answer is not an option", f"there is no index {number}, counting from {first}")
        layouts = (*row.layouts, f"answer index from {first}")
        return replace(row, answers=(ascii_uppercase[number - first],), layouts=layouts)

    def _rows(self) -> Iterator[tuple[Any, DataRow]]:
        for _, record in self._records():
            yield from ((record, row) for row in _rows_in(record, self._columns) if isinstance(row, DataRow))

    @cached_property
    def _shared_images(self) -> dict[str | None, tuple[str | bytes, ...]]:
        wanted = {_row_named_by(row) for _, row in self._rows()} - {None}
        return {
            index: row.images
            for record, row in self._rows()
            if (index := _index_of(record)) in wanted and row.images and not _row_named_by(row)
        }

    @cached_property
    def _first_indices(self) -> tuple[int, ...]:
        """What the golds may count from. Empty if they are the options' own text."""
        seen: Counter[str] = Counter()
        for _, row in self._rows():
            if row.choices and row.answers:
                seen["with options"] += 1
                if (number := _number_in(row)) is None:
                    seen["only text"] += row.answers[0].isdecimal() and row.answers[0] in row.choices
                    continue
                seen["only index"] += not picks_an_option(row.answers[0], row.choices)
                seen["from 0"] += number == 0
                seen["from 1"] += number == len(row.choices)
        if _SLIPS * seen["only index"] < seen["with options"] or seen["only index"] <= _SLIPS * seen["only text"]:
            return ()
        if seen["from 0"] > _SLIPS * seen["from 1"]:
            return (0,)
        return (1,) if seen["from 1"] > _SLIPS * seen["from 0"] else (0, 1)
