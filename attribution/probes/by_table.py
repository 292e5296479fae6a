"""Checking the student against a table whose text is known, from the row's description or from OCR.

The response comes first. A student that takes a value from the wrong row in its working often reads the right one when
it is asked for nothing else.
"""

import re
from collections import Counter
from collections.abc import Sequence
from functools import partial

from ...core.records import Cause, Question, Reply
from ...grading.replies import visible_part
from ..failures import Failure, Label
from .experiment import Experiment, answer_text, look_up, quoted, read_correctly, working_of
from .tables import UNREADABLE, Cell, named, needed_cells
from .wording import takes_no_step
from .working import Reading, first_list, numbers_in, readings

# Each one is another chance of a slip that has nothing to do with the failure.
_MOST_LOOK_UPS = 10
_COUNTS_LEAVES = re.compile(
    r"(?is)\bstem (?:of )?(?P<stem>\d+)\b(?:(?!stem).){0,80}?\b(?P<count>\d{1,3}) lea(?:f|ves)\b"
)


def by_table(failure: Failure, cells: Sequence[Cell], given: str) -> Experiment | None:
    """`given` is the student's wrong answer. None if the table does not show what the question needs."""
    question = failure.question
    gold, given = answer_text(question, question.answers[0]), answer_text(question, given)
    if cells[0].heading.lower() == "stem":
        return _by_leaves(failure, cells)
    if takes_no_step(question.text) and (cell := _holder_of_the_answer(cells, question, gold)):
        evidence = f"The answer stands in the table ({cell}), but it answered {given}"
        return Experiment.settled(Label(Cause.PERCEPTION, evidence=f"{evidence.rstrip('.')}."))
    needed = needed_cells(cells, question, gold, given)
    if not needed or any(UNREADABLE in cell.text or not cell.row or len(cell.numbers) > 2 for cell in needed):
        return None

    working, values = working_of(failure), ", ".join(map(str, needed))
    read = readings(working)
    missing = [cell for cell in needed if not set(cell.numbers) <= {each.number for each in read}]
    rightly_used = [question.text, *(cell.name for cell in cells), *(cell.text for cell in needed)]
    known = set(numbers_in(" ".join(rightly_used)))
    if label := _misread_list(working, needed) or _misread_value(read, missing, cells, known, given):
        return Experiment.settled(label)
    if not missing:
        return Experiment.settled(read_correctly(failure, f"Its response has the values that it needs: {values}."))
    if len(missing) > _MOST_LOOK_UPS:
        return None
    questions = [look_up(question, cell.name) for cell in missing]
    return Experiment(partial(_conclude, failure, missing, questions), questions)


def _holder_of_the_answer(cells: Sequence[Cell], question: Question, gold: str) -> Cell | None:
    """The gold is the value of a row that the question names, or the row of a value that it gives."""
    rows = {cell.row for cell in cells}
    asked, answered = named(rows, question.text), named(rows, gold)
    digits = {re.sub(r"\D", "", number) for number in numbers_in(question.text.replace(".", ":"))}
    for cell in cells:
        if cell.row in asked and cell.numbers and cell.numbers == numbers_in(gold):
            return cell
        if cell.row in answered and not numbers_in(gold) and re.sub(r"\D", "", cell.text) in digits:
            return cell
    return None


def _misread_list(working: str, needed: Sequence[Cell]) -> Label | None:
    """It copies out the values, and drops or changes one."""
    wanted = Counter(number for cell in needed for number in cell.numbers)
    listed = first_list(working)
    copied = Counter(numbers_in(listed))
    lost = wanted - copied
    if lost and abs(copied.total() - wanted.total()) <= 1 and 2 * lost.total() < wanted.total():
        evidence = f"It copies the values as {listed}, but they are {', '.join(cell.text for cell in needed)}."
        return Label(Cause.PERCEPTION, evidence=evidence, wrong_passage=listed)
    return None


def _misread_value(
    read: Sequence[Reading], missing: Sequence[Cell], others: Sequence[Cell], known: set[str], given: str
) -> Label | None:
    """In place of a value that it needs, it has another cell's, or one with a digit changed.

    Any other number that is not in the table may be a sum that it did in its head.
    """
    for number, sentence, is_operand in read if missing else ():
        if number in known or (len(number) == 1 and not is_operand and number in numbers_in(given)):
            continue
        if other := next((cell for cell in others if number in cell.numbers), None):
            evidence = f"In the table {missing[0]}, which it never says. It uses {number}, the value of {other.name}."
        elif near := next((cell for cell in missing if _is_one_digit_off(number, "".join(cell.numbers))), None):
            evidence = f"In the table {near}, which it never says. It uses {number}, which is not in the table."
        else:
            continue
        return Label(Cause.PERCEPTION, evidence=evidence, wrong_passage=sentence)
    return None


def _is_one_digit_off(number: str, value: str) -> bool:
    """Short numbers are that by chance."""
    return len(number) == len(value) > 3 and sum(a != b for a, b in zip(number, value, strict=True)) == 1


def _by_leaves(failure: Failure, cells: Sequence[Cell]) -> Experiment | None:
    """In a stem-and-leaf plot, asking for a row shows nothing: no one number is the right reply.

    So this checks the response's own count of the leaves on one stem.
    """
    if not (claim := _COUNTS_LEAVES.search(working_of(failure))):
        return None
    row = next((cell for cell in cells if cell.row == claim["stem"] and UNREADABLE not in cell.text), None)
    if row is None:
        return None
    leaves = re.findall(r"\d", row.text)
    evidence = f"Stem {row.row} has the leaves {', '.join(leaves)}, and it counts {claim['count']}."
    # Asked for "exactly 53", it may have counted only the leaves that are 3.
    asked = numbers_in(failure.question.text) if "exactly" in failure.question.text else []
    if int(claim["count"]) in (len(leaves), *(leaves.count(each[-1]) for each in asked if each[:-1] == row.row)):
        return Experiment.settled(read_correctly(failure, evidence))
    return Experiment.settled(Label(Cause.PERCEPTION, evidence=evidence, wrong_passage=claim[0]))


def _conclude(
    failure: Failure, cells: Sequence[Cell], questions: Sequence[Question], replies: Sequence[Reply]
) -> Label:
    unanswered = None
    for cell, question, reply in zip(cells, questions, replies, strict=True):
        said, asked = set(numbers_in(visible_part(reply.text))), f'Asked "{question.text}" ({cell.text})'
        if set(cell.numbers) <= said:
            continue
        if said - set(numbers_in(question.text)) and not reply.truncated:
            return Label(Cause.PERCEPTION, evidence=f"{asked}, it said {quoted(reply)}")
        unanswered = unanswered or Label(Cause.UNCLEAR, evidence=f"{asked}, it gave no number: {quoted(reply)}")
    values = ", ".join(map(str, cells))
    return unanswered or read_correctly(failure, f"Asked for each value alone, it read it correctly: {values}.")
