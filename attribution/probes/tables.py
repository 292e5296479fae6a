"""The labelled values in an image's text, and which of them a question needs."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ...core.records import Question
from ...grading.words import words
from .wording import needs_every_value
from .working import numbers_in

# Stands for text that OCR is not sure of.
UNREADABLE = "\N{REPLACEMENT CHARACTER}"

_NAMES_A_COLUMN = re.compile(r"^[^\W\d]|[^\W\d]{3}|^(?:19|20)\d\d\b")
_STATEMENT_END = re.compile(r"[\n;]|[.,](?=\s|$)")
_STATEMENT = re.compile(r"""(?:.*: )?[\W_]*(?:and )?([^:=]{1,40}?)["']?(?: is|:| =) (\W?\d[\d.,]*(?: ?[^\s\d]+)?)\W*""")


class Cell(NamedTuple):
    """`column` is empty if the row has one value. `heading` says what the rows' labels are."""

    row: str
    text: str
    column: str = ""
    heading: str = ""

    @property
    def name(self) -> str:
        row = self.row if _has_letters(self.row) else f"{self.heading} {self.row}".strip()
        return f"{row} under {self.column}" if self.column else row

    @property
    def numbers(self) -> list[str]:
        return numbers_in(self.text)

    def __str__(self) -> str:
        return f"{self.name} is {self.text}"


def cells_in(text: str) -> list[Cell]:
    """From a table with | or tabs between its cells, or else from statements such as "Pear: 3" and "Pear is 3"."""
    lines = [re.split(r"[|\t]", re.sub(r"^\|(.*)\|$", r"\1", line.strip())) for line in text.splitlines()]
    lines = [[cell.strip() for cell in line] for line in lines if len(line) > 1 and "".join(line).strip("-: ")]
    if not lines:
        found = map(_STATEMENT.fullmatch, _STATEMENT_END.split(text))
        cells = [Cell(statement[1], statement[2].rstrip("}")) for statement in found if statement]
        return cells if len(cells) == len({cell.row for cell in cells}) > 1 else []
    width = Counter(map(len, lines)).most_common(1)[0][0]
    rows = [line for line in lines if len(line) == width]
    header = [""] * width
    if width > 2 or not re.search(r"\d", rows[0][1]):
        header = [_label(cell) for cell in rows.pop(0)]
        if not all(map(_NAMES_A_COLUMN.search, header[1:])):  # Its columns have no names.
            return []
    return [
        Cell(_label(row[0]), text, column if width > 2 else "", header[0])
        for row in rows
        for column, text in zip(header[1:], row[1:], strict=True)
        if re.search(rf"[\d{UNREADABLE}]", text)
    ]


def _has_letters(text: str) -> bool:
    return any(map(str.isalpha, text))


def _label(text: str) -> str:
    """Without what OCR makes of an icon or a tick beside it."""
    return " ".join(word for word in text.split() if any(map(str.isalnum, word)))


def needed_cells(cells: Sequence[Cell], question: Question, gold: str, given: str) -> list[Cell]:
    """Those that the question names. If it asks for a row, those of the gold and of the answer `given`. Else all."""
    rows, columns = {cell.row for cell in cells}, {cell.column for cell in cells}
    chosen = set() if needs_every_value(question.text) else named(rows, question.text)
    if not chosen and any(map(_has_letters, named(rows, gold))):
        chosen = named(rows, f"{gold} ; {given}")
    if not chosen and (numbers_in(gold) or question.choices):  # Any other answer, such as a colour, is not in a table.
        chosen = rows
    wanted = named(columns, question.text) or columns
    return [cell for cell in cells if cell.row in chosen and cell.column in wanted]


def named(labels: set[str], text: str) -> set[str]:
    """Longest first, so that "green bell pepper" does not also name "pepper"."""
    left, named = f" {' '.join(words(text))} ", set()
    for label in sorted(labels, key=lambda label: (-len(label), label)):
        if words(label) and (spelled := f" {' '.join(words(label))} ") in left:
            named.add(label)
            left = left.replace(spelled, " ; ")
    return named
