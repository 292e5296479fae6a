"""Find a response's final answer and compare it with the gold."""

import logging
import re
from collections.abc import Sequence

from .golds import readers_for
from .markup import plain, tidy
from .named_rules import NAMED_RULES, Comparison, RuleReader
from .prose import read_prose
from .quantities import as_quantity
from .questions import Question, read_question
from .replies import visible_part
from .result import Grade, Outcome, Reader, Reading
from .sentences import MAX_PASSAGE, REFUSAL, split_sentences
from .statements import Form, Statement, alternatives, begins_another_answer, find_statements

log = logging.getLogger(__name__)


def grade(
    response: str,
    answer: str | Sequence[str],
    *,
    choices: Sequence[str] | None = None,
    question: str = "",
    truncated: bool = False,
    rule: str = "",
) -> Grade:
    """Grade a response against one gold answer, or against several accepted ones.

    With `choices`, or options written into `question`, gold and response may each give the letter or the
    option's text. The question also supplies the precision, and tells numbers that repeat it from the answer.
    `truncated` says that the response hit the token cap: then only a stated, complete answer counts.
    `rule` is exact, relaxed or anls. It replaces the built-in comparison, unless the question has options.
    """
    compare, golds = NAMED_RULES[rule] if rule else None, [answer] if isinstance(answer, str) else answer
    try:
        return _grade(response, golds, choices or (), read_question(question), truncated, compare)
    except Exception:
        # Sampling is seeded, so a rerun would meet the same text and stop a days-long job at the same row.
        # Responses are kept, and a mended grader regrades them.
        log.exception("The grader has a bug, and could not grade this response: %.200r", response)
        return Grade(Outcome.UNGRADED)


def _grade(
    response: str,
    golds: Sequence[str],
    choices: Sequence[str],
    asked: Question,
    truncated: bool,
    compare: Comparison | None,
) -> Grade:
    text = visible_part(response)
    result = Grade(Outcome.NO_ANSWER)
    for gold in golds:
        readers = readers_for(gold, choices, asked)
        if compare and not choices and not asked.options:
            whole, gold = plain(text[:MAX_PASSAGE]), plain(tidy(gold[:MAX_PASSAGE]))
            # A bare answer such as "J. R. Smith" must not be split into sentences.
            if whole and len(text) <= MAX_PASSAGE and not truncated and compare(whole, gold):
                return Grade(Outcome.CORRECT, whole)
            readers = [RuleReader(compare, gold, readers)]
        for reader in readers:
            reading = _read(text, reader, asked, truncated)
            if reading and reading.correct:
                return Grade(Outcome.CORRECT, reading.text)
            if reading and result.outcome is Outcome.NO_ANSWER:
                result = Grade(Outcome.WRONG, reading.text)
    return result


def _read(text: str, reader: Reader, question: Question, truncated: bool) -> Reading | None:
    groups = find_statements(text, complete_only=truncated)
    if groups and begins_another_answer(text[groups[0][-1].end :]):
        return None
    for group in map(_without_working, groups):
        if reading := _read_group(text, group, reader, question):
            return reading
        if any(statement.form is not Form.PHRASE or REFUSAL.search(statement.text) for statement in group):
            shown = plain(group[-1].text[:MAX_PASSAGE])
            return Reading(shown, False) if shown and not REFUSAL.search(shown) else None
    return None if truncated else read_prose(text, reader, question)


def _without_working(group: list[Statement]) -> list[Statement]:
    """A sum that stands beside its own value is working, and not a second answer."""
    if len(group) == 1:
        return group
    # Without the spaces, 4-2 would be a range.
    numbers = [as_quantity(re.sub(r"(?<=\d)-", " - ", plain(each.text[:MAX_PASSAGE]))) for each in group]
    values = {number.value for number in numbers if number and not number.unworked}
    return [
        statement
        for statement, number in zip(group, numbers, strict=True)
        if not (number and number.unworked and number.value in values)
    ]


def _read_group(text: str, group: list[Statement], reader: Reader, question: Question) -> Reading | None:
    """Statements side by side are one answer: all must be right, unless together they make up a list."""
    readings = [reading for statement in group if (reading := _read_statement(statement, reader, question))]
    if len(group) > 1 and not any(reading.correct for reading in readings):
        parts = [plain(statement.text[:MAX_PASSAGE]) for statement in group]
        together = reader.read(", ".join(parts)[:MAX_PASSAGE], stated=True)
        if together and together.correct:
            return together
    if not readings:
        return None
    readings += [reading for other in alternatives(text, group) if (reading := reader.read(other, stated=True))]
    if all(reading.correct for reading in readings):
        return readings[0]
    return Reading(", ".join(dict.fromkeys(reading.text for reading in readings)), False)


def _read_statement(statement: Statement, reader: Reader, question: Question) -> Reading | None:
    if statement.form is Form.TAG and (
        len(split_sentences(statement.text)) > 1 or find_statements(statement.text, complete_only=False)
    ):
        return _read(statement.text.strip(), reader, question, truncated=False)
    return reader.read(statement.text[:MAX_PASSAGE], stated=True)
