"""The grader that a user chooses: finding it from `--grader`, and grading a question's response with it."""

import logging
import tokenize
from collections.abc import Sequence
from pathlib import Path

from ..core.errors import UsageError, first_line
from ..core.files import atomic_write
from ..core.hashing import content_key
from ..core.layout import Layout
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
            f"The grader {path} cannot be read. Restore it, or give another --grader ({first_line(error)})"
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


def _note(layout: Layout, key: str) -> Path:
    return layout.root / "graders" / f"{content_key(key)}.txt"


def note_function(layout: Layout, grader: Grader) -> None:
    """A curriculum is meant to be shared, so the function's path stays in the workspace, where `train` finds it."""
    with atomic_write(_note(layout, grader.key)) as draft:
        draft.write_text(grader.option, encoding="utf-8")


def functions_for(keys: Sequence[str], given: Sequence[str], layout: Layout) -> dict[str, Grader]:
    """For each function among a curriculum's `keys`, the one that the user gives now, or gave in this workspace."""
    recorded = [Grader.of_key(key) for key in keys]
    if unknown := [each.name for each in recorded if not each.is_function and each.name not in NAMED_RULES]:
        raise UsageError(f"This curriculum is graded by {unknown[0]}, which this gpro-data does not know. Upgrade it.")
    wanted = [each for each in recorded if each.is_function]
    offered = [each for each in map(read_grader, given) if each.is_function or each.key not in ("", *keys)]
    functions = {}
    for each in wanted:
        # By its source, then by its name. A lone function can only be meant for a lone place.
        matches = [other for other in offered if (other.digest, other.function) == (each.digest, each.function)]
        matches += [other for other in offered if other.name == each.name and other not in wanted]
        matches += [other for other in offered if other.is_function and len(wanted) == len(offered) == 1]
        if not matches and not _note(layout, each.key).is_file():
            raise UsageError(f"This curriculum is graded by {each.name}. Give that file and function as --grader.")
        found = matches[0] if matches else read_grader(_note(layout, each.key).read_text(encoding="utf-8"))
        function_of(found)
        if (found.digest, found.function) != (each.digest, each.function):
            log.warning("%s differs from the grader that chose this curriculum's rows and targets.", found.option)
        functions[each.key] = found
    if unused := [each for each in offered if each not in functions.values()]:
        raise UsageError(
            f"No row of this curriculum is graded by {unused[0].name}. To change a source's grader, run "
            "`gpro-data ingest --grader`, and build the curriculum again."
        )
    return functions


def grades_key(grader: Grader) -> str:
    """Stored beside each verdict, which is made again when this changes."""
    return f"{grader_version()} {grader.key}".strip()


def grade_response(question: Question, response: str, *, truncated: bool = False) -> Grade:
    grader, answers, choices = question.grader, question.answers, question.choices
    if not grader.is_function:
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
