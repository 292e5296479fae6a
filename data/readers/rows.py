"""A row as any reader hands it over, and the checks that every row must pass."""

import re
from dataclasses import dataclass, replace
from string import ascii_uppercase

from ...core.errors import RowError
from ...core.records import IMAGE_MARKER, Fact
from ...grading import grade, why_uncheckable

MAX_QUESTION_CHARACTERS = 20_000
MAX_NOTE_CHARACTERS = 50_000
MAX_IMAGES = 16
MAX_CHOICES = 26
MAX_FACTS = 32
_LETTERS = re.compile(r"[A-Z](?:(?:[ ,、]|and)*[A-Z]){0,7}")


@dataclass(frozen=True, slots=True)
class DataRow:
    """`images` holds names to look up in the source, or files' bytes. Rows with one `twin` share a group."""

    question: str
    answers: tuple[str, ...]
    images: tuple[str | bytes, ...] = ()
    choices: tuple[str, ...] = ()
    id: str | None = None
    category: str | None = None
    solution: str | None = None
    description: str | None = None
    facts: tuple[Fact, ...] = ()
    twin: str | None = None
    layouts: tuple[str, ...] = ()  # The names of those that it was recognised by.


# A row's position in its file, counted from 1, with the row or the reason that it could not be read.
Positioned = tuple[int, DataRow | RowError]


def checked(positioned: Positioned, *, own_grader: bool = False) -> Positioned:
    """The row as it will be asked, or why it cannot be. A grader of the user's own may be able to check any gold."""
    position, row = positioned
    if isinstance(row, DataRow):
        row = _without_outer_marker(row)
        try:
            _check(row, own_grader)
        except RowError as error:
            return position, error
    return position, row


def _without_outer_marker(row: DataRow) -> DataRow:
    """A lone image goes first, so its marker at either end of the question says nothing."""
    if len(row.images) != 1 or row.question.count(IMAGE_MARKER) != 1:
        return row
    return replace(row, question=row.question.removeprefix(IMAGE_MARKER).removesuffix(IMAGE_MARKER).strip())


def _check(row: DataRow, own_grader: bool) -> None:
    if not row.question:
        raise RowError("empty question")
    if not row.answers:
        raise RowError("empty answer")
    asked = "".join((row.question, *row.choices, *row.answers))
    notes = "".join(filter(None, (row.id, row.category, row.solution, row.description, *sum(row.facts, ()))))
    if len(asked) > MAX_QUESTION_CHARACTERS:
        raise RowError("text too long", f"question, options and answer pass {MAX_QUESTION_CHARACTERS:,} characters")
    if len(notes) > MAX_NOTE_CHARACTERS:
        raise RowError("text too long", f"solution, description and facts pass {MAX_NOTE_CHARACTERS:,} characters")
    for name, items, limit in (
        ("images", row.images, MAX_IMAGES),
        ("options", row.choices, MAX_CHOICES),
        ("facts", row.facts, MAX_FACTS),
    ):
        if len(items) > limit:
            raise RowError(f"too many {name}", f"{len(items)}, where {limit} are allowed")
    try:
        (asked + notes).encode()
    except UnicodeEncodeError as error:
        raise RowError("broken text", "it holds half of a Unicode surrogate pair") from error
    reasons = [why_uncheckable(answer, choices=row.choices or None) for answer in row.answers]
    if all(reasons) and not own_grader:
        raise RowError("uncheckable answer", f"{reasons[0]}: {row.answers[0][:80]}")
    if row.choices and not any(picks_an_option(answer, row.choices) for answer in row.answers):
        raise RowError("answer is not an option", f"give its letter or its text, not {row.answers[0][:80]}")


def picks_an_option(answer: str, choices: tuple[str, ...]) -> bool:
    if answer in choices or _LETTERS.fullmatch(answer):
        return True
    return any(grade(f"\\boxed{{{letter}}}", answer, choices=choices) for letter in ascii_uppercase[: len(choices)])
