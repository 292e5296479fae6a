"""The working in a response: whether it is fit to learn from, and how to shorten it or end it as a prompt asks."""

import itertools
import re
from collections import Counter

from ...core.records import Question
from ...data.graders import grade_response
from ...grading.markup import plain
from ...grading.quantities import find_quantities
from ...grading.sentences import SENTENCE_END
from ...prompts.templates import builtin_template

# A response of at most so many words gives an answer and no working.
BARE_WORDS = 4
_READING_WORDS = 10

_NUMBER = re.compile(r"\d+(?:[.,:]\d+)*")
_STEP_LABEL = re.compile(r"^[\s*#-]*(?:Step \d+\W+|\d{1,2}[.)](?: |$))", re.IGNORECASE)
_BOX = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}")
_STATED_ANSWER = re.compile(r"\\boxed|\banswer(?: is|:)", re.IGNORECASE)
_LAST_STATEMENT = re.compile(r"(?i)(?:^|(?<=[.。\n]))\s*(?:(?:so|thus|therefore),? )?the (?:final )?answer is[^\n]*\Z")
_MENTIONS_HINT = re.compile(r"(?i)\b(?:right answer|given answer|hint|told)\b")


def is_right(response: str, question: Question) -> bool:
    return grade_response(question, response).correct


def is_bare(response: str) -> bool:
    # Chinese has no spaces, so length counts too.
    return len(response.split()) <= BARE_WORDS and len(response) <= 10 * BARE_WORDS


def can_be_guessed(question: Question) -> bool:
    """It has options, is a yes or no, or offers its answer as one of two."""
    gold, text = question.answers[0].lower().rstrip("."), question.text.lower()
    return bool(question.choices) or gold in ("yes", "no", "true", "false") or (" or " in text and gold in text)


def is_sound(response: str, question: Question) -> bool:
    """It has working, which does not loop, holds no false equation and leads to the answer that it ends with."""
    sentences = _sentences(response)
    if len(sentences) < 2 and "=" not in response:
        return False
    gold = _numbers(question.answers[0]) if not question.choices else set()
    working = [sentence for sentence in sentences if "=" in sentence or not _STATED_ANSWER.search(sentence)]
    return (
        max(Counter(sentence for sentence in sentences if not is_bare(sentence)).values(), default=0) <= 2
        and not any(map(has_false_equation, sentences))
        # A sum that comes to something else does not lead to the answer.
        and ("=" not in response or gold <= _numbers(" ".join(working)))
        and is_right(" ".join(sentences[-2:]) if is_bare(sentences[-1]) else sentences[-1], question)
    )


def leans_on_the_hint(response: str, question: Question) -> bool:
    """It mentions the hint, starts from the answer, or states a number that it never calculates."""
    first, gold = next(iter(_sentences(response)), ""), _numbers(question.answers[0])
    results = _numbers(" ".join(sentence.rpartition("=")[2] for sentence in _sentences(response) if "=" in sentence))
    return (
        bool(_MENTIONS_HINT.search(response)) or ("=" not in first and is_right(first, question)) or not gold <= results
    )


def has_false_equation(passage: str) -> bool:
    """Of plain arithmetic. The right side may be rounded, or a percentage."""
    text = plain(passage.replace("$", ""))
    for left, right in itertools.pairwise(find_quantities(text)):
        is_equation = left.unworked and text[left.end : right.start].strip() == "="
        if is_equation and left.value is not None and right.value is not None and right.decimals is not None:
            errors = (abs(left.value * scale - right.value) for scale in (1, 100, 0.01))
            if next(errors) >= 10**-right.decimals and not ("%" in text and min(errors) < 10**-right.decimals):
                return True
    return False


def answer_alone(question: Question, prompt: str) -> str:
    """As `prompt` asks for it."""
    answer = question.answers[0]
    return (
        f"\\boxed{{{answer}}}"
        if "\\boxed" in prompt
        else f"<answer>{answer}</answer>"
        if "<answer>" in prompt
        else answer
    )


def _closing(question: Question, prompt: str) -> str:
    alone = answer_alone(question, prompt)
    return f"The answer is {alone}." if alone == question.answers[0] else alone


def in_asked_form(solution: str, question: Question, prompt: str) -> str:
    """A right solution, ending with a box or tag if `prompt` asks for one. A brief prompt gets the answer alone."""
    if prompt == builtin_template("brief"):
        return answer_alone(question, prompt)
    marker = next((marker for marker in ("\\boxed", "<answer>") if marker in prompt), "")
    if marker in solution:
        return solution
    return f"{_LAST_STATEMENT.sub('', solution.strip())}\n{_closing(question, prompt)}".strip()


def short_reading(solution: str, question: Question, prompt: str) -> str:
    """The solution's first sentence, if that reads off the answer and nothing else. Otherwise empty."""
    first = next(iter(_sentences(solution)), "")
    others = _numbers(first) - _numbers(question.text) - _numbers(question.answers[0])
    if others or len(first.split()) > _READING_WORDS or _STATED_ANSWER.search(first) or not is_right(first, question):
        return ""
    return in_asked_form(first, question, prompt)


def condense(response: str, question: Question, prompt: str) -> str:
    """The sentences that calculate or bring a new number, and then the answer.

    What goes is plans, restatements and repeats. Empty if what is left does not reach the answer by itself.
    """
    known, working = _numbers(question.text), list[str]()
    for sentence in _sentences(response):
        numbers, unboxed = _numbers(sentence), _BOX.sub(r"\1", sentence)
        calculates = "=" in sentence or (numbers and not any(map(str.isalpha, sentence)))
        if unboxed not in working and (calculates or (numbers - known and not _STATED_ANSWER.search(sentence))):
            working.append(unboxed)
            known |= numbers
    if (
        not working
        or not _numbers(question.answers[0]) <= _numbers(working[-1])
        or any(map(has_false_equation, working))
    ):
        return ""
    return "\n".join([*working, _closing(question, prompt)])


def _numbers(text: str) -> set[str]:
    """$3.00 is no news after 3."""
    return {re.sub(r",|\.0+$|(?<=\.\d)0+$", "", number) for number in _NUMBER.findall(text)}


def _sentences(text: str) -> list[str]:
    ends = [found.end() for found in SENTENCE_END.finditer(text)]
    pieces = (text[start:end] for start, end in zip([0, *ends], [*ends, len(text)], strict=True))
    return [sentence for piece in pieces if (sentence := _STEP_LABEL.sub("", piece).strip())]
