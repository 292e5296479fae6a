"""The difference between two models on the same questions, whether it is more than noise, and rounding."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from statistics import fmean


@dataclass(frozen=True)
class Difference:
    """In points of accuracy, on the same questions, with a 95% interval."""

    points: float
    low: float
    high: float
    fixed: int
    broken: int

    @property
    def is_noise(self) -> bool:
        return self.low <= 0 <= self.high

    @property
    def standard_error(self) -> float:
        """Roughly: a quarter of the interval."""
        return (self.high - self.low) / 4

    def __str__(self) -> str:
        return f"{self.points:+.1f} ({self.low:+.1f} to {self.high:+.1f})"


def difference(changes: Sequence[tuple[str, float]]) -> Difference | None:
    """From each question's group and the change in its score.

    Questions about one image rise and fall together, so the interval treats each group as one draw.
    """
    if not changes:
        return None
    mean, residuals = fmean(change for _, change in changes), defaultdict[str, float](float)
    for group, change in changes:
        residuals[group] += change - mean
    draws = len(residuals)
    variance = sum(value**2 for value in residuals.values()) * draws / (draws - 1) if draws > 1 else math.inf
    # Student's t, to within 2% from 4 draws on. The floor keeps a few equal changes from looking certain.
    margin = (1.96 + 2.4 / max(draws - 2, 0.2)) * max(math.sqrt(variance), 1) / len(changes)
    fixed, broken = sum(change > 0 for _, change in changes), sum(change < 0 for _, change in changes)
    return Difference(100 * mean, 100 * max(mean - margin, -1), 100 * min(mean + margin, 1), fixed, broken)


def two_figures(value: float) -> float:
    """Rounded, for an estimate that has no more precision than that."""
    return float(f"{value:.2g}")


def rough_duration(seconds: float) -> timedelta:
    return timedelta(seconds=int(two_figures(seconds)))
