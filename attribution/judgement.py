"""What a teacher is shown about a failure, and how its reply becomes a label."""

import json
import re
from typing import Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from ..core.records import Cause, Fact
from ..core.settings import first_problem
from ..grading import grade
from ..inference.chat import Json
from ..prompts.templates import format_options
from .failures import Failure, Label


class _Record(BaseModel):
    # Strict mode demands this of the schema; a reply's extra keys are harmless, and so are let through.
    model_config = ConfigDict(json_schema_extra={"additionalProperties": False})


class VisualFact(_Record):
    question: str
    answer: str


class Judgement(_Record):
    # Keys are generated in this order, so the label comes after the evidence for it.
    visual_facts: list[VisualFact]
    solution: str
    wrong_passage: str | None
    evidence: str
    cause: Cause
    subtype: Literal["calculation", "logic", "knowledge", "misread_question"] | None


RESPONSE_FORMAT: Json = {
    "type": "json_schema",
    "json_schema": {"name": "failure_attribution", "strict": True, "schema": Judgement.model_json_schema()},
}


def case_record(failure: Failure) -> str:
    """The texts as JSON strings, so that nothing in them can pass for the teacher's instructions."""
    question = failure.question
    record = {
        "question": question.text,
        "options": format_options(question.choices).splitlines(),
        "gold_answer": question.answers[0],
        "also_accepted": question.answers[1:],
        "student_reasoning": failure.reasoning,
    }
    shown = {name: value for name, value in record.items() if value} | {"student_response": failure.response}
    # An escaped < reads the same as JSON, but cannot be taken for an image marker or a chat control token.
    return re.sub(r"<(?=[\w|/]\S*>)", r"\\u003c", json.dumps(shown, ensure_ascii=False, indent=1))


def read_judgement(text: str, failure: Failure | None) -> Label:
    """A label only if the reply validates. Without schema support, the JSON may come wrapped in prose."""
    text = text.rpartition("</think>")[2] if text.lstrip().startswith("<think>") else text
    try:
        content, _ = json.JSONDecoder(parse_float=str, parse_int=str).raw_decode(text, max(text.find("{"), 0))
        judgement = Judgement.model_validate_json(json.dumps(content))
    except ValidationError as error:
        return Label(problem="invalid reply", evidence=first_problem(error))
    except (ValueError, RecursionError):
        return Label(problem="invalid reply", evidence="It holds no JSON object.")
    written = "" if failure is None else f"{failure.reasoning or ''}\n\n{failure.response}"
    return Label(
        cause=judgement.cause,
        subtype=judgement.subtype if judgement.cause is Cause.REASONING else None,
        evidence=judgement.evidence,
        wrong_passage=_find_passage(judgement.wrong_passage, written),
        facts=tuple(Fact(f.question, f.answer) for f in judgement.visual_facts if f.question and f.answer),
        solution=judgement.solution or None,
    )


def read_letter(text: str) -> Label:
    """The reply to the simple prompt, which offers two options."""
    options = ["It misread the image.", "It read the image correctly, but reasoned wrongly."]
    for letter, cause in (("A", Cause.PERCEPTION), ("B", Cause.REASONING)):
        if grade(text, letter, choices=options).correct:
            return Label(cause)
    return Label(problem="invalid reply", evidence="It picks neither option.")


def _find_passage(quote: str | None, response: str) -> str | None:
    """The quote as the response spells it, or None if the teacher made it up."""
    words = (quote or "").split()
    found = re.search(r"\s+".join(map(re.escape, words)), response) if words else None
    return found[0] if found else None
