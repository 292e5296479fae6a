"""Choosing which rows make up a curriculum, how often each appears, and in what order."""

import math
from collections import Counter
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
MAX_DEFAULT_SIZE = 30_000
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


def select_rows(
    pool: pl.DataFrame,
    size: int | None,
    seed: int,
    order: Order = "shuffled",
    shares: Mapping[Kind, float] | None = None,
) -> Selection:
    """Exactly `size` rows from `pool`, which has sample_id, kind, pass_rate and source.

    With no size, a pool of up to 30,000 rows is taken whole: leaving rows out of so few has not been found to help.
    """
    rng = np.random.default_rng(seed)
    pool = pool.sort("sample_id").with_columns(difficulty=_DIFFICULTY)
    if size is None and shares is None and len(pool) <= MAX_DEFAULT_SIZE:
        chosen, notes = pool, list[str]()
    else:
        chosen, notes = _oversample(pool, size, shares or SHARES, rng)
    chosen = chosen[rng.permutation(len(chosen))]
    if order != "shuffled":
        chosen = chosen.sort("difficulty", descending=order == "hard-first", maintain_order=True)
    return Selection(chosen["sample_id"].to_list(), notes)


def _with_unlabelled(shares: Mapping[Kind, float], pool: pl.DataFrame, size: int) -> dict[Kind, float]:
    """Failures with no cause take the places that labelled ones could fill only by repeating."""
    counts, for_failures = Counter(pool["kind"]), 1 - shares[Kind.SOLVED]
    labelled, unlabelled = counts[Kind.PERCEPTION] + counts[Kind.REASONING], counts[Kind.UNLABELLED]
    if not (unlabelled and for_failures):
        return {kind: share for kind, share in shares.items() if share}
    part = max(0.0, min(1 - labelled / (for_failures * size), unlabelled / (labelled + unlabelled)))
    wanted = {kind: share * (1 if kind is Kind.SOLVED else 1 - part) for kind, share in shares.items() if share}
    # Never quite 0, so that each kind can still fill the places that the others cannot.
    return {kind: max(share, 1e-9) for kind, share in (wanted | {Kind.UNLABELLED: for_failures * part}).items()}


def _oversample(
    pool: pl.DataFrame, asked: int | None, shares: Mapping[Kind, float], rng: np.random.Generator
) -> tuple[pl.DataFrame, list[str]]:
    size = asked or min(len(pool), MAX_DEFAULT_SIZE)
    shares, notes = _with_unlabelled(shares, pool, size), []
    pool = pool.filter(pl.col("kind").is_in([kind.value for kind in shares]))
    if pool.is_empty():
        raise GproError("No training row is of a kind that --shares gives a share. Change it, or leave it out.")
    size = asked or min(size, MAX_REPEATS * len(pool))
    if size > MAX_REPEATS * len(pool):
        raise GproError(
            f"{len(pool):,} training rows, each used at most {MAX_REPEATS} times, give a curriculum of "
            f"{MAX_REPEATS * len(pool):,} at most. Lower --size or leave it out, or mine more."
        )
    by_kind = {kind: pool.filter(pl.col("kind") == kind.value) for kind in shares}
    counts = apportion(size, shares, {kind: MAX_REPEATS * len(rows) for kind, rows in by_kind.items()})

    parts = []
    for kind, rows in by_kind.items():
        is_never_solved = (rows["difficulty"] == 1).to_numpy()
        never = _never_solved_count(_weights(rows), is_never_solved, counts[kind])
        parts += [
            _draw(rows.filter(is_never_solved), never, rng),
            _draw(rows.filter(~is_never_solved), counts[kind] - never, rng),
        ]
        if counts[kind] < (wanted := round(shares[kind] * size)) and counts[kind] == MAX_REPEATS * len(rows):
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

    return pl.concat(parts), notes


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
