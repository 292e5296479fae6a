"""The right responses that a row offers the warm start to learn from."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from ...core.records import Question
from ...data.curriculum_folder import TargetStyle
from ...grading import grade
from ...grading.sentences import SENTENCE_END

# A response of at most so many words gives an answer and no working.
BARE_WORDS = 4


class Target(NamedTuple):
    text: str
    origin: str


def is_bare(response: str) -> bool:
    # Chinese has no spaces, so length counts too.
    return len(response.split()) <= BARE_WORDS and len(response) <= 10 * BARE_WORDS


def choose_targets(
    question: Question,
    right_responses: Sequence[str],
    teacher_solution: str | None,
    data_solution: str | None,
    *,
    solved: bool,
    student_is_terse: bool,
) -> list[Target]:
    """Targets that the grader accepts, the most preferred first. Training takes the first that fits its cap.

    The student's own shortest right response comes first, being closest to how it writes. But a lucky
    sample on a question that it failed may be a guess, if the question has options or the response shows
    no working. A bare answer would teach a student that reasons to skip its working.
    """
    own = sorted(right_responses, key=lambda response: (len(response), response))
    worked = [response for response in own if not is_bare(response) and (solved or not question.choices)]
    candidates = [
        Target(worked[0] if worked else "", "student"),
        Target(teacher_solution or "", "teacher"),
        Target(data_solution or "", "data"),
    ]
    if student_is_terse:
        candidates += [Target(own[0] if own else "", "student"), Target(question.answers[0], "answer")]
    targets: dict[str, Target] = {}
    for target in candidates:
        if not target.text or (is_bare(target.text) and not student_is_terse):
            continue
        if target.origin == "student" or _is_right(target.text, question):  # The student's were graded when mined.
            targets.setdefault(target.text, target)
    return list(targets.values())


def restyle(targets: Sequence[Target], style: TargetStyle, question: Question, prompt: str) -> list[Target]:
    """A target stays whole wherever the grader would not accept its other form, or condensing gains nothing."""
    if style == "answers" and _is_right(answer := closing(question, prompt), question):
        return [Target(answer, "answer")]
    if style != "condensed":
        return list(targets)
    kept: dict[str, Target] = {}
    for whole in targets:
        short = condense(whole.text, question, prompt)
        text = short if len(short) < len(whole.text) and _is_right(short, question) else whole.text
        kept.setdefault(text, whole._replace(text=text))
    return list(kept.values())


def _is_right(response: str, question: Question) -> bool:
    return grade(response, question.answers, choices=question.choices, question=question.text).correct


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
