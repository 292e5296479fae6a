"""Find a response's final answer and compare it with the gold."""

import re
from collections.abc import Sequence

from .result import Grade, Outcome

_WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]
_NUMBER = re.compile(r"-?\d[\d,]*(?:\.\d+)?")
_EXPLICIT = re.compile(
    r"\\boxed\{(.*)\}|<answer>(.*?)</answer>|answer(?: is:?|:)\s*(.+?)(?:\.\s|\.$|\n)", re.I
)


def grade(
    response: str,
    answer: str | Sequence[str],
    *,
    choices: Sequence[str] | None = None,
    question: str = "",
    truncated: bool = False,
) -> Grade:
    """Grade a response against one gold answer, or against several accepted ones."""
    marked = _EXPLICIT.findall(response if truncated else response + "\n")
    if not response.strip() or (truncated and not marked):
        return Grade(Outcome.NO_ANSWER)
    text = ("".join(marked[-1]) if marked else response).strip(" .*\n")
    golds = [answer] if isinstance(answer, str) else answer
    right = any(_matches(text, gold, choices or ()) for gold in golds)
    return Grade(Outcome.CORRECT if right else Outcome.WRONG, text)


def _matches(text: str, gold: str, choices: Sequence[str]) -> bool:
    for letter, option in zip("ABCDEFGHIJ", choices, strict=False):
        if gold in (letter, option):
            if lead := re.match(r"\(?([A-J])(?:[.):]|$)", text):
                return lead[1] == letter
            gold = option
            break
    text = text.lower()
    if _NUMBER.fullmatch(gold):
        for value, word in enumerate(_WORDS):
            text = re.sub(rf"\b{word}\b", str(value), text)
        numbers = _NUMBER.findall(text)
        return bool(numbers) and float(numbers[-1].replace(",", "")) == float(gold.replace(",", ""))
    return " or " not in text and re.search(rf"(?<!\w){re.escape(gold.lower())}(?!\w)", text) is not None
