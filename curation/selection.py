"""Choosing which rows make up a curriculum, and how often each appears."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import polars as pl

from ..core.errors import GproError
from ..core.records import Kind

# The fast path needs solved rows to learn from.
SHARES = {Kind.PERCEPTION: 0.4, Kind.REASONING: 0.4, Kind.SOLVED: 0.2}
MAX_REPEATS = 4
# Each further copy of a row is this much less likely than the one before.
REPEAT_DECAY = 0.25


@dataclass(frozen=True)
class Selection:
    sample_ids: list[str]  # In training order, with repeats.
    notes: list[str]


def apportion(size: int, shares: Mapping[Kind, float], room: Mapping[Kind, int]) -> dict[Kind, int]:
    """Split `size` by `shares`. What a kind has no room for goes to the others, by their shares."""
    counts: dict[Kind, int] = {}
    remaining = sorted(shares, key=lambda kind: room[kind] / shares[kind])
    for place, kind in enumerate(remaining):
        share = shares[kind] / sum(shares[other] for other in remaining[place:])
        counts[kind] = min(room[kind], round(share * (size - sum(counts.values()))))
    return counts


def select_rows(pool: pl.DataFrame, size: int, seed: int) -> Selection:
    """Exactly `size` rows from `pool`, which has sample_id, kind and pass_rate.

    A row's weight grows from 1 to 3 as its pass rate falls from 1 to 0.
    """
    if size > MAX_REPEATS * len(pool):
        raise GproError(
            f"{len(pool):,} rows, each used at most {MAX_REPEATS} times, give a curriculum of "
            f"{MAX_REPEATS * len(pool):,} at most. Lower --size, or mine and attribute more."
        )
    pool, rng = pool.sort("sample_id"), np.random.default_rng(seed)
    by_kind = {kind: pool.filter(pl.col("kind") == kind.value) for kind in SHARES}
    counts = apportion(size, SHARES, {kind: MAX_REPEATS * len(rows) for kind, rows in by_kind.items()})

    chosen: list[str] = []
    notes = []
    for kind, rows in by_kind.items():
        weights = 3 - 2 * rows["pass_rate"].fill_null(0.5).to_numpy()
        # Weighted sampling without replacement among every row's possible copies: the earliest arrivals win.
        gaps = rng.exponential(size=(len(rows), MAX_REPEATS)) / REPEAT_DECAY ** np.arange(MAX_REPEATS)
        arrivals = gaps.cumsum(1) / weights[:, None]
        chosen += rows["sample_id"].gather(arrivals.argsort(None)[: counts[kind]] // MAX_REPEATS).to_list()
        if counts[kind] < (wanted := round(SHARES[kind] * size)) and counts[kind] == MAX_REPEATS * len(rows):
            notes.append(
                f"Only {len(rows):,} {kind} rows exist, which fill {counts[kind]:,} of their {wanted:,} places; "
                "the other kinds fill the rest."
            )
    failures = pool.filter(pl.col("kind") != Kind.SOLVED.value)
    if unmeasured := failures["pass_rate"].null_count():
        notes.append(f"{unmeasured:,} failures have no pass rate, so they count as of middling difficulty.")
    return Selection([chosen[place] for place in rng.permutation(len(chosen))], notes)
