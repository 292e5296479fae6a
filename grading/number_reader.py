"""Pick, from the numbers in a passage, the one that answers the question."""

import re
from dataclasses import dataclass
from functools import lru_cache

from .markup import plain
from .numerals import with_digits
from .quantities import Quantity, as_quantity, find_quantities, restates, same_quantity
from .questions import Question
from .result import Reading
from .sentences import HEDGES, NO_OPTION, clauses
from .words import FILLER, words

_ADVERB = "about|around|approximately|roughly|exactly|only|just|a total of|equal to|indeed|still|约"
_ABOUT = f'(?:(?:{_ADVERB}) ?)?[£€¥"]?'
_INTRODUCED = re.compile(
    rf"(?i)(?:\b(?:is|are|was|were|be|equals?|gets?|gives?|leaves|us|total of|comes to)"
    rf"|[=≈:为是得有]|等于) ?{_ABOUT}$"
)
_OBLIQUE = re.compile(r"(?i)\b(?:in|for|at|of|by|from|on|per|each|the|step|row|figure|and|these|those|all) $")
_DENIED = re.compile(rf"(?i)(?:\bnot|n't|\bthan|[<>≤≥≠±]|不是) ?(?:be )?{_ABOUT}$")
# For a lower and an upper bound: the words before the number, those after it, and a question that asks for one.
_BOUNDS = [
    (
        re.compile(rf"(?i)(?:{before}) ?{_ABOUT}$"),
        re.compile(rf"(?i)(?: [a-z]+| ?[一-鿿]{{1,2}}){{0,2}}?,? ?(?:{after})"),
        re.compile(rf"(?i){asked}"),
    )
    for before, after, asked in [
        (
            r"\b(?:at (?:the very )?least|a minimum of|over|above|upwards of|in excess of|exceeds)"
            r"|(?:至少|最少|起码)[一-鿿]{0,3}|超过|[大多高]于",
            r"(?:or|and) (?:more|above|over|higher|greater|up)(?:$|[,;)])|or more\b|at least$"
            r"|\+(?:$| [a-z]{3})|以上|或更多",
            r"\bat least\b(?! \W?\d)|\b(?:fewest|(?:minimum|least|smallest) (?:possible|number))\b|至少|最少",
        ),
        (
            r"\b(?:at (?:the )?most|a maximum of|under|below)|(?:^|\b(?:is|are|was|were|be) )up to"
            r"|(?:至多|最多)[有是为]?|不到|不足|[小少低]于",
            r"(?:or|and) (?:less|fewer|below|under|lower)(?:$|[,;)])|or (?:less|fewer)\b|at most$|以下|以内|或更少",
            r"\bat most\b(?! \W?\d)|\b(?:up to how|(?:maximum|greatest|largest) (?:possible|number))\b|至多|最多",
        ),
    ]
]
_IS_SUBJECT = re.compile(r" (?:is|are|was|were)\b")
_IS_OPERAND = re.compile(r"(?:(?!\b(?:is|are|was|and|at|when|for|if)\b)[^,;])*[=≈]| ?[<>≤≥±]")
_LISTS = re.compile(r"(?i)(?:[ ,;/&|~()\[\]{}\\-]|\b(?:and|to|then)\b|[和到至]|\b[a-z] ?=)*")
_PHRASE_BREAK = re.compile(r"(?i), |; |\b(?:and|but)\b")
_SUMS_UP = re.compile(r"(?i)\b(?:total|altogether|in all|left|remain\w*|sum|difference)\b|共")
_NONE = re.compile(
    rf"(?i)^(?!{NO_OPTION})none\b|^no (?=[a-z]+s\b|one\b)"
    r"|(?:(?<=there are )|(?<=there is )|(?<=there were )|(?<=has )|(?<=have ))(?:no|none)\b"
)
_WHOLE_FRACTIONS = {
    "half": "1/2",
    "a half": "1/2",
    "a third": "1/3",
    "a quarter": "1/4",
    "twice": "2",
    "once": "1",
}


@dataclass(frozen=True, slots=True)
class NumberReader:
    gold: Quantity
    question: Question

    def read(self, passage: str, *, stated: bool) -> Reading | None:
        picked = pick_number(plain(passage), self.question, stated)
        if picked is None:
            return None
        text, forms = picked
        return Reading(text, any(self._is_gold(form) for form in forms))

    def _is_gold(self, given: Quantity) -> bool:
        return same_quantity(given, self.gold) or same_quantity(given, self.gold, self.question.places)


@lru_cache(maxsize=256)  # each numeric option asks about the same passage
def pick_number(text: str, question: Question, stated: bool) -> tuple[str, tuple[Quantity, ...]] | None:
    """A plain passage's answer, and the forms that it takes there: none for a hedge or a list."""
    whole = as_quantity(_WHOLE_FRACTIONS.get(text.lower(), text))
    if whole and not whole.label and not _is_a_bound(text, whole, question):
        return text, (whole,)
    text = _NONE.sub("0 ", with_digits(text)).replace("  ", " ")
    for clause in clauses(text, stated=stated):
        quantities = find_quantities(clause)
        scores = {
            index: score
            for index, quantity in enumerate(quantities)
            if (score := _score(clause, quantity, question, stated)) is not None
        }
        if not scores:
            continue
        best = max(scores, key=lambda index: (scores[index], index))
        chosen = quantities[best]
        if _is_a_bound(clause, chosen, question):
            return clause, ()
        tied = [quantities[index] for index, score in scores.items() if score == scores[best]]
        forms = (*tied, *_offered_with(clause, quantities, best), *_offered_after(text, clause))
        if all(form is chosen or restates(form, chosen) for form in forms):
            return clause[chosen.start : chosen.end], forms
        return clause, ()
    return None


def _is_a_bound(clause: str, quantity: Quantity, question: Question) -> bool:
    """A bound such as "at least 3" is not 3, unless the question asks for the least."""
    return any(
        (before.search(clause[: quantity.start][-30:]) or after.match(clause, quantity.end))
        and not asked.search(with_digits(question.asking))
        for before, after, asked in _BOUNDS
    )


def _score(clause: str, quantity: Quantity, question: Question, stated: bool) -> float | None:
    """How much a number looks like the answer, from its place in the clause alone. None if it cannot be."""
    before, after = clause[: quantity.start], clause[quantity.end :]
    if _DENIED.search(before[-30:]) or (_IS_OPERAND.match(after) and re.search("[0-9π]", after)):
        return None
    leads = stated and not words(before)
    repeated = False
    if not leads:
        repeated, quoted = _echo(before, quantity, clause[quantity.start :], question)
        if quoted and not stated:
            return None
    closing = _PHRASE_BREAK.split(after)[0]
    phrase = f"{_PHRASE_BREAK.split(before)[-1]} {closing}"
    introduced = bool(_INTRODUCED.search(before[-30:]))
    return (
        4 * leads
        + 2 * introduced
        + 1.5 * any(word in question.topic for word in words(closing)[:2])
        + 2 * question.coverage(phrase)
        + bool(_SUMS_UP.search(phrase))
        - 3 * repeated
        - 2 * (not introduced and bool(_OBLIQUE.search(before[-12:])))
        - 3 * (before.count("(") > before.count(")"))
        - 3 * quantity.unworked
        - bool(_IS_SUBJECT.match(after))
    )


def _echo(before: str, quantity: Quantity, onward: str, question: Question) -> tuple[bool, bool]:
    """Whether the question has this number, and whether it has it among the same words."""
    numeral = words(quantity.numeral)
    asked = question.words
    size = len(numeral)
    places = [index for index in range(len(asked)) if size and asked[index : index + size] == numeral]
    left, right = words(before)[::-1], words(onward)[size:]
    for place in places:
        shared = [*_common_start(left, asked[:place][::-1]), *_common_start(right, asked[place + size :])]
        if len(shared) >= 2 and not FILLER.issuperset(shared):
            return True, True
    return bool(places), False


def _common_start(first: tuple[str, ...], second: tuple[str, ...]) -> tuple[str, ...]:
    length = 0
    while length < min(len(first), len(second), 3) and first[length] == second[length]:
        length += 1
    return first[:length]


def _offered_with(clause: str, quantities: list[Quantity], chosen: int) -> list[Quantity]:
    """The neighbours that are listed with the chosen number, or offered instead of it."""
    offered = []
    for index in (chosen - 1, chosen + 1):
        if 0 <= index < len(quantities):
            left, right = quantities[min(index, chosen)], quantities[max(index, chosen)]
            gap = clause[left.end : right.start]
            in_brackets = gap.strip() == "(" and not clause.startswith(")", right.end)
            dateline = re.search(r"(?i)\b(?:in|for|of|at|on) $", clause[: left.start]) and gap == ", "
            if HEDGES.search(gap) or (_LISTS.fullmatch(gap) and not in_brackets and not dateline):
                offered.append(quantities[index])
    return offered


def _offered_after(text: str, clause: str) -> list[Quantity]:
    """An alternative that follows an explanation: "3, because of the gap, or else 4"."""
    rest = text.partition(clause)[2]
    hedge = HEDGES.search(rest)
    return find_quantities(rest[hedge.end() :][:20])[:1] if hedge else []
