"""A step's rows and learning rate, as functions of the step alone, so that a resumed run equals an unbroken one."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from functools import lru_cache

import numpy as np

from ..core.hashing import derive_seed
from ..core.records import Question

WARM_UP_SHARE = 0.05
# Training goes on while it shortens responses by more than this share.
EQUAL_LENGTH = 0.05
# At most so many questions about one image follow each other, so that a batch still holds several images.
_QUESTIONS_TOGETHER = 6


def steps_for(epochs: float, rows: int, batch_size: int) -> int:
    return math.ceil(epochs * rows / batch_size)


def validation_steps(steps: int, validations: int) -> set[int]:
    """Evenly spaced up to the last, and never so close that validating would cost more than training."""
    count = min(validations, max(1, steps // 10))
    return {0, steps, *(round(steps * part / count) for part in range(count))}


class Sampler:
    """An endless series of epochs: each shuffled anew, or with no seed in the rows' own order.

    Questions about one image stay together, since the image is most of a prompt and a batch runs it once. The copies
    of an oversampled row are kept apart.
    """

    def __init__(self, questions: Sequence[Question], batch_size: int, seed: int | None) -> None:
        self._rows, self._batch_size, self._seed = len(questions), batch_size, seed
        copies, groups = Counter[Question](), defaultdict[Hashable, list[int]](list)
        for row, question in enumerate(questions):
            copies[question] += 1
            groups[question.pictures or question, copies[question]].append(row)
        self._groups = list(groups.values())
        self._epoch = lru_cache(maxsize=2)(self._order)

    def batch(self, step: int) -> list[int]:
        places = range(step * self._batch_size, (step + 1) * self._batch_size)
        return [self._epoch(place // self._rows)[place % self._rows] for place in places]

    def _order(self, epoch: int) -> Sequence[int]:
        if self._seed is None:
            return range(self._rows)
        rng = np.random.default_rng(derive_seed(self._seed, epoch))
        runs = [
            run.tolist()
            for group in self._groups
            for run in np.array_split(rng.permutation(group), math.ceil(len(group) / _QUESTIONS_TOGETHER))
        ]
        return [row for place in rng.permutation(len(runs)) for row in runs[place]]


def learning_rate_scale(step: int, steps: int) -> float:
    """A short linear rise, then cosine decay."""
    rise = max(1, round(WARM_UP_SHARE * steps))
    return min(1.0, (step + 1) / rise) * 0.5 * (1 + math.cos(math.pi * step / steps))
