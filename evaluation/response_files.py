"""`grade`: verdicts for a file of responses that were made elsewhere."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..core.errors import GproError, RowError
from ..core.records import Grader, Question
from ..data.graders import checked_grader, grade_response, read_grader
from ..data.readers.fields import Columns
from ..data.readers.files import not_utf8
from ..grading import Outcome


def grade_file(path: Path, grader: str = "") -> Iterator[str | GproError]:
    """Each JSON line with `verdict`, `outcome` and `extracted` added, or what is wrong with it."""
    chosen = read_grader(checked_grader(grader))
    columns = Columns({"image": "", "facts": ""}, keep_sentences=bool(chosen.name))
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(file, 1):
                if line := line.strip():
                    try:
                        yield _graded(line, columns, chosen)
                    except RowError as error:
                        yield GproError(f"{path.name} line {number}: {error}")
    except UnicodeDecodeError as error:
        raise not_utf8(path) from error


def _graded(line: str, columns: Columns, grader: Grader) -> str:
    try:
        record, as_typed = json.loads(line), json.loads(line, parse_float=str, parse_int=str)
    except (ValueError, RecursionError) as error:
        raise RowError("broken JSON") from error
    if not isinstance(record, dict):
        raise RowError("not a JSON object")
    row, response = columns.row(as_typed), as_typed.get("response")
    if not row.answers or "response" not in record or isinstance(response, dict | list):
        raise RowError("it needs an `answer` and a `response` of text")
    result = grade_response(
        Question(row.question, row.answers, row.choices, grader=grader),
        "" if response is None else str(response),
        truncated=record.get("finish_reason") == "length",
    )
    if result.outcome is Outcome.UNGRADED:
        raise RowError("the grader failed on this response, so it has no verdict")
    added: dict[str, Any] = {"verdict": result.correct, "outcome": result.outcome, "extracted": result.extracted}
    if added.keys() & record.keys():
        return json.dumps(record | added)
    return f"{line[:-1]}, {json.dumps(added)[1:]}"  # Spliced in, so that a gold of 3.10 stays as typed.
