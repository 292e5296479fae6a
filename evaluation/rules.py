"""Whether a response is right, by the grader or by a benchmark's own rule. `docs/evaluation.md` gives each rule."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from string import ascii_uppercase

from ..core.records import BUILT_IN, Grader, Question, Reply
from ..data.graders import grade_response
from ..grading import Grade, Outcome, grade
from ..grading.markup import plain, tidy
from ..grading.named_rules import edit_distance
from ..grading.quantities import as_quantity
from ..grading.sentences import MAX_PASSAGE
from ..grading.statements import Form, find_statements
from .mathvision import answer_in, is_same


@dataclass(frozen=True)
class Key:
    """What a rule needs to know of an item. `kind` and `precision` are the benchmark's own."""

    answers: tuple[str, ...]
    choices: tuple[str, ...] = ()
    kind: str = ""
    precision: int | None = None


Rule = Callable[[Reply, Key, str], bool]

_TAIL = 20_000  # Characters. An answer is never further from the end.
_FORMULA = re.compile(r"\d ?/ ?\d|\\frac|[√π]")  # MathVista's authors read a decimal, and work nothing out.


def _graded(reply: Reply, key: Key, question: str, answers: tuple[str, ...] | None = None) -> Grade:
    return grade(reply.text, answers or key.answers, choices=key.choices, question=question, truncated=reply.truncated)


def _number(text: str | None) -> float | None:
    """As written: 50% is 50, as it is to each benchmark."""
    quantity = as_quantity(plain(tidy(text[:MAX_PASSAGE]))) if text else None
    try:
        value = None if quantity is None or quantity.value is None else float(quantity.value)
    except OverflowError:
        return None
    return value if value is not None and math.isfinite(value) else None


def _last_stated(reply: Reply, forms: tuple[Form, ...]) -> str | None:
    groups = find_statements(tidy(reply.text[-_TAIL:]), complete_only=reply.truncated)
    return next((each.text for group in groups for each in group[::-1] if each.form in forms), None)


def by_grader(reply: Reply, key: Key, question: str) -> bool:
    return _graded(reply, key, question).correct


def verdicts(rule: Rule, reply: Reply, key: Key, question: str, grader: Grader = BUILT_IN) -> dict[str, float]:
    """The rule's score, with the grader's beside it if that is another rule. Neither, if the grader failed."""
    asked = Question(question, key.answers, key.choices, grader=grader)
    if (graded := grade_response(asked, reply.text, truncated=reply.truncated)).outcome is Outcome.UNGRADED:
        return {}
    if rule is by_grader:
        return {"score": float(graded.correct)}
    return {"score": float(rule(reply, key, question)), "grader_score": float(graded.correct)}


def mathvision(reply: Reply, key: Key, question: str) -> bool:
    if reply.truncated and _last_stated(reply, (Form.BOX,)) is None:
        return False
    given, gold = answer_in(reply.text), key.answers[0]
    option = dict(zip(ascii_uppercase, key.choices, strict=False)).get(gold, "")
    return is_same(given, gold) or is_same(given, option)


def mathvista(reply: Reply, key: Key, question: str) -> bool:
    gold, graded = key.answers[0], _graded(reply, key, question)
    if key.choices:
        options = zip(ascii_uppercase, key.choices, strict=False)
        picked = [option for letter, option in options if _graded(reply, key, question, (letter,))]
        if picked or not (extracted := graded.extracted or ("" if reply.truncated else reply.text)):
            return gold in picked
        return gold == min(key.choices, key=lambda option: edit_distance(extracted[:MAX_PASSAGE], option))
    if key.kind not in ("integer", "float"):
        return graded.correct
    if (number := _number(graded.extracted)) is None or _FORMULA.search(graded.extracted or ""):
        return False
    return (int(number) if key.kind == "integer" else round(number, key.precision)) == float(gold)


def _short_answer(reply: Reply, key: Key, question: str) -> str:
    """What DynaMath's authors ask for in a JSON field of its own. Without that field, they take the last line."""
    found = _graded(reply, key, question).extracted if key.kind == "float" else None
    found = found or _last_stated(reply, tuple(Form))
    if not found and key.kind == "multiple choice":
        found = _graded(reply, key, question).extracted
    return (found or ("" if reply.truncated else reply.text.strip().rpartition("\n")[2]))[:MAX_PASSAGE]


def dynamath(reply: Reply, key: Key, question: str) -> bool:
    gold, written = key.answers[0], _short_answer(reply, key, question)
    answer = plain(tidy(written))
    if key.kind == "multiple choice":
        return gold in re.sub("(?i)^(?:option|choice) ", "", answer)[:3]
    if key.kind != "float":
        return gold in written or gold in answer
    factor, pi, _ = answer.partition(" ")[0].partition("π")  # No other formula is worked out.
    try:
        return abs(float(factor) * (math.pi if pi else 1) - float(gold)) <= 0.001
    except ValueError:
        return False
