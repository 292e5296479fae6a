"""Whether a response is right, by the grader or by a benchmark's own rule. `docs/evaluation.md` gives each rule."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from string import ascii_uppercase

from ..core.records import Reply
from ..grading import Grade, grade
from ..grading.markup import plain, tidy
from ..grading.quantities import as_quantity
from ..grading.sentences import MAX_PASSAGE
from ..grading.statements import Form, find_statements


@dataclass(frozen=True)
class Key:
    """What a rule needs to know of an item. `kind` and `precision` are the benchmark's own."""

    answers: tuple[str, ...]
    choices: tuple[str, ...] = ()
    kind: str = ""
    precision: int | None = None


Rule = Callable[[Reply, Key, str], bool]

_TAIL = 20_000  # Characters. An answer is never further from the end.
_LONE_LETTER = re.compile(r"(?: ([A-E])| \(([A-E])\))\.\Z|\A(?:([A-E])|\(([A-E])\)(?: \4)?)\n")
_CLOSING_NUMBER = re.compile(r"(?:\A|is )\s*([-+]?(?:\d+\.?\d*|\.\d+))\.*\Z")
_ANNOUNCED = re.compile(r"[Tt]he (?:(?:final |correct )?answer is|answer should be)\s*")
_IGNORED = re.compile(r"\s|[°%$]|\^\{?\\circ\}?|units|km|m\^\{?3\}?")


def _graded(reply: Reply, key: Key, question: str, answers: tuple[str, ...] | None = None) -> Grade:
    return grade(reply.text, answers or key.answers, choices=key.choices, question=question, truncated=reply.truncated)


def _number(text: str | None) -> float | None:
    """As written: 50% is 50, as it is to each benchmark."""
    quantity = as_quantity(plain(tidy(text[:MAX_PASSAGE]))) if text else None
    try:
        value = None if quantity is None or quantity.value is None else float(quantity.value)
    except OverflowError:
        return None
    return value if value is not None and math.isfinite(value) else None


def _last_stated(reply: Reply, forms: tuple[Form, ...]) -> str | None:
    groups = find_statements(tidy(reply.text[-_TAIL:]), complete_only=reply.truncated)
    return next((each.text for group in groups for each in group[::-1] if each.form in forms), None)


def by_grader(reply: Reply, key: Key, question: str) -> bool:
    return _graded(reply, key, question).correct


def _mathvision_answer(reply: Reply) -> str:
    text = reply.text.strip()[-_TAIL:]
    if not reply.truncated and (found := _LONE_LETTER.search(text) or _CLOSING_NUMBER.search(text)):
        return next(filter(None, found.groups()))
    if (marked := _last_stated(reply, (Form.BOX,)) or _last_stated(reply, (Form.TAG,))) is not None:
        return marked
    if reply.truncated:
        return ""
    before, *after = _ANNOUNCED.split(text)
    return re.split(r"\n|\. ", after[-1])[0] if after else before


def mathvision(reply: Reply, key: Key, question: str) -> bool:
    def value_of(text: str) -> str:
        return re.split("[=≈]", plain(tidy(text[-MAX_PASSAGE:])))[-1].strip()

    def spelling(text: str) -> str:
        return re.sub(r"^[({]([a-e])[)}]$", r"\1", _IGNORED.sub("", text.lower()))

    def numbers(text: str) -> list[float | None]:
        parts = text[1:-1].split(",") if text[:1] + text[-1:] in ("()", "[]") and "," in text else [text]
        return [None if (number := _number(part)) is None else round(number, 2) for part in parts]

    given, gold = value_of(_mathvision_answer(reply)), key.answers[0]
    options = dict(zip(ascii_uppercase, key.choices, strict=False))
    return bool(spelling(given)) and any(
        spelling(given) == spelling(right) or (None not in numbers(given) and numbers(given) == numbers(right))
        for right in map(value_of, filter(None, (gold, options.get(gold))))
    )


def _edit_distance(first: str, second: str) -> int:
    row = list(range(len(second) + 1))
    for down, ours in enumerate(first, 1):
        above, row = row, [down]
        for across, theirs in enumerate(second):
            row.append(min(above[across + 1] + 1, row[-1] + 1, above[across] + (ours != theirs)))
    return row[-1]


def mathvista(reply: Reply, key: Key, question: str) -> bool:
    gold, graded = key.answers[0], _graded(reply, key, question)
    if key.choices:
        options = zip(ascii_uppercase, key.choices, strict=False)
        picked = [option for letter, option in options if _graded(reply, key, question, (letter,))]
        if picked or not (extracted := graded.extracted or ("" if reply.truncated else reply.text)):
            return gold in picked
        return gold == min(key.choices, key=lambda option: _edit_distance(extracted[:MAX_PASSAGE], option))
    if key.kind not in ("integer", "float"):
        return graded.correct
    if (number := _number(graded.extracted)) is None:
        return False
    return (int(number) if key.kind == "integer" else round(number, key.precision)) == float(gold)


def dynamath(reply: Reply, key: Key, question: str) -> bool:
    gold, graded = key.answers[0], _graded(reply, key, question)
    if key.kind == "float":
        given, right = _number(graded.extracted), _number(gold)
        return given is not None and right is not None and abs(given - right) <= 0.001
    if key.kind == "multiple choice":
        return graded.correct
    stated = _last_stated(reply, tuple(Form)) or ("" if reply.truncated else reply.text)
    return gold in stated or gold in plain(stated[:MAX_PASSAGE])
