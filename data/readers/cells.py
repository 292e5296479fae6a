"""One cell of the user's data, whatever its type, as text, a list or an image."""

import ast
import base64
import binascii
import json
import math
import re
from contextlib import suppress
from decimal import Decimal
from typing import Any

from ...core.errors import RowError

# Longer than any path, so such text can only be an encoded image.
_LONGEST_PATH = 4096
# A data URL, or the first bytes of a PNG, JPEG, GIF, WEBP, TIFF or AVIF file.
_BASE64_IMAGE = re.compile(r"data:image/[\w.+-]+;base64,|(?=iVBORw0KGg|/9j/|R0lGOD|UklGR|SUkqA|TU0AK|AAAA..Z0eXB)")

# What editors and exports leave in text without the author seeing it.
_VISIBLE = {"\r\n": "\n", "\r": "\n", "\xa0": " ", "\0": ""}
_INVISIBLE = re.compile("|".join(_VISIBLE))


def fold(name: object) -> str:
    """Column names match whatever their case and the spaces around them."""
    return " ".join(str(name).split()).casefold()


def is_filled(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip() not in ("", "[]")
    if isinstance(value, dict):
        return any(map(is_filled, value.values()))
    return value is not None and value != [] and not (isinstance(value, float) and math.isnan(value))


def as_text(value: Any, field: str) -> str:
    if isinstance(value, RowError):  # A spreadsheet's cell that cannot be read matters only if it is used.
        raise value
    if isinstance(value, dict | list | bytes):
        raise RowError(f"unreadable {field}", f"expected text, found {type(value).__name__}")
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return format(Decimal(repr(value)).normalize(), "f")
    return _INVISIBLE.sub(lambda found: _VISIBLE[found[0]], str(value)).strip()


def as_note(value: Any) -> str | None:
    """Optional text, where structure is kept as JSON and a list of steps becomes lines."""
    if value is None:
        return None
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        value = "\n".join(value)
    if isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False, default=str)
    return as_text(value, "text") or None


def as_list(value: Any, field: str) -> list[Any]:
    """A list, also from a cell that holds one as JSON or as Python prints it, or with | between items."""
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, dict | bytes):
        return [value]
    text = as_text(value, field)
    if text.startswith("[") and text.endswith("]"):
        with suppress(ValueError, RecursionError):
            return list(json.loads(text, parse_float=str))
        # NumPy prints ['a' 'b'], which Python would read as the one item 'ab'.
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return list(ast.literal_eval(re.sub(r"""(?<=['"}])\s+(?=['"]|\{['"])""", ", ", text)))
        raise RowError(f"unreadable {field}", 'write the list as JSON, such as ["a", "b"]')
    return [item.strip() for item in text.split("|")] if text else []


def as_choices(value: Any) -> tuple[str, ...]:
    if isinstance(value, dict):  # Keyed by letter.
        value = [option for _, option in sorted(value.items()) if option is not None]
    choices = tuple(as_text(choice, "choices") for choice in as_list(value, "choices"))
    if len(choices) == 1:
        raise RowError("unreadable choices", f"one option only; put | between options: {choices[0][:80]}")
    return choices


def as_images(value: Any) -> tuple[str | bytes, ...]:
    """Each one's path, or its file's bytes."""
    return tuple(filter(None, map(_image, as_list(value, "image"))))


def _image(value: Any) -> str | bytes:
    if isinstance(value, dict):  # As the datasets library, Qwen's tools or OpenAI's protocol hold an image.
        value = next(filter(None, map(value.get, ("bytes", "path", "image", "url"))), value)
    if isinstance(value, bytes):
        return value
    text = as_text(value, "image")
    start = _BASE64_IMAGE.match(text)
    if (start is not None and "." not in text[start.end() :]) or len(text) > _LONGEST_PATH:
        try:
            return base64.b64decode(text[start.end() if start else 0 :])
        except (binascii.Error, ValueError) as error:
            raise RowError("broken image", "its base64 text is cut short") from error
    if re.match(r"https?://", text):
        raise RowError("image is a URL", "download it and give its path")
    return text.removeprefix("file://").replace("\\", "/")
