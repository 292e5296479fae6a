"""The short answer inside a gold that a model wrote as a sentence."""

import re
from collections.abc import Sequence
from string import ascii_uppercase

from ..core.errors import RowError
from ..grading import grade

_VERB = re.compile(
    r"\b(?:is|are|was|were|has|have|had|do|does|did|will|would|can|should|equals|shows?|appears?|seems?|contains?"
    r"|represents?|remains?|needs?|costs?|measures?)\b"
)
_LEAD_IN = re.compile(
    r"(?i)\A(?:(?:so|thus|therefore),? )?(?:the )?(?:final |correct )?(?:answer|option)(?: is:?|:)\s*"
)
_YES_OR_NO = re.compile(r"(?i)(yes|no)[,.;!] ")
_ASKS_YES_OR_NO = re.compile(r"(?im)(?:^|[.,] )(?:is|are|was|were|do|does|did|has|have|can|will)\b[^.?]*\?")
# A rounded gold would mark the exact answer wrong, and a denial names what is not the answer.
_UNSAFE = re.compile(
    r"(?i)\b(?:approximately|about|around|roughly|nearly|almost|over|under|than|least|most|no|not|cannot|or|because)\b|n't|≈"
)
_FILLERS = frozenset({"the", "a", "an", "there", "it", "they", "this", "of", "in", "total", "be", "image", "picture"})
_MAX_WORDS = 3


def short_gold(gold: str, question: str, choices: Sequence[str]) -> str:
    """A short gold as it is. A sentence is cut to what it adds to the question, or else rejects its row."""
    gold = _LEAD_IN.sub("", gold)
    if gold.casefold() in (choice.removesuffix(".").casefold() for choice in choices):
        return gold
    if verdict := _YES_OR_NO.match(gold):
        return verdict[1]
    words, asked = gold.split(), {_folded(word) for word in question.split()}
    repeated = sum(word.isalpha() and len(word) > 2 and word in asked for word in map(_folded, words))
    if len(words) < 3 or not (_VERB.search(gold) or (repeated >= 2 and len(words) > _MAX_WORDS)):
        return gold
    if choices:
        letters = ascii_uppercase[: len(choices)]
        picked = [letter for letter in letters if grade(gold, letter, choices=choices, question=question).correct]
        if len(picked) == 1:
            return picked[0]
    elif not _ASKS_YES_OR_NO.search(question):
        # A number stays even if the question has it too: it may well be the answer.
        known = {word for word in asked if not re.search(r"\d", word)} | _FILLERS
        # With the subject repeated, numbers and all, the answer is what follows the verb.
        subject, *rest = _VERB.split(gold, maxsplit=1)
        if rest and set(map(_folded, subject.split())) <= asked | _FILLERS:
            words = rest[0].split()
        new = [place for place, word in enumerate(words) if _folded(word) not in known and not _VERB.fullmatch(word)]
        answer = " ".join(words[new[0] : new[-1] + 1]).strip("*\"',:") if new else ""
        unsafe = {_folded(found) for found in _UNSAFE.findall(gold)} - asked
        if 0 < len(answer.split()) <= _MAX_WORDS and not (unsafe or _UNSAFE.search(answer) or _VERB.search(answer)):
            return answer
    raise RowError("uncheckable answer", f"the gold is a sentence, not a short answer: {gold[:80]}")


def _folded(word: str) -> str:
    return word.strip("*\"'.,:;?!()").casefold()
