"""The accepted answers in a cell, which may hold a list, annotators' votes, a sentence or a worked answer."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ...core.errors import RowError
from .cells import as_list, as_text
from .published_rows import short_gold

# VQA's accuracy gives full marks to an answer that this many people gave.
_ENOUGH_VOTES = 3
# Only with quotes: [1, 2] is one answer, such as an interval.
_LIST_OF_TEXTS = re.compile(r"""\[\s*(?:['"].*['"]|\{\s*['"]answer.*\})\s*\]""", re.DOTALL)
_TAGGED = re.compile(r"<(answer|conclusion)>(.*?)</\1>", re.DOTALL | re.IGNORECASE)
_END_OF_THOUGHT = re.compile(r"</think(?:ing)?>", re.IGNORECASE)
_LEAD_IN = re.compile(
    r"""(?:^|(?<=[.,!，。]))[ #*]*(?:(?:so|thus|therefore|hence),?\ )?(?:the\ )?(?:(?:final|correct|right)\ )?
    (?:(?:answer|(?<=correct\ )(?:option|choice))\**(?:\ is\b\**:?|\ ?[:：])|答案[是为:：][:：]?)(?:\*\*(?=\s))?
    | ^\#\#\#\#(?=\ -?\d)""",
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)
_BOX = "\\boxed{"
_PROSE = re.compile(r"(?<![\\\w])[^\W\d_]{2,} [^\W\d_]{2,}\b|[一-鿿]{4}")
_SENTENCE = re.compile(r"(?:There (?:is|are) [^.\n]+|[A-Z](?:[^.\n]|\.\d)* (?:[^.\n]|\.\d)+\.)")
_LONGEST_SENTENCE = 300
_FEWEST_WORDS_OF_WORKING = 4


def accepted_answers(cell: Any) -> list[str]:
    """As they are written, the gold first."""
    if isinstance(cell, str) and _LIST_OF_TEXTS.fullmatch(cell.strip()):
        with suppress(RowError):
            cell = as_list(cell, "answer")
    if not isinstance(cell, list):
        return list(filter(None, [as_text(cell, "answer")]))
    given = (item.get("answer", item) if isinstance(item, dict) else item for item in cell)
    answers = list(filter(None, (as_text(answer, "answer") for answer in given)))
    are_votes = len(answers) >= _ENOUGH_VOTES and len(set(answers)) < len(answers)
    return _elected(answers) if are_votes else answers


def _elected(answers: list[str]) -> list[str]:
    votes = Counter(answer.casefold() for answer in answers)
    needed = min(_ENOUGH_VOTES, max(votes.values()))
    if min(votes["yes"], votes["no"]) >= needed:  # With both accepted, no response could be wrong.
        if votes["yes"] == votes["no"]:
            raise RowError("uncheckable answer", "as many votes say yes as no")
        votes[min("yes", "no", key=votes.__getitem__)] = 0
    kept = [answer for answer in answers if votes[answer.casefold()] >= needed]
    # The order is part of the sample's id, so it changes only where the answers do.
    return kept if kept == answers else sorted(kept, key=lambda answer: -votes[answer.casefold()])


def stated_answer(text: str) -> str:
    """What the text marks as its final answer, with tags, a box or words such as "The answer is". Or else itself."""
    if tagged := _TAGGED.findall(text):
        text = tagged[-1][1].strip()
    text = _END_OF_THOUGHT.split(text)[-1].strip()
    if _BOX in text and _PROSE.search(text[: text.rindex(_BOX)]):
        return _last_box(text) or text
    if lead_ins := list(_LEAD_IN.finditer(text)):
        stated = text[lead_ins[-1].end() :].strip().partition("\n")[0].strip()
        stated = re.sub(r"\A\*\*(.*)\*\*\Z", r"\1", stated.removesuffix(".").removesuffix("。")).removesuffix(".")
        return stated or text
    return text


def _last_box(text: str) -> str | None:
    """None if the box is not closed, or if it is one of several on its line, which may be parts of the answer."""
    before, _, rest = text.rpartition(_BOX)
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", rest):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return None if _BOX in before.rpartition("\n")[2] else rest[: brace.start()].strip()
    return None


def working_in(text: str) -> str | None:
    """The text, if it does more than state its answer."""
    rest = _LEAD_IN.sub("", re.sub(r"</?\w+>", " ", text)).replace(stated_answer(text), "")
    return text if len(re.findall(r"[一-鿿]|\w+", rest)) >= _FEWEST_WORDS_OF_WORKING else None


def without_sentence(gold: str, question: str, choices: Sequence[str]) -> str:
    """The short answer in a sentence such as "There are 7 tiles.", where that is safe to take."""
    if len(gold) <= _LONGEST_SENTENCE and _SENTENCE.fullmatch(gold):
        with suppress(RowError):
            if (short := short_gold(gold.removesuffix("."), question, choices)) != gold.removesuffix("."):
                return short
    return gold
