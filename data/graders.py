"""The grader that a user chooses: finding it from `--grader`, and grading a question's response with it."""

import logging
import tokenize
from pathlib import Path

from ..core.errors import GproError, UsageError, first_line
from ..core.hashing import content_key
from ..core.records import BUILT_IN, Grader, Question
from ..grading import Grade, Outcome, grade, grader_version
from ..grading.named_rules import NAMED_RULES
from ..grading.own_function import FunctionFailed, OwnFunction, load_function

log = logging.getLogger(__name__)

_reported_failures: set[tuple[Grader, type]] = set()


def read_grader(text: str) -> Grader:
    """`text` must come from the user, never from a curriculum or checkpoint. This reads the file and runs nothing."""
    if text in ("", "builtin"):
        return BUILT_IN
    if text in NAMED_RULES:
        return Grader(text)
    file, _, function = text.rpartition(":")
    if not file.endswith(".py") or not function.isidentifier():
        raise UsageError(f"--grader is builtin, {', '.join(NAMED_RULES)} or FILE.py:FUNCTION, not {text}.")
    path = Path(file).expanduser().resolve()
    try:
        with tokenize.open(path) as opened:  # Decodes it as Python does.
            source = opened.read()
    except (OSError, SyntaxError, ValueError) as error:
        raise UsageError(
            f"The grader {path} cannot be read. Restore it, or give its source another --grader ({first_line(error)})"
        ) from error
    return Grader(f"{path.name}:{function}", content_key(source)[:12], str(path), source)


def checked_grader(text: str) -> str:
    """What to remember of `--grader`: the same from any folder, and empty for the built-in grader."""
    if (grader := read_grader(text)).is_function:
        function_of(grader)
    return grader.option


def function_of(grader: Grader) -> OwnFunction:
    if not grader.file:
        raise UsageError(f"These rows are graded by {grader.name}. Give that file and function as --grader.")
    try:
        return load_function(grader.source, grader.function, grader.file)
    except FunctionFailed as error:
        raise UsageError(f"The grader {grader.option} cannot be loaded ({error})") from error


def grades_key(grader: Grader) -> str:
    """Stored beside each verdict, which is made again when this changes."""
    return f"{grader_version()} {grader.key}".strip()


def grade_response(question: Question, response: str, *, truncated: bool = False) -> Grade:
    grader, answers, choices = question.grader, question.answers, question.choices
    if not grader.is_function:
        if grader.name and grader.name not in NAMED_RULES:
            raise GproError(f"These rows are graded by {grader.name}, which this gpro-data lacks. Upgrade it.")
        return grade(response, answers, choices=choices, question=question.text, truncated=truncated, rule=grader.name)
    try:
        return function_of(grader).grade(
            response, answers, choices=choices, question=question.text, truncated=truncated
        )
    except FunctionFailed as error:
        if (kind := (grader, type(error.__cause__))) not in _reported_failures:
            _reported_failures.add(kind)
            log.warning(
                "The grader %s failed on the response %.80r. Such responses count as neither right nor wrong (%s)",
                grader.name,
                response,
                error,
            )
        return Grade(Outcome.UNGRADED)
