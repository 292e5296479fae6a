"""Tell golds that a rule can check from those that need a reader."""

import re
from collections.abc import Sequence

from .expressions import MAX_LENGTH

_MAX_WORDS = 10
_MAX_SENTENCE_WORDS = 6
_MAX_CHINESE_CHARACTERS = 20
_WORD = re.compile(r"(?<![\\\w])[^\W\d_]{2,}|\b[aI]\b(?= [a-z]{2})")
_CHINESE = re.compile("[一-鿿]")
_NO_ANSWER = re.compile(
    r"(?i)\W*(?:unanswerable|unsuitable(?: image)?|not answerable|no answer|n/a|nan|null"
    r"|answering does not require reading text in the image|not a question"
    r"|(?:see|as shown in) (?:the )?(?:solution|explanation|analysis|figure|proof)"
    r"|略|(?:证明|答案)?见(?:解析|详解))\W*"
)
_SENTENCE = re.compile(r"(?i)^(?:the|it|there|this|they|he|she|we)\b.*\b(?:is|are|was|were|has|have|will|shows?)\b")
_LABELLED_OPTION = re.compile(r"\(?[A-H][.:)] ")


def why_uncheckable(answer: str, *, choices: Sequence[str] | None = None) -> str | None:
    """A short reason why no rule can check this gold, or None if one can."""
    gold = answer.strip()
    if not gold.strip(".$*{} ") or gold == r"\boxed{}":
        return "the gold answer is empty"
    if gold.isdigit() and len(gold) <= MAX_LENGTH:
        return None
    if choices and (_LABELLED_OPTION.match(gold) or _folded(gold) in map(_folded, choices)):
        return None
    if choices and re.fullmatch("[A-Z]", gold) and ord(gold) - ord("A") >= len(choices):
        return "the gold letter is not among the options"
    if len(gold) > MAX_LENGTH:
        return "the gold is an essay, not a short answer"
    if _NO_ANSWER.fullmatch(gold):
        return "the gold gives no answer to the question"
    if all(map(_is_a_sentence, gold.split("<OR>"))):
        return "the gold is a sentence, not a short answer"
    return None


def _folded(text: str) -> str:
    return str(text).strip(" .").casefold()


def _is_a_sentence(gold: str) -> bool:
    if len(gold) <= _MAX_CHINESE_CHARACTERS or _LABELLED_OPTION.match(gold):
        return False
    if len(_CHINESE.findall(gold)) > _MAX_CHINESE_CHARACTERS:
        return True
    items = gold.split(",") if gold.startswith("[") else gold.split("<AND>")
    count = max(len(_WORD.findall(item)) for item in items)
    is_clause = _SENTENCE.match(gold) is not None
    return count > _MAX_WORDS or (is_clause and (count > _MAX_SENTENCE_WORDS or gold.endswith(".")))
