"""Attribution by experiment: find out whether the student can read what the question depends on."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ..core.records import Cause, Fact, Question
from ..grading import Outcome, why_uncheckable
from ..inference.runner import answer_once
from ..inference.tasks import GREEDY, Attempt, Backend
from ..prompts.templates import builtin_template, render
from ..store.database import Store
from ..store.runs import Purpose, Run
from .failures import Failure, Label


def probe_failures(
    store: Store, mined: Run, start_backend: Callable[[], Backend], failures: Sequence[Failure]
) -> list[Label]:
    """Put each failure's facts, or else its description, to the student, asked just as it was mined."""
    template = builtin_template("described")
    probes = [_probes(failure, template) for failure in failures]
    run = mined.model_copy(update={"purpose": Purpose.PROBE})
    # Sorted so that probes of one image meet in a batch.
    questions = sorted({q for row in probes for q in row}, key=lambda q: ([p.digest for p in q.pictures], q.sample_id))
    attempts = dict(zip(questions, answer_once(store, run, start_backend, questions, "Probing"), strict=True))
    return [_verdict(failure, [attempts[q] for q in row]) for failure, row in zip(failures, probes, strict=True)]


def checkable(facts: Sequence[Fact]) -> list[Fact]:
    """Against any other, such as a whole sentence, a right reply would pass for a misreading."""
    return [fact for fact in facts if not why_uncheckable(fact.answer)]


def _probes(failure: Failure, template: str) -> list[Question]:
    question = failure.question
    if not question.pictures:
        return []
    if (facts := checkable(failure.facts)) or not failure.description:
        return [Question(fact.question, (fact.answer,), pictures=question.pictures) for fact in facts]
    # The image stays, so that the added text is the only thing that differs from the failed attempt.
    return [replace(question, text=render(template, description=failure.description, question=question.text))]


def _verdict(failure: Failure, probes: Sequence[Attempt | None]) -> Label:
    if not failure.question.pictures:
        return Label(Cause.REASONING, evidence="The question has no image to misread.")
    attempts = [attempt for attempt in probes if attempt is not None]
    if len(attempts) < len(probes):
        return Label(problem="a probe could not be asked")
    if by_description := failure.description and not checkable(failure.facts):
        # Against the question as it was mined. The grader passes over what repeats a question, and the answer may
        # well repeat the description.
        attempts = [Attempt.graded(failure.question, GREEDY, attempts[0].reply)]
    if any(attempt.grade.outcome is Outcome.UNGRADED for attempt in attempts):
        return Label(problem="a probe could not be graded")
    return _by_description(attempts[0]) if by_description else _by_facts(failure, attempts)


def _by_facts(failure: Failure, attempts: Sequence[Attempt]) -> Label:
    for outcome, cause in ((Outcome.WRONG, Cause.PERCEPTION), (Outcome.NO_ANSWER, Cause.UNCLEAR)):
        for attempt in attempts:
            if attempt.grade.outcome is outcome:
                question = attempt.question
                evidence = f'Asked "{question.text}" ({question.answers[0]}), it said: {attempt.reply.text}'
                return Label(cause, evidence=evidence, facts=failure.facts)
    if len(attempts) < len(failure.facts):
        return Label(Cause.UNCLEAR, evidence="Some facts have answers that no rule can check.", facts=failure.facts)
    return Label(Cause.REASONING, evidence="It read every fact correctly.", facts=failure.facts)


def _by_description(attempt: Attempt) -> Label:
    causes = {Outcome.CORRECT: Cause.PERCEPTION, Outcome.WRONG: Cause.REASONING, Outcome.NO_ANSWER: Cause.UNCLEAR}
    cause = causes[attempt.grade.outcome]
    return Label(cause, evidence=f"Given the image's content as text, it said: {attempt.reply.text}")
