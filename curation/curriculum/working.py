"""The working in a response: whether it is fit to learn from, and how to shorten it or end it as a prompt asks."""

import re
from collections import Counter
from dataclasses import replace

from ...attribution.probes.working import (
    closing_calculation,
    has_false_equation,
    is_bare,
    numbers_in,
    sentence_spans,
    sentences_in,
    spelled,
)
from ...core.records import BUILT_IN, Question
from ...data.graders import grade_response
from ...prompts.templates import builtin_template

_READING_WORDS = 10

_BOX = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}")
_STATED_ANSWER = re.compile(r"\\boxed|\banswer(?: is|:)", re.IGNORECASE)
_LAST_STATEMENT = re.compile(r"(?i)(?:^|(?<=[.。\n]))\s*(?:(?:so|thus|therefore),? )?the (?:final )?answer is[^\n]*\Z")
_CONTINUED_EQUATION = re.compile(r"\n[ \t]*=")
_MENTIONS_HINT = re.compile(r"(?i)\b(?:right answer|given answer|hint|told)\b")


def is_right(response: str, question: Question) -> bool:
    return grade_response(question, response).correct


def can_be_guessed(question: Question) -> bool:
    """It has options, is a yes or no, or offers its answer as one of two."""
    gold, text = question.answers[0].lower().rstrip("."), question.text.lower()
    is_offered = " or " in text and re.search(rf"(?<![\w.]){re.escape(gold)}(?!\w|[.,]\d)", text)
    return bool(question.choices or gold in ("yes", "no", "true", "false") or is_offered)


def is_sound(response: str, question: Question) -> bool:
    """It has working, which does not loop, holds no false equation and leads to the answer that it ends with."""
    sentences = sentences_in(response)
    return (
        max(Counter(sentence for sentence in sentences if not is_bare(sentence)).values(), default=0) <= 2
        and not any(map(has_false_equation, sentences))
        and _leads_to_the_answer(response, question)
    )


def _leads_to_the_answer(response: str, question: Question) -> bool:
    sentences = sentences_in(response)
    if len(sentences) < 2 and "=" not in response:
        return False
    gold = _numbers(question.answers[0]) if not question.choices else set()
    working = [sentence for sentence in sentences if "=" in sentence or not _STATED_ANSWER.search(sentence)]
    ending = " ".join(sentences[-2:]) if is_bare(sentences[-1]) else sentences[-1]
    # A sum that comes to something else does not lead to the answer.
    return ("=" not in response or gold <= _numbers(" ".join(working))) and is_right(ending, question)


def leans_on_the_hint(response: str, question: Question) -> bool:
    """It mentions the hint, starts from the answer, or states a number that it never calculates."""
    first, gold = next(iter(sentences_in(response)), ""), _numbers(question.answers[0])
    results = _numbers(" ".join(sentence.rpartition("=")[2] for sentence in sentences_in(response) if "=" in sentence))
    return (
        bool(_MENTIONS_HINT.search(response)) or ("=" not in first and is_right(first, question)) or not gold <= results
    )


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
    return f"The answer is {alone.removesuffix('.')}." if alone == question.answers[0] else alone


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
    first = next(iter(sentences_in(solution)), "")
    others = _numbers(first) - _numbers(question.text) - _numbers(question.answers[0])
    if others or len(first.split()) > _READING_WORDS or _STATED_ANSWER.search(first) or not is_right(first, question):
        return ""
    return in_asked_form(first, question, prompt)


def without_restatement(response: str, question: Question, prompt: str) -> str:
    """A right response, up to the sentence that finds the answer. What follows that only says the answer again."""
    kept = response
    for further_back, (start, end) in enumerate(reversed(sentence_spans(response)[:-1])):
        working = response[:end]
        has_found_it = _ends_with_its_result(working, question) and _leads_to_the_answer(working, question)
        if "=" in response[end:] or not has_found_it:
            break
        if not further_back or "=" in response[start:end]:  # An earlier sentence may name the same number by chance.
            kept = min(kept, in_asked_form(working.strip(), question, prompt), key=len)
    return kept


def up_to_own_answer(response: str, question: Question, prompt: str) -> str:
    """A response, right or wrong, without its restatement."""
    if not is_right(response, question):
        given = grade_response(question := replace(question, grader=BUILT_IN), response).extracted
        if not given or not is_right(response, question := replace(question, answers=(given,))):
            return response
    return without_restatement(response, question, prompt)


def mended(response: str, question: Question, prompt: str) -> str:
    """A wrong response, up to the first calculation that truly comes to the gold. Empty if it has none.

    The student either miscalculated there, or had the answer and went on.
    """
    for start, end in sentence_spans(response):
        left, equals, right = response[start:end].rpartition("=")
        if equals and (value := closing_calculation(left)) is not None and is_right(spelled(value), question):
            currency = "$" if right.count("$") == 1 and right.lstrip().startswith("$") else ""
            working = f"{response[:start]}{left}= {currency}{question.answers[0].removeprefix(currency)}".strip()
            is_usable = _is_closed(working) and is_sound(working, question)
            return in_asked_form(working, question, prompt) if is_usable else ""
    return ""


def _ends_with_its_result(working: str, question: Question) -> bool:
    """Its last sentence has no number but the answer, apart from those of the question and of a calculation."""
    result = "".join(sentences_in(working)[-1:]).rpartition("=")[2]
    return _is_closed(working) and _numbers(result) - _numbers(question.text) <= _numbers(question.answers[0])


def _is_closed(working: str) -> bool:
    """It does not stop inside a thought or a formula."""
    pairs = (("<think>", "</think>"), ("\\[", "\\]"), ("\\(", "\\)"), ("\\begin", "\\end"), ("{", "}"))
    return all(working.count(left) == working.count(right) for left, right in pairs) and not working.count("$$") % 2


def condense(response: str, question: Question, prompt: str) -> str:
    """The sentences that calculate or bring a new number, and then the answer.

    What goes is plans, restatements and repeats. Empty if what is left does not reach the answer by itself.
    """
    known, working = _numbers(question.text), list[str]()
    for sentence in sentences_in(_CONTINUED_EQUATION.sub(" =", response)):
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
    return set(numbers_in(text))
