"""MathVision's own rule, as `evaluation/evaluate.py` and `utils.py` in mathllm/MATH-V apply it.

It is stricter than the grader, and odd in places: "8 kg" is not 8, and 2\\frac{1}{2} is 1. Do not improve it. A
score under this name must compare with the published ones.
"""

import math
import re

from ..grading.expressions import parse_expression

_ANNOUNCEMENTS = ("final answer is", "answer is", "correct answer is", "answer should be")
# Each is replaced once throughout the text, in this order.
_RESPELLINGS = (
    *((gap, "") for gap in (" ", r"\,")),
    ("∞", r"\infty"),
    (r"+\infty", r"\infty"),
    ("\\\\", "\\"),
    *((markup, "") for markup in ("\n", r"\text", r"\mbox", r"\left", r"\right", r"^{\circ}", r"^\circ")),
    *((unit, "") for unit in ("{m}^3", "m^3", "{units}", "units", "{km}", "km", r"\!")),
    ("\\\\", "\\"),
    *((sign, "") for sign in (r"\$", "$", r"\%")),
    ("bmatrix", "pmatrix"),
    ("tfrac", "frac"),
    ("dfrac", "frac"),
    ("{.", "{0."),
)
# Of all that our formula parser takes: what the authors' takes too, what it refuses, and what it passes over.
_FORMULA = re.compile(r"(?:[\d.+\-*/:^!(){}\[\] ]|\\(?:[dt]?frac|sqrt|pi|times|cdot|div|binom|sin|cos|tan))+")
_REFUSED = re.compile(r"\\sqrt ?[^{\[ ]|frac\{\w*\}\w|\^ ?[-+]|\*\*")
_PASSED_OVER = re.compile(r"(?<=\d)(?:\.(?![\d(\[{]).*|['~_]|\\q?quad|\\\\)\Z", re.DOTALL)
_OUR_SYMBOLS = {r"\sqrt": "√", r"\pi": "π", r"\times": "*", r"\cdot": "*", r"\div": "/", ":": "/"}
_OUR_SYMBOLS |= {r"\dfrac": r"\frac", r"\tfrac": r"\frac", r"\sin": " sin ", r"\cos": " cos ", r"\tan": " tan "}


def answer_in(response: str) -> str:
    """In lower case, without spaces."""
    text = _passage(response.strip()).lower().replace("{}", "")
    if boxed := re.search(r"oxed\{(.*)\}", text, re.DOTALL):  # Up to the last brace of the whole passage.
        text = boxed[1]
    if closed := re.match(r"([^{}]*)\}", text):
        text = closed[1]
    text = re.split(r"=|\\approx", text)[-1]
    for written, respelt in _RESPELLINGS:
        text = text.replace(written, respelt)
    text = re.sub(r"\\sqrt([^{])", r"\\sqrt{\1}", "0" * text.startswith(".") + text)
    if "sqrt" in text:
        text = re.sub(r"\\frac([^{])([^{]?)", lambda m: rf"\frac{{{m[1]}}}" + (m[2] and f"{{{m[2]}}}"), text)
    text = re.sub(r"\A(-?\d+)/(-?\d+)\Z", r"\\frac{\1}{\2}", text)
    text = re.sub(r"\{([a-e])\}", r"\1", re.sub(r"\(([a-e])\)", r"\1", text))
    return text.rstrip(".").lstrip(":").strip()


def _passage(text: str) -> str:
    for letter in "ABCDE":
        ends, starts = (f" {letter}.", f" ({letter})."), (f"{letter}\n", f"({letter})\n", f"({letter}) {letter}\n")
        if text.endswith(ends) or text.startswith(starts):
            return letter
    if _is_float(closing := text.rpartition("is ")[2].rstrip(".")):
        return closing
    if "oxed{" in text:
        return text if text.count("oxed{") == 1 else r"\boxed{" + text.rpartition("oxed{")[2]
    for announcement in (f"{the} {words}" for words in _ANNOUNCEMENTS for the in ("the", "The")):
        if announcement in text:
            text = re.split(r"\n|\. ", text.rpartition(announcement)[2].strip())[0].strip()
    return text


def _is_float(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def is_same(given: str, gold: str) -> bool:
    """The same text, or the same values to two decimals. The gold keeps its spaces and units."""
    gold = gold.lower().strip()
    if not given or not gold:
        return False
    return given == gold or ((values := _values(given)) == _values(gold) and None not in values)


def _values(text: str) -> list[str | float | None]:
    if text[0] + text[-1] in ("()", "[]") and "," in text:
        parts = text[1:-1].split(",")
        return [text[0], *(part if "infty" in part or part in ("a", "-a") else _value(part) for part in parts)]
    return [_value(text)]


def _before_stray_bracket(text: str) -> str:
    """The authors' parser stops there. So a box can still be read when more braces follow it."""
    depth = 0
    for bracket in re.finditer(r"[({\[]|([)}\]])", text):
        if (depth := depth + (-1 if bracket[1] else 1)) < 0:
            return text[: bracket.start()]
    return text


def _value(text: str) -> float | None:
    text = re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", _before_stray_bracket(text).replace("$", "")).strip()
    share = 100 if text.endswith(r"\%") else 1
    text = _PASSED_OVER.sub("", text.removesuffix(r"\%"))
    if not _FORMULA.fullmatch(text) or _REFUSED.search(text):
        return None
    for symbol, ours in _OUR_SYMBOLS.items():
        text = text.replace(symbol, ours)
    expression = parse_expression(re.sub(r"(?<=\d) ?(?=\\frac)", "*", text))
    if expression is None or (value := expression.value()) is None:
        return None
    try:
        return round(number, 2) if math.isfinite(number := float(value) / share) else None
    except OverflowError:
        return None
