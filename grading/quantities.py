"""Find the numbers in a passage, with their units, and compare them at a fitting precision."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import lru_cache

from .expressions import Real, close, parse_expression
from .numerals import with_digits
from .units import Unit, read_unit
from .words import FILLER, words

_NUMERAL = r"(?:[1-9][0-9]{0,2}(?:,[0-9]{3})+(?![0-9])|[0-9]+)(?:\.[0-9]+)?|(?<![\w.])\.[0-9]+"
_FORMULA = re.compile(
    rf"""(?: (?:{_NUMERAL}) (?:[eE][-+]?[0-9]{{1,3}}(?![0-9]))?
           | \.?\\overline | \\frac | \\binom | √\ ?\[[0-9]\] | [-+*/^(){{}}π√∞]
           | (?<=[0-9]) (?: : | \ x\ ) (?=[0-9])                        # 3:1 and 3 x 4
           | (?<=[-+*/^({{√])[ ] | [ ](?=[-+*/^)}}{{π√]|\\frac)         # a space, but only beside an operator
        )+""",
    re.VERBOSE,
)
_HAS_VALUE = re.compile("[0-9π∞]")
_DECIMAL = re.compile(r"[-+]? ?[0-9,]*(?:\.([0-9]+))?")
_NOT_A_VALUE = re.compile(
    rf"""(?:{_NUMERAL})-(?:{_NUMERAL})      # a range
       | (?:[01]?[0-9]|2[0-4]):[0-5][0-9]   # a time of day
       | [0-9]+(?:[:/][0-9]+){{2,}}         # a date, or a ratio of three terms""",
    re.VERBOSE,
)
_UNWORKED = re.compile(r"[-(]*[0-9.,]+(?:[ ()]*[-+*x][ ()]*[0-9.,]+)+\)*")
_PART_OF_NAME = re.compile(r"(?:(?<![a-z]{4})[A-Za-zα-ω]|[_∠#\\^/])$")
_BEFORE_SIGN = re.compile(r"(?:^|\b(?:is|was|are|were|be|of)|[=≈:为是]) ?$")
_AFTER_VARIABLE = re.compile(r"\b[A-Za-z] ?$|\b(?:sin|cos|tan|log|ln) $")
_VARIABLE_FOLLOWS = re.compile(r"(?!st\b|nd\b|rd\b|th\b)[A-Za-zα-ω]| (?:sin|cos|tan|log|ln)\b| [b-z]$")
_ALGEBRA_FOLLOWS = re.compile(r" ?[-+*/^] ?[a-z]\b")
_PERCENT = re.compile(r" ?(?:%|per ?cent\b|percentage points?\b)", re.IGNORECASE)
_SCALES = {
    "thousand": 10**3,
    "million": 10**6,
    "billion": 10**9,
    "trillion": 10**12,
    "万": 10**4,
    "亿": 10**8,
}
_SCALES |= {"k": 10**3, "M": 10**6, "bn": 10**9}
_SCALE = re.compile(r" ?((?ai:thousand|million|billion|trillion))s?\b| ?([万亿])|(k|M|bn)\b")
_APPROXIMATELY = re.compile(r"(?i)(?:about|around|approximately|approx\.?|roughly|约|[≈=£€¥]|) ?")
_LABEL = re.compile(r"(?:st|nd|rd|th)\b|(?: [A-Za-z.]{2,}(?:/[a-z]+)?(?:\^\{?[23]\}?)?){1,3}| ?[一-鿿]{1,3}|")
_SIGNS_OF_A_PHRASE = frozenset(words("or and to not no am pm than more less over under plus"))


@dataclass(frozen=True, slots=True)
class Quantity:
    """A number as written. `value` is None for one that cannot be evaluated, such as a range or a time."""

    numeral: str
    value: Real | None
    start: int
    end: int
    scale: Fraction = Fraction(1)  # 1/100 after a percent sign, 10**6 after "million"
    unit: Unit | None = None
    label: frozenset[str] = frozenset()  # what is counted, where that is no known unit

    @property
    def decimals(self) -> int | None:
        """Digits after the point; None for a fraction or formula, which is exact."""
        match = _DECIMAL.fullmatch(self.numeral)
        return len(match[1] or "") if match else None

    @property
    def significant_digits(self) -> int:
        return len(re.sub("[^0-9]", "", self.numeral).lstrip("0"))

    @property
    def unworked(self) -> bool:
        """True for "5 + 7": the grader must not do the student's sum."""
        return _UNWORKED.fullmatch(self.numeral) is not None


def find_quantities(text: str) -> list[Quantity]:
    """Every number in a plain passage, but for those inside names and algebra."""
    found: list[Quantity] = []
    for match in _FORMULA.finditer(text):
        if (found and match.end() <= found[-1].end) or not _HAS_VALUE.search(match[0]):
            continue
        quantity = _read_quantity(text, *_trim(text, max(match.start(), found[-1].end if found else 0), match.end()))
        if quantity and found and (whole := _join_compound(text, found[-1], quantity)):
            found[-1] = whole
        elif quantity:
            found.append(quantity)
    return found


@lru_cache(maxsize=4096)
def as_quantity(text: str) -> Quantity | None:
    """The quantity that makes up all of a plain text, such as "about 12 cm" or "three apples"."""
    text = with_digits(text)
    found = find_quantities(text)
    if len(found) == 1 and found[0].value is not None:
        quantity = found[0]
        rest = text[quantity.end :]
        if (
            _APPROXIMATELY.fullmatch(text[: quantity.start])
            and _LABEL.fullmatch(rest)
            and _SIGNS_OF_A_PHRASE.isdisjoint(words(rest))
        ):
            return quantity
    # Functions and factorials are not looked for in prose, but may be a whole answer.
    expression = parse_expression(text)
    if expression and re.search("[a-z!|]", text) and _HAS_VALUE.search(text):
        value = expression.value()
        return None if value is None else Quantity(text, value, 0, len(text))
    return None


def same_quantity(given: Quantity, gold: Quantity, places: int | None = None) -> bool:
    """Whether `given` states `gold`. `places` is the precision that the question asks for."""
    if given.value is None or gold.value is None or (given.unworked and gold.decimals is not None):
        return False
    if given.label and gold.label and given.label.isdisjoint(gold.label):
        return False
    try:
        return any(_agree(given, given.value * factor, gold, places) for factor in _conversions(given, gold))
    except OverflowError:
        return False


def restates(first: Quantity, second: Quantity) -> bool:
    """Whether two quantities are one answer put two ways, as in "3/14, or about 0.21"."""
    if same_quantity(first, second) or same_quantity(second, first):
        return True
    return any(
        exact.decimals is None and bool(rounded.decimals) and same_quantity(exact, rounded, rounded.decimals)
        for exact, rounded in ((first, second), (second, first))
    )


def _conversions(given: Quantity, gold: Quantity) -> Iterator[Real]:
    """The factors that may bring `given` into the gold's terms."""
    factor = Fraction(1)
    if given.unit and gold.unit:
        dimensions = {given.unit.dimension, gold.unit.dimension}
        if len(dimensions) == 1 and given.unit.power == gold.unit.power:
            factor = given.unit.size / gold.unit.size
        elif dimensions == {"angle", "radians"}:
            yield math.pi / 180 if given.unit.dimension == "angle" else 180 / math.pi
            return
        elif dimensions not in ({"angle", "celsius"}, {"angle", "fahrenheit"}):
            return
    elif given.unit and given.unit.dimension == "angle" and "π" in gold.numeral:
        yield math.pi / 180
    elif gold.unit and gold.unit.dimension == "angle" and "π" in given.numeral:
        yield 180 / math.pi
    yield factor * given.scale / gold.scale
    if (given.scale == 1) != (gold.scale == 1):
        yield factor  # "%" and "million" are often left to the question or the chart's axis


def _agree(given: Quantity, value: Real, gold: Quantity, places: int | None) -> bool:
    assert gold.value is not None and given.value is not None
    if close(value, gold.value):
        return True
    if places is not None and (gold.decimals is None or gold.value == _rounded(gold.value, places)):
        return _rounded(value, places) == _rounded(gold.value, places)
    # With no stated precision, one side may be the other rounded, if it keeps enough digits to show it.
    digits = gold.significant_digits
    if gold.decimals and digits >= 2 and gold.decimals + digits >= 4 and _rounded(value, gold.decimals) == gold.value:
        return True
    needed = 2 if gold.decimals is None else 3
    if value and given.decimals and given.significant_digits >= needed:
        factor = value / given.value
        enough = given.decimals >= 2 or given.scale < gold.scale
        return enough and _rounded(gold.value / factor, given.decimals) == given.value
    return False


def _rounded(value: Real, places: int) -> Fraction:
    """Halves round away from zero, as at school."""
    size = Fraction(math.floor(abs(Fraction(value)) * 10**places + Fraction(1, 2)), 10**places)
    return -size if value < 0 else size


def _trim(text: str, start: int, end: int) -> tuple[int, int]:
    """Drop the dashes, spaces and unmatched brackets that belong to the prose around a formula."""
    while start < end:
        formula = text[start:end]
        unclosed = formula.count("(") + formula.count("{") - formula.count(")") - formula.count("}")
        if formula[-1] in " -+*/^({" or (unclosed < 0 and formula[-1] in ")}"):
            end -= 1
        elif formula[0] in " )}" or (unclosed > 0 and formula[0] in "({"):
            start += 1
        elif formula[0] == "(" and formula.find(")") == len(formula) - 1 and not text[start - 1 : start].isalpha():
            start, end = start + 1, end - 1
        elif formula.startswith("- ") and not (
            _BEFORE_SIGN.search(text[:start]) or _AFTER_VARIABLE.search(text[:start])
        ):
            start += 2
        else:
            break
    return start, end


def _read_quantity(text: str, start: int, end: int) -> Quantity | None:
    numeral, before = text[start:end], text[max(0, start - 8) : start]
    if not _HAS_VALUE.search(numeral) or _PART_OF_NAME.search(before):
        return None
    if (numeral[0] in "+-*/^" and _AFTER_VARIABLE.search(before)) or _ALGEBRA_FOLLOWS.match(text, end):
        return None
    scale = Fraction(1)
    if percent := _PERCENT.match(text, end):
        scale, end = Fraction(1, 100), percent.end()
    elif word := _SCALE.match(text, end):
        scale, end = Fraction(_SCALES[word[1].lower() if word[1] else word[2] or word[3]]), word.end()
    unit, end = read_unit(text, end)
    if not unit and _VARIABLE_FOLLOWS.match(text, end):
        return None
    following = _LABEL.match(text, end) if not unit and text.startswith(" ", end) else None
    label = frozenset(words(following[0]) if following else ()) - FILLER
    return Quantity(numeral, _value_of(numeral), start, end, scale, unit, label)


def _value_of(numeral: str) -> Real | None:
    if _NOT_A_VALUE.fullmatch(numeral):
        return None
    expression = parse_expression(numeral.replace(",", "").replace(":", "/").replace("x", "*"))
    return expression.value() if expression else None


def _join_compound(text: str, large: Quantity, small: Quantity) -> Quantity | None:
    """Read "2 hours and 15 minutes" or "5 ft 3 in" as one quantity, in the smaller unit."""
    if not (large.unit and small.unit and isinstance(large.value, Fraction) and isinstance(small.value, Fraction)):
        return None
    if large.unit.dimension != small.unit.dimension or text[large.end : small.start] not in (
        "",
        " ",
        " and ",
    ):
        return None
    ratio = large.unit.size / small.unit.size
    if ratio <= 1 or not 0 <= small.value < ratio or large.decimals != 0:
        return None
    return replace(small, value=large.value * ratio + small.value, start=large.start)
