"""Accuracy, length and routes of a model's attempts, and the paired difference between two models."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean

from ..core.records import Route
from ..inference.tasks import Attempt


@dataclass(frozen=True)
class Score:
    """A response cut off before its answer is wrong here. `route_shares` is None without GPR modules."""

    model: str
    questions: int
    accuracy: float
    mean_tokens: float
    route_shares: tuple[float, ...] | None
    correct: Mapping[str, bool]  # By sample id.


@dataclass(frozen=True)
class Difference:
    """Accuracy after less before, on the same questions, with a 95% interval."""

    points: float
    low: float
    high: float
    fixed: int
    broken: int


def score_attempts(model: str, attempts: list[Attempt]) -> Score:
    counts = [attempt.reply.route_counts for attempt in attempts if attempt.reply.route_counts]
    totals = [sum(count[route] for count in counts) for route in Route]
    return Score(
        model=model,
        questions=len(attempts),
        accuracy=fmean(attempt.grade.correct for attempt in attempts),
        mean_tokens=fmean(attempt.reply.tokens or 0 for attempt in attempts),
        route_shares=tuple(total / sum(totals) for total in totals) if counts else None,
        correct={attempt.question.sample_id: attempt.grade.correct for attempt in attempts},
    )


def paired_difference(before: Score, after: Score, groups: Mapping[str, str]) -> Difference:
    """Questions about one image rise and fall together, so the interval treats each group as one draw."""
    changes = {key: after.correct[key] - right for key, right in before.correct.items() if key in after.correct}
    mean = fmean(changes.values())
    residuals: dict[str, float] = {}
    for key, change in changes.items():
        residuals[groups[key]] = residuals.get(groups[key], 0.0) + change - mean
    draws = len(residuals)
    variance = sum(value**2 for value in residuals.values()) * draws / (draws - 1) if draws > 1 else math.inf
    margin = 1.96 * math.sqrt(variance) / len(changes)
    fixed, broken = (sum(change == sign for change in changes.values()) for sign in (1, -1))
    return Difference(100 * mean, 100 * max(mean - margin, -1), 100 * min(mean + margin, 1), fixed, broken)
