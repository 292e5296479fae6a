"""Published ways to compare a short answer with its gold, and the reader that applies one to a response."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .markup import plain
from .quantities import as_quantity
from .result import Reader, Reading

Comparison = Callable[[str, str], bool]


def exact(answer: str, gold: str) -> bool:
    return answer.lower() == gold.lower()


def relaxed(answer: str, gold: str) -> bool:
    """ChartQA's relaxed accuracy (arXiv 2203.10244, section 5.1). As in pix2struct's scorer, a gold of 0 is text."""
    given, wanted = _as_float(answer), _as_float(gold)
    if given is None or not wanted:
        return exact(answer, gold)
    return abs(given - wanted) / abs(wanted) <= 0.05 or exact(answer, gold)


def anls(answer: str, gold: str) -> bool:
    """Whether DocVQA's score (arXiv 1907.00490, equation 1) is above 0: fewer than half of the characters differ."""
    answer, gold = answer.lower(), gold.lower()
    half = max(len(answer), len(gold)) / 2
    return abs(len(answer) - len(gold)) < half and edit_distance(answer, gold) < half


NAMED_RULES: dict[str, Comparison] = {"exact": exact, "relaxed": relaxed, "anls": anls}


def _as_float(text: str) -> float | None:
    try:
        return float(text.rstrip("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        return None


def edit_distance(first: str, second: str) -> int:
    row = list(range(len(second) + 1))
    for down, ours in enumerate(first, 1):
        above, row = row, [down]
        for across, theirs in enumerate(second):
            row.append(min(above[across + 1] + 1, row[-1] + 1, above[across] + (ours != theirs)))
    return row[-1]


@dataclass(frozen=True, slots=True)
class RuleReader:
    """The rules were made for bare answers, so `finders` take the answer out of a sentence. `gold` is plain text."""

    compare: Comparison
    gold: str
    finders: Sequence[Reader]

    def read(self, passage: str, *, stated: bool) -> Reading | None:
        if not (text := plain(passage)):
            return None
        is_right = self.compare(text, self.gold)
        if is_right or self.compare is exact or len(text.split()) <= len(self.gold.split()):
            return Reading(text, is_right)
        found = [reading for finder in self.finders if (reading := finder.read(passage, stated=stated))]
        for reading in found:
            if reading.correct or self.compare(self._without_unit(reading.text), self.gold):
                return Reading(reading.text, True)
        return found[0] if found else None

    def _without_unit(self, text: str) -> str:
        quantity = as_quantity(text)
        if quantity is None or quantity.value is None or quantity.unworked or not -1e300 < quantity.value < 1e300:
            return text
        return f"{float(quantity.value):.15g}{'%' * self.gold.endswith('%')}"
