"""Cutting a worked response down to its working."""

import re

from ..core.records import Question
from ..grading.sentences import SENTENCE_END

_NUMBER = re.compile(r"\d+(?:[.,:]\d+)*")
_STEP_LABEL = re.compile(r"^[\s*#-]*(?:Step \d+\W+|\d{1,2}[.)](?: |$))", re.IGNORECASE)
_BOX = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}")
_STATED_ANSWER = re.compile(r"\\boxed|\banswer(?: is|:)", re.IGNORECASE)


def condense(response: str, question: Question, prompt: str) -> str:
    """The sentences that calculate or bring a new number, and then the answer.

    What goes is plans, restatements and repeats. Empty if there is no such sentence.
    """
    known, working = _numbers(question.text), list[str]()
    for sentence in _sentences(response):
        numbers, unboxed = _numbers(sentence), _BOX.sub(r"\1", sentence)
        calculates = "=" in sentence or (numbers and not any(map(str.isalpha, sentence)))
        if unboxed not in working and (calculates or (numbers - known and not _STATED_ANSWER.search(sentence))):
            working.append(unboxed)
            known |= numbers
    return "\n".join([*working, closing(question, prompt)]) if working else ""


def closing(question: Question, prompt: str) -> str:
    """The answer alone, as `prompt` asks for it."""
    answer = question.answers[0]
    return f"\\boxed{{{answer}}}" if "\\boxed" in prompt else f"The answer is {answer}."


def _numbers(text: str) -> set[str]:
    """$3.00 is no news after 3."""
    return {re.sub(r",|\.0+$", "", number) for number in _NUMBER.findall(text)}


def _sentences(text: str) -> list[str]:
    ends = [found.end() for found in SENTENCE_END.finditer(text)]
    pieces = (text[start:end] for start, end in zip([0, *ends], [*ends, len(text)], strict=True))
    return [sentence for piece in pieces if (sentence := _STEP_LABEL.sub("", piece).strip())]
