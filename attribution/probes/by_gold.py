"""Asking the student for the values that a question names, and checking them against the gold.

Nobody knows the true values. But if the question asks for their sum, and what the student reads adds up to the gold,
then it can read them.
"""

from collections.abc import Sequence
from fractions import Fraction
from functools import partial

from ...core.records import Cause, Question, Reply
from ...grading.quantities import Quantity, as_quantity
from ...grading.replies import visible_part
from ...grading.words import words
from ..failures import Failure, Label
from .experiment import Experiment, answer_text, look_up, quoted, read_correctly, working_of
from .wording import OneStep, one_step
from .working import numbers_in, readings, spelled


def by_gold(failure: Failure) -> Experiment | None:
    question = failure.question
    gold = answer_text(question, question.answers[0])
    if (step := one_step(question.text)) is None:
        return None
    if not (as_quantity(gold) if step.operation else words(gold) in map(words, step.names)):
        return None
    questions = [look_up(question, name, step.subject) for name in step.names]
    return Experiment(partial(_conclude, failure, step, gold, questions), questions)


def _conclude(
    failure: Failure, step: OneStep, gold: str, questions: Sequence[Question], replies: Sequence[Reply]
) -> Label:
    values = []
    for question, reply in zip(questions, replies, strict=True):
        numbers = set(numbers_in(visible_part(reply.text), signed=True)) - set(numbers_in(question.text))
        if len(numbers) != 1 or ":" in (number := numbers.pop()) or reply.truncated:
            return Label(Cause.UNCLEAR, evidence=f'Asked "{question.text}", it gave no one number: {quoted(reply)}')
        values.append(Fraction(number))
    read = ", ".join(f"{name} as {spelled(value)}" for name, value in zip(step.names, values, strict=True))
    working = working_of(failure)
    stated = {each.number for each in readings(working)}
    unstated = [
        name for name, value in zip(step.names, values, strict=True) if spelled(value).lstrip("-") not in stated
    ]
    has_own_readings = len(stated - set(numbers_in(failure.question.text))) >= len(values)
    if step.operation and (quantity := as_quantity(gold)):
        fits = any(_is_gold(result, quantity) for result in step.operation.results(values))
        finding = f"Their {step.operation.name} is {'' if fits else 'not '}the gold, {gold}."
    else:
        own = values.pop([words(name) for name in step.names].index(words(gold)))
        fits = own > max(values) if step.picks_largest else own < min(values)
        finding = f"That {'makes' if fits else 'does not make'} {gold} the answer."
    evidence = f"Asked for each value alone, it read {read}. {finding}"
    if fits and unstated and has_own_readings:  # It can read them, but need not have done so when it failed.
        return Label(Cause.UNCLEAR, evidence=f"{evidence} But its response does not use that value of {unstated[0]}.")
    return read_correctly(failure, evidence) if fits else Label(Cause.PERCEPTION, evidence=evidence)


def _is_gold(result: Fraction, gold: Quantity) -> bool:
    """The gold may be rounded, to two places at least, and may give a percentage as a share."""
    margin = 10 ** -max(gold.decimals or 0, 2)
    return gold.value is not None and (abs(result - gold.value) < margin or result / 100 == gold.value)
