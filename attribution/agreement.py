"""How far two ways of labelling the same failures agree."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from ..store.database import Store

# Counts by the first labeller's cause, then the second's.
Confusion = dict[str, dict[str, int]]

_TEACHER_PAIRS = """
WITH teachers AS (
    SELECT sample_id, cause, teacher_key,
        CASE WHEN count(DISTINCT teacher_key) OVER (PARTITION BY teacher) > 1
        THEN teacher || ' (' || teacher_key || ')' ELSE teacher END AS name
    FROM attributions WHERE run_id = ?
)
SELECT a.name AS first, b.name AS second, a.cause AS first_cause, b.cause AS second_cause, count(*) AS n
FROM teachers a JOIN teachers b ON a.sample_id = b.sample_id AND a.name < b.name GROUP BY ALL ORDER BY ALL
"""

_VERIFIED_PAIRS = """
SELECT teacher AS first, 'probes' AS second, cause AS first_cause, probe_cause AS second_cause, count(*) AS n
FROM verified WHERE run_id = ? GROUP BY ALL ORDER BY ALL
"""


@dataclass(frozen=True)
class Agreement:
    """`kappa` is None where chance alone would give full agreement."""

    first: str
    second: str
    rows: int
    share: float
    kappa: float | None
    confusion: Confusion


def cohens_kappa(confusion: Mapping[str, Mapping[str, int]]) -> float | None:
    firsts = {cause: sum(row.values()) for cause, row in confusion.items()}
    seconds = sum(map(Counter, confusion.values()), Counter[str]())
    total = sum(firsts.values())
    agreed = sum(row.get(cause, 0) for cause, row in confusion.items()) / total
    chance = sum(count * seconds[cause] for cause, count in firsts.items()) / total**2
    return None if chance == 1 else (agreed - chance) / (1 - chance)


def wilson_interval(hits: int, total: int) -> tuple[float, float]:
    """95%, and sound near 0 and 1, where the usual interval is not."""
    z = 1.96
    centre, margin = hits + z**2 / 2, z * math.sqrt(hits * (total - hits) / total + z**2 / 4)
    return max(0, (centre - margin) / (total + z**2)), min(1, (centre + margin) / (total + z**2))


def agreements(store: Store, run_id: str) -> list[Agreement]:
    """For each pair of teachers that labelled some of the same failures, and each teacher that was verified."""
    confusions: dict[tuple[str, str], Confusion] = defaultdict(dict)
    for row in store.rows(_TEACHER_PAIRS, [run_id]) + store.rows(_VERIFIED_PAIRS, [run_id]):
        confusions[row["first"], row["second"]].setdefault(row["first_cause"], {})[row["second_cause"]] = row["n"]
    found = []
    for (first, second), confusion in confusions.items():
        rows = sum(sum(counts.values()) for counts in confusion.values())
        agreed = sum(counts.get(cause, 0) for cause, counts in confusion.items())
        found.append(Agreement(first, second, rows, agreed / rows, cohens_kappa(confusion), confusion))
    return found
