"""Choosing which rows make up a curriculum, how often each appears, and in what order."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import polars as pl

from ...core.errors import GproError
from ...core.records import Kind
from ...data.curriculum_folder import Order

K = TypeVar("K")

# The fast path needs solved rows to learn from.
SHARES = {Kind.PERCEPTION: 0.4, Kind.REASONING: 0.4, Kind.SOLVED: 0.2}
MAX_REPEATS = 4
# Each further copy of a row is this much less likely than the one before.
REPEAT_DECAY = 0.25
# Of each kind of failure. Where no rollout is right, PPO has nothing to prefer, and the gold may be wrong.
MAX_NEVER_SOLVED_SHARE = 0.5

_DIFFICULTY = pl.when(pl.col("kind") == Kind.SOLVED.value).then(0.0).otherwise(1 - pl.col("pass_rate").fill_null(0.5))


@dataclass(frozen=True)
class Selection:
    sample_ids: list[str]  # In training order, with repeats.
    notes: list[str]


def apportion(size: int, shares: Mapping[K, float], room: Mapping[K, int]) -> dict[K, int]:
    """Split `size` by `shares`. What one has no room for goes to the others, by their shares."""
    counts: dict[K, int] = {}
    remaining = sorted(shares, key=lambda key: room[key] / shares[key])
    for place, key in enumerate(remaining):
        share = shares[key] / sum(shares[other] for other in remaining[place:])
        counts[key] = min(room[key], round(share * (size - sum(counts.values()))))
    return counts


def select_rows(pool: pl.DataFrame, size: int, seed: int, order: Order = "shuffled") -> Selection:
    """Exactly `size` rows from `pool`, which has sample_id, kind, pass_rate and source."""
    if size > MAX_REPEATS * len(pool):
        raise GproError(
            f"{len(pool):,} training rows, each used at most {MAX_REPEATS} times, give a curriculum of "
            f"{MAX_REPEATS * len(pool):,} at most. Lower --size, or mine and attribute more."
        )
    rng, notes = np.random.default_rng(seed), []
    pool = pool.sort("sample_id").with_columns(difficulty=_DIFFICULTY)
    by_kind = {kind: pool.filter(pl.col("kind") == kind.value) for kind in SHARES}
    counts = apportion(size, SHARES, {kind: MAX_REPEATS * len(rows) for kind, rows in by_kind.items()})

    parts = []
    for kind, rows in by_kind.items():
        is_never_solved = (rows["difficulty"] == 1).to_numpy()
        never = _never_solved_count(_weights(rows), is_never_solved, counts[kind])
        parts += [
            _draw(rows.filter(is_never_solved), never, rng),
            _draw(rows.filter(~is_never_solved), counts[kind] - never, rng),
        ]
        if counts[kind] < (wanted := round(SHARES[kind] * size)) and counts[kind] == MAX_REPEATS * len(rows):
            notes.append(
                f"Only {len(rows):,} {kind} rows exist, which fill {counts[kind]:,} of their {wanted:,} places; "
                "the other kinds fill the rest."
            )
        if never > MAX_NEVER_SOLVED_SHARE * counts[kind]:
            notes.append(
                f"Too few {kind} failures were ever solved, so never-solved ones fill {never:,} of the "
                f"{counts[kind]:,} places. Mine with more --rollouts to find more."
            )
    if unmeasured := pool.filter(pl.col("kind") != Kind.SOLVED.value)["pass_rate"].null_count():
        notes.append(f"{unmeasured:,} failures have no pass rate, so they count as of middling difficulty.")

    chosen = pl.concat(parts)[rng.permutation(size)]
    if order != "shuffled":
        chosen = chosen.sort("difficulty", descending=order == "hard-first", maintain_order=True)
    return Selection(chosen["sample_id"].to_list(), notes)


def _weights(rows: pl.DataFrame) -> np.ndarray:
    """From 1 to 3 as the pass rate falls from 1 to 0."""
    return np.asarray(1 + 2 * rows["difficulty"].to_numpy())


def _never_solved_count(weights: np.ndarray, is_never_solved: np.ndarray, count: int) -> int:
    """Their share by weight, up to the limit; more only where the other rows cannot fill the places."""
    if not count:
        return 0
    by_weight = round(count * weights[is_never_solved].sum() / weights.sum())
    never, others = int(is_never_solved.sum()), int((~is_never_solved).sum())
    return max(min(by_weight, int(MAX_NEVER_SOLVED_SHARE * count), MAX_REPEATS * never), count - MAX_REPEATS * others)


def _draw(rows: pl.DataFrame, count: int, rng: np.random.Generator) -> pl.DataFrame:
    """Equally from each source, as far as that needs no more repeats than the whole does."""
    if not count:
        return rows.clear()
    by_source = dict(sorted(rows.partition_by("source", as_dict=True).items(), key=lambda item: item[0]))
    repeats = math.ceil(count / len(rows))
    counts = apportion(
        count, dict.fromkeys(by_source, 1), {name: repeats * len(each) for name, each in by_source.items()}
    )
    parts: list[pl.DataFrame] = []
    for name, each in by_source.items():
        # Weighted sampling without replacement among every row's possible copies: the earliest arrivals win.
        gaps = rng.exponential(size=(len(each), MAX_REPEATS)) / REPEAT_DECAY ** np.arange(MAX_REPEATS)
        arrivals = gaps.cumsum(1) / _weights(each)[:, None]
        parts.append(each[arrivals.argsort(None)[: counts[name]] // MAX_REPEATS])
    return pl.concat(parts)
