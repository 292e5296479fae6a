"""How well a labeller tells the two causes apart, and what its errors do to the share that it reports.

A confusion here is by the known cause, and then by the labeller's. Only perception and reasoning count on either side,
as in every share: a labeller is not marked down for saying that it cannot tell.
"""

import math
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import quantiles

from ..core.records import DIAGNOSES, Cause, diagnosed
from .agreement import Confusion, wilson_interval

_DRAWS = 4000

# Gives the share of perception among some counts by cause: as it was observed, or drawn from what it could be.
_Share = Callable[[Mapping[str, int]], float]


@dataclass(frozen=True)
class Rate:
    """With its 95% interval."""

    share: float
    low: float
    high: float

    @classmethod
    def of(cls, hits: int, total: int) -> "Rate":
        return cls(hits / total, *wilson_interval(hits, total))

    def __str__(self) -> str:
        return f"{self.share:.0%} ({self.low:.0%} to {self.high:.0%})"


def balanced_accuracy(confusion: Confusion) -> Rate | None:
    """The mean of the two recalls, with Newcombe's interval. Any way of guessing scores 50%."""
    rows = {cause: confusion.get(cause, {}) for cause in DIAGNOSES}
    if not all(map(diagnosed, rows.values())):
        return None
    recalls = [Rate.of(row.get(cause, 0), diagnosed(row)) for cause, row in rows.items()]
    mean = sum(recall.share for recall in recalls) / 2
    below = math.hypot(*(recall.share - recall.low for recall in recalls)) / 2
    above = math.hypot(*(recall.high - recall.share for recall in recalls)) / 2
    return Rate(mean, mean - below, mean + above)


def corrected_by_recall(labels: Mapping[str, int], confusion: Confusion) -> Rate | None:
    """The true share of perception behind `labels`, if the labeller's recalls are as in `confusion` (Rogan and Gladen).

    None if no share would give such labels, which shows that its recalls are not the same here.
    """

    def true_share(share: _Share) -> float:
        found, false_alarms = (share(confusion[cause]) for cause in DIAGNOSES)
        return (share(labels) - false_alarms) / (found - false_alarms) if found > false_alarms else math.nan

    return _with_interval(true_share)


def corrected_by_sample(labels: Mapping[str, int], confusion: Confusion) -> Rate | None:
    """The same, where `confusion` is of some of these very failures.

    It asks how often each label was right, which holds even if those failures were picked by their label.
    """
    known = {said: {cause: row.get(said, 0) for cause, row in confusion.items()} for said in DIAGNOSES}

    def true_share(share: _Share) -> float:
        raw = share(labels)
        return raw * share(known[Cause.PERCEPTION]) + (1 - raw) * share(known[Cause.REASONING])

    return _with_interval(true_share)


def _with_interval(true_share: Callable[[_Share], float]) -> Rate | None:
    """Every share that goes into it is drawn from its Jeffreys posterior."""
    rng = random.Random(0)

    def drawn(counts: Mapping[str, int]) -> float:
        return rng.betavariate(*(counts.get(cause, 0) + 0.5 for cause in DIAGNOSES))

    possible = [share for _ in range(_DRAWS) if 0 <= (share := true_share(drawn)) <= 1]
    if len(possible) < 0.025 * _DRAWS:
        return None
    observed = min(max(true_share(lambda counts: counts.get(Cause.PERCEPTION, 0) / diagnosed(counts)), 0), 1)
    low, *_, high = quantiles(possible, n=40)
    return Rate(observed, min(low, observed), max(high, observed))
