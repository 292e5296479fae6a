"""What happens at a step, as a function of the step alone: a resumed run cannot drift from an unbroken one."""

import math
from functools import lru_cache

import numpy as np

from ..core.hashing import derive_seed

WARM_UP_SHARE = 0.05


def steps_for(epochs: float, rows: int, batch_size: int) -> int:
    return math.ceil(epochs * rows / batch_size)


@lru_cache(maxsize=2)
def _epoch_order(rows: int, seed: int, epoch: int) -> list[int]:
    return list(np.random.default_rng(derive_seed(seed, epoch)).permutation(rows).tolist())


def batch_at(step: int, rows: int, batch_size: int, seed: int | None) -> list[int]:
    """Row numbers from an endless series of epochs: each shuffled anew, or with no seed in the rows' own order."""
    places = range(step * batch_size, (step + 1) * batch_size)
    if seed is None:
        return [place % rows for place in places]
    return [_epoch_order(rows, seed, place // rows)[place % rows] for place in places]


def learning_rate_scale(step: int, steps: int) -> float:
    """A short linear rise, then cosine decay."""
    rise = max(1, round(WARM_UP_SHARE * steps))
    return min(1.0, (step + 1) / rise) * 0.5 * (1 + math.cos(math.pi * step / steps))
