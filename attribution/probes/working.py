"""What a response's own working shows: the numbers that it read, and the sums that it got wrong."""

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from ...grading.expressions import Real
from ...grading.markup import plain, tidy
from ...grading.quantities import find_quantities
from ...grading.sentences import SENTENCE_END

# A response of at most so many words gives an answer and no working.
_BARE_WORDS = 4

_NUMERAL = r"(?:\d{1,3}(?:,\d{3})+(?:\.\d+)?(?!\d)|\d+(?:[.:]\d+)?)"
_NUMBER, _SIGNED_NUMBER = re.compile(_NUMERAL), re.compile(rf"(?:(?<![\w-])-)?{_NUMERAL}")
_LIST = re.compile(rf"\$?{_NUMERAL}(?:, (?:and )?\$?{_NUMERAL}){{3,}}")
_ENDS_IN_A_SUM = re.compile(r"\d[^=]{0,40}(?:[-+*/×÷−]|\\times|\\div|\\cdot|\}\{)[^=]{0,12}\d[^=]{0,30}$")
_GOES_ON_AFTER_A_TIME = re.compile(r"(?i:(?<=[AP]\. M\.)|(?<=[AP]\.M\.)) [a-z]")
_STEP_LABEL = re.compile(r"^[\s*#-]*(?:Step \d+\W+|\d{1,2}[.)](?: |$))", re.IGNORECASE)


class FalseEquation(NamedTuple):
    text: str
    true_value: Real
    sentence: str

    def __str__(self) -> str:
        return f"It says that {self.text}, but that comes to {spelled(self.true_value)}."


class Reading(NamedTuple):
    """A number that no earlier equation gave. `is_operand` says that it stands on the left of one."""

    number: str
    sentence: str
    is_operand: bool


def is_bare(response: str) -> bool:
    # Chinese has no spaces, so length counts too.
    return len(response.split()) <= _BARE_WORDS and len(response) <= 10 * _BARE_WORDS


def numbers_in(text: str, *, signed: bool = False) -> list[str]:
    """Each spelled one way: $1,200.50 is 1200.5, and 3.00 is 3."""
    found = (_SIGNED_NUMBER if signed else _NUMBER).findall(text)
    return [(number.rstrip("0").rstrip(".") if "." in number else number).replace(",", "") for number in found]


def spelled(value: Real) -> str:
    return f"{float(value):.4f}".rstrip("0").rstrip(".")


def sentences_in(text: str) -> list[str]:
    """All of them, as written, but for the numbers of steps."""
    pieces = (text[start:end] for start, end in sentence_spans(text))
    return [sentence for piece in pieces if (sentence := _STEP_LABEL.sub("", piece).strip())]


def sentence_spans(text: str) -> list[tuple[int, int]]:
    ends = (found.end() for found in SENTENCE_END.finditer(text))
    bounds = [0, *(end for end in ends if not _GOES_ON_AFTER_A_TIME.match(text, end)), len(text)]
    return [(start, end) for start, end in itertools.pairwise(bounds) if text[start:end].strip()]


def _as_arithmetic(text: str) -> str:
    return plain(tidy(text).replace("$", ""))


def false_equations(passage: str) -> Iterator[FalseEquation]:
    """Of plain arithmetic. The right side may be rounded, or a percentage."""
    text = _as_arithmetic(passage)
    for left, right in itertools.pairwise(find_quantities(text)):
        is_equation = left.unworked and text[left.end : right.start].strip() == "="
        if is_equation and left.value is not None and right.value is not None and right.decimals is not None:
            errors = (abs(left.value * scale - right.value) for scale in (1, 100, 0.01))
            if next(errors) >= 10**-right.decimals and not ("%" in text and min(errors) < 10**-right.decimals):
                yield FalseEquation(text[left.start : right.end], left.value, passage)


def closing_calculation(text: str) -> Real | None:
    """What the plain arithmetic that the text ends with comes to."""
    text = _as_arithmetic(text).rstrip()
    last = next((each for each in find_quantities(text) if each.end == len(text)), None)
    return last.value if last is not None and last.unworked else None


def has_false_equation(passage: str) -> bool:
    return any(false_equations(passage))


def miscalculation(working: str) -> FalseEquation | None:
    """The first false equation that is not put right later."""
    sentences = sentences_in(working)
    for place, sentence in enumerate(sentences):
        for equation in false_equations(sentence) if "=" in sentence else ():
            if spelled(equation.true_value).lstrip("-") not in numbers_in(" ".join(sentences[place + 1 :])):
                return equation
    return None


def readings(working: str) -> list[Reading]:
    """A bare answer has none. In "Pear = 7" the number is read, and in "3 + 4 = 7" it is not."""
    found, results = [], set[str]()
    for sentence in [] if is_bare(working) else sentences_in(working):
        sides = sentence.split("=")
        for place, side in enumerate(sides):
            if place and _ENDS_IN_A_SUM.search(sides[place - 1]):
                results.update(numbers_in(side)[:1] if not _ENDS_IN_A_SUM.search(side) else ())
            is_operand = place < len(sides) - 1 and bool(_ENDS_IN_A_SUM.search(side))
            found += [Reading(number, sentence, is_operand) for number in numbers_in(side) if number not in results]
    return found


def first_list(working: str) -> str:
    """The first four or more numbers with commas between them. Empty if there are none."""
    found = _LIST.search(working)
    return found[0] if found else ""
