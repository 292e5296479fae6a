"""Find a formula, equation or list in a passage."""

import re
from dataclasses import dataclass

from .markup import plain
from .questions import Question
from .result import Reading
from .sentences import HEDGES, clauses
from .structures import Comparison, Group, Structure, is_formula, is_word_list, parse_structure

_INTRODUCTION = re.compile(
    r"(?i)(?:\b(?:is|are|was|were|be|equals|get|gives|between)\b(?: (?:at|in|by|given by|equal to)\b)?:?"
    r"|: |[为是]) ?"
)
_PREDICATE = re.compile(r"(?i) (?:is|are|was|were|have|had|has)\b.*")
_LEADING_WORDS = re.compile(r"(?i)^(?:(?!sin|cos|tan|log)[a-z]{2,},? )+(?![=≈])")
_TRAILING_WORDS = re.compile(r"(?:,? [a-z]{3,})+$")
_ASKS_FOR_AN_ORDER = re.compile(r"(?i)\b(?:order|rank|sort|arrange|sequence|respectively)")
_HAS_MATHS = re.compile(r"[0-9=<>≤≥^√π]")


@dataclass(frozen=True, slots=True)
class StructureReader:
    gold: Structure
    question: Question

    def read(self, passage: str, *, stated: bool) -> Reading | None:
        text = plain(passage)
        of_words = is_word_list(self.gold)
        any_order = not _ASKS_FOR_AN_ORDER.search(self.question.text) and (of_words or self.question.asks_for_a_set)
        comparison = Comparison(self.question.places, any_order)
        if self._is_gold(text, comparison):
            return Reading(text, True)
        for clause in clauses(text, stated=stated):
            *lead, answer = _INTRODUCTION.split(clause)
            if of_words:
                subject = _PREDICATE.sub("", clause)
                answer = subject if isinstance(parse_structure(subject), Group) else answer
            else:
                answer = _TRAILING_WORDS.sub("", _LEADING_WORDS.sub("", answer))
            if isinstance(parse_structure(answer), Group) or is_formula(answer) or _HAS_MATHS.search(answer):
                return Reading(answer, _stands_alone(answer, text, lead) and self._is_gold(answer, comparison))
        return None

    def _is_gold(self, text: str, comparison: Comparison) -> bool:
        given = parse_structure(text)
        if isinstance(given, Group) and given.brackets == "{}" and " or " in text:
            if not isinstance(self.gold, Group):  # right only as one answer put two ways
                return all(comparison.same(item, self.gold) for item in given.items)
            if is_word_list(self.gold):
                return False
        return comparison.same(given, self.gold)


def _stands_alone(answer: str, text: str, lead: list[str]) -> bool:
    """False if the sentence denies the answer or offers another. `lead` is its clause cut at each "is"."""
    before, _, after = text.rpartition(answer)
    repeats_its_subject = len(lead) > 1 and lead[-1].lower().endswith(f" {lead[0].lower()}")
    return not (repeats_its_subject or before.endswith("not ") or HEDGES.search(f"{before} {after}"))
