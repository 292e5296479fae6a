"""The right responses that a row offers the warm start to learn from."""

from collections.abc import Sequence
from typing import NamedTuple

from ..core.records import Question
from ..data.curriculum_folder import TargetStyle
from ..grading import grade
from .condensing import closing, condense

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
