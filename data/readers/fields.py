"""From a record with the user's own column names and cell types to a row."""

import ast
import base64
import binascii
import difflib
import json
import math
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any

from ...core.errors import GproError, RowError, UsageError
from ...core.records import Fact
from .rows import DataRow

REQUIRED = ("question", "answer", "image")
FIELDS = (*REQUIRED, "id", "choices", "category", "solution", "description", "facts")
# The first name that is present wins. Hub data sets often keep a dead path in `image`.
_USUAL_NAMES = {
    "image": ("decoded_image", "image", "images"),
    "choices": ("choices", "options"),
    "answer": ("answer", "answers"),
}
# Longer than any path, so such text can only be an encoded image.
_LONGEST_PATH = 4096
_BASE64_IMAGE = re.compile(r"data:image/[\w.+-]+;base64,|(?=iVBORw0KGg|/9j/|R0lGOD|UklGR)")

# What editors and exports leave in text without the author seeing it.
_VISIBLE = {"\r\n": "\n", "\r": "\n", "\xa0": " ", "\0": ""}
_INVISIBLE = re.compile("|".join(_VISIBLE))


def fold(name: object) -> str:
    """Column names match whatever their case and the spaces around them."""
    return " ".join(str(name).split()).casefold()


class Columns:
    """Which column holds each field. An empty name means that the data has no such column."""

    def __init__(self, renamed: Mapping[str, str]) -> None:
        for field in renamed:
            if field not in FIELDS:
                raise UsageError(f"--column has no field {field!r}. The fields are {', '.join(FIELDS)}.")
        self._renamed = dict(renamed)
        self._names = {
            field: (fold(renamed[field]),) if field in renamed else _USUAL_NAMES.get(field, (field,))
            for field in FIELDS
            if renamed.get(field) != ""
        }

    def found_in(self, header: Iterable[object]) -> int:
        """How many fields these cells name; the header is the line that names the most."""
        cells = set(map(fold, header))
        return sum(not cells.isdisjoint(names) for names in self._names.values())

    def fit(self, header: Iterable[object]) -> bool:
        try:
            self.check(header, "")
        except GproError:
            return False
        return True

    def check(self, header: Iterable[object], where: str) -> None:
        shown = [str(name) for name in header if name not in (None, "")]
        folded = [fold(name) for name in shown]
        for field, names in self._names.items():
            if any(folded.count(name) > 1 for name in names):
                raise GproError(f"{where} has two columns for the {field}. Rename one of them.")
            if (field in REQUIRED or field in self._renamed) and not set(names) & set(folded):
                close = difflib.get_close_matches(self._renamed.get(field, field), shown, n=1)
                text_only = ", or --column image= if there are no images" if field == "image" else ""
                raise GproError(
                    f"{where} has no column {self._renamed.get(field, field)!r}; it has "
                    f"{', '.join(shown[:20])[:300] or 'none'}. "
                    f"Give --column {field}={close[0] if close else 'COLUMN'}{text_only}."
                )

    def row(self, record: Mapping[str, Any]) -> DataRow:
        cells = {fold(name): value for name, value in record.items()}
        value = {
            field: next((cells[name] for name in self._names.get(field, ()) if name in cells), None) for field in FIELDS
        }
        answers = value["answer"] if isinstance(value["answer"], list) else [value["answer"]]
        return DataRow(
            question=_text(value["question"], "question"),
            answers=tuple(dict.fromkeys(filter(None, (_text(answer, "answer") for answer in answers)))),
            images=tuple(filter(None, map(_image, _items(value["image"], "image")))),
            choices=_choices(value["choices"]),
            id=_note(value["id"]),
            category=_note(value["category"]),
            solution=_note(value["solution"]),
            description=_note(value["description"]),
            facts=tuple(map(_fact, _items(value["facts"], "facts"))),
        )


def _text(value: Any, field: str) -> str:
    if isinstance(value, dict | list | bytes):
        raise RowError(f"unreadable {field}", f"expected text, found {type(value).__name__}")
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return format(Decimal(repr(value)).normalize(), "f")
    return _INVISIBLE.sub(lambda found: _VISIBLE[found[0]], str(value)).strip()


def _note(value: Any) -> str | None:
    """Optional text, where structure is kept as JSON and a list of steps becomes lines."""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        value = "\n".join(value)
    if isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False, default=str)
    return _text(value, "text") or None


def _items(value: Any, field: str) -> list[Any]:
    """A list, also from a cell that holds one as JSON or as Python prints it, or with | between items."""
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, dict | bytes):
        return [value]
    text = _text(value, field)
    if text.startswith("[") and text.endswith("]"):
        with suppress(ValueError, RecursionError):
            return list(json.loads(text, parse_float=str))
        # NumPy prints ['a' 'b'], which Python would read as the one item 'ab'.
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return list(ast.literal_eval(re.sub(r"""(?<=['"])\s+(?=['"])""", ", ", text)))
        raise RowError(f"unreadable {field}", 'write the list as JSON, such as ["a", "b"]')
    return [item.strip() for item in text.split("|")] if text else []


def _choices(value: Any) -> tuple[str, ...]:
    if isinstance(value, dict):  # Keyed by letter.
        value = [option for _, option in sorted(value.items()) if option is not None]
    choices = tuple(_text(choice, "choices") for choice in _items(value, "choices"))
    if len(choices) == 1:
        raise RowError("unreadable choices", f"one option only; put | between options: {choices[0][:80]}")
    return choices


def _fact(value: Any) -> Fact:
    if isinstance(value, dict):
        fact = Fact(_text(value.get("question"), "facts"), _text(value.get("answer"), "facts"))
        if all(fact):
            return fact
    raise RowError("unreadable facts", 'each must be {"question": ..., "answer": ...}')


def _image(value: Any) -> str | bytes:
    if isinstance(value, dict):  # As the datasets library stores an image.
        value = value.get("bytes") or value.get("path") or value
    if isinstance(value, bytes):
        return value
    text = _text(value, "image")
    start = _BASE64_IMAGE.match(text)
    if (start is not None and "." not in text[start.end() :]) or len(text) > _LONGEST_PATH:
        try:
            return base64.b64decode(text[start.end() if start else 0 :])
        except (binascii.Error, ValueError) as error:
            raise RowError("broken image", "its base64 text is cut short") from error
    if re.match(r"https?://", text):
        raise RowError("image is a URL", "download it and give its path")
    return text.replace("\\", "/")
