"""Asking the student a row's facts, or a teacher's."""

from collections.abc import Sequence
from functools import partial

from ...core.records import Cause, Fact, Question, Reply
from ...grading import Outcome, why_uncheckable
from ...inference.tasks import GREEDY, Attempt
from ..failures import Failure, Label
from .experiment import Experiment


def checkable(facts: Sequence[Fact]) -> list[Fact]:
    """Against any other, such as a whole sentence, a right reply would pass for a misreading."""
    return [fact for fact in facts if not why_uncheckable(fact.answer)]


def by_facts(failure: Failure, *, as_mined: bool = True) -> Experiment:
    pictures = failure.question.pictures
    questions = [Question(fact.question, (fact.answer,), pictures=pictures) for fact in checkable(failure.facts)]
    return Experiment(partial(_conclude, failure.facts, questions), questions, as_mined)


def _conclude(facts: tuple[Fact, ...], questions: Sequence[Question], replies: Sequence[Reply]) -> Label:
    attempts = [Attempt.graded(question, GREEDY, reply) for question, reply in zip(questions, replies, strict=True)]
    if any(attempt.grade.outcome is Outcome.UNGRADED for attempt in attempts):
        return Label(problem="a probe could not be graded")
    for outcome, cause in ((Outcome.WRONG, Cause.PERCEPTION), (Outcome.NO_ANSWER, Cause.UNCLEAR)):
        for attempt in attempts:
            if attempt.grade.outcome is outcome:
                question = attempt.question
                evidence = f'Asked "{question.text}" ({question.answers[0]}), it said: {attempt.reply.text}'
                return Label(cause, evidence=evidence, facts=facts)
    if len(attempts) < len(facts):
        return Label(Cause.UNCLEAR, evidence="Some facts have answers that no rule can check.", facts=facts)
    return Label(Cause.REASONING, evidence="It read every fact correctly.", facts=facts)
