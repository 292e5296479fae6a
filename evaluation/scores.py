"""Accuracy, length and routes from stored marks, and the paired difference between two models."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from statistics import fmean

from ..core.errors import UsageError
from ..core.hashing import content_key
from ..core.layout import Layout, PathLike
from ..core.records import Route
from ..core.statistics import Difference, difference
from ..store.database import Store
from ..store.runs import Run
from ..store.spool import Row

_MARKS = """
SELECT * EXCLUDE (question, answer, response, pieces, routes), response IS NOT NULL AS asked
FROM scores WHERE evaluation_id = ? ORDER BY position
"""


class Role(StrEnum):
    MODEL = "model"
    BASE = "base"
    RANDOM_ROUTES = "random routes"


@dataclass(frozen=True)
class Score:
    """`accuracy` is None until a judge has scored it. A response cut off before its answer is wrong."""

    model: str
    questions: int
    accuracy: float | None
    worst_case: float | None  # The share of problems that are right in every variant.
    mean_tokens: float | None
    route_shares: tuple[float, ...] | None
    seconds_per_answer: float | None
    hit_the_cap: int
    not_asked: int
    ungraded: int  # The grader failed on these answers, so they are in no accuracy.
    grader_accuracy: float | None  # Where `accuracy` follows a benchmark's own rule.


@dataclass(frozen=True)
class Evaluation:
    """`seen` rows were trained or validated on, and are scored apart. All the models were asked in one way."""

    benchmark: str
    seen: bool
    model: Score
    base: Score | None
    random_routes: Score | None
    against_base: Difference | None
    against_random_routes: Difference | None
    prompt_hash: str
    max_pixels: int
    max_new_tokens: int
    judge: str | None
    notes: list[str]
    evaluation_id: str

    @property
    def title(self) -> str:
        return self.benchmark + (" (seen in training)" if self.seen else "")

    @property
    def scores(self) -> dict[Role, Score]:
        roles = {Role.BASE: self.base, Role.RANDOM_ROUTES: self.random_routes, Role.MODEL: self.model}
        return {role: score for role, score in roles.items() if score is not None}


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def score_of(marks: Sequence[Row]) -> Score:
    asked = [mark for mark in marks if mark["asked"]]
    totals = [sum(mark["route_counts"][route] for mark in asked if mark["route_counts"]) for route in Route]
    problems = defaultdict(list)
    for mark in asked:
        if mark["score"] is not None:
            problems[mark["group_id"]].append(mark)
    whole = [variants for variants in problems.values() if len(variants) == variants[0]["variants"]]
    return Score(
        model=marks[0]["model"],
        questions=len(asked),
        accuracy=_mean([mark["score"] for mark in asked]),
        worst_case=_mean([min(mark["score"] for mark in variants) for variants in whole]),
        mean_tokens=_mean([mark["tokens"] for mark in asked]),
        route_shares=tuple(total / sum(totals) for total in totals) if any(totals) else None,
        seconds_per_answer=_mean([mark["seconds"] for mark in asked]),
        hit_the_cap=sum(mark["finish_reason"] == "length" for mark in asked),
        not_asked=len(marks) - len(asked),
        ungraded=sum(mark["score"] is None and mark["case_key"] is None for mark in asked),
        grader_accuracy=_mean([mark["grader_score"] for mark in asked]),
    )


def paired_difference(before: Sequence[Row], after: Sequence[Row]) -> Difference | None:
    earlier = {mark["position"]: mark["score"] for mark in before if mark["score"] is not None}
    pairs = [mark for mark in after if mark["score"] is not None and mark["position"] in earlier]
    return difference([(mark["group_id"], mark["score"] - earlier[mark["position"]]) for mark in pairs])


def compare(before: Evaluation, after: Evaluation, *, workspace: PathLike | None = None) -> Difference | None:
    """The paired difference between two results' models, however each was asked. None until both are judged."""
    store = Store(Layout.at(workspace))
    first, second = (
        [m for m in store.rows(_MARKS, [each.evaluation_id]) if m["seen"] == each.seen and m["role"] == Role.MODEL]
        for each in (before, after)
    )
    earlier = {mark["position"]: mark["sample_id"] for mark in first}
    if {earlier[m["position"]] == m["sample_id"] for m in second if m["position"] in earlier} != {True}:
        raise UsageError(f"These are not results on the same questions in {store.layout.root}.")
    return paired_difference(first, second)


def read_evaluation(store: Store, evaluation_id: str) -> list[Evaluation]:
    """The unseen rows' result and then the seen rows', each if there are any."""
    (stored,) = store.rows("FROM evaluations JOIN runs USING (run_id) WHERE evaluation_id = ?", [evaluation_id])
    marks, ask, results = store.rows(_MARKS, [evaluation_id]), Run.model_validate_json(stored["settings"]).ask, []
    for seen in sorted({mark["seen"] for mark in marks}):
        model, base, control = ([m for m in marks if m["seen"] == seen and m["role"] == role] for role in Role)
        results.append(
            Evaluation(
                benchmark=stored["benchmark"],
                seen=seen,
                model=score_of(model),
                base=score_of(base) if base else None,
                random_routes=score_of(control) if control else None,
                against_base=paired_difference(base, model),
                against_random_routes=paired_difference(control, model),
                prompt_hash=content_key(ask.prompt)[:12],
                max_pixels=ask.image_fit.max_pixels,
                max_new_tokens=ask.max_new_tokens,
                judge=model[0]["judge"],
                notes=stored["notes"],
                evaluation_id=evaluation_id,
            )
        )
    return results
