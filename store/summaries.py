"""Counts of where the work stands, for `status` and for each stage's result."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from .database import Store, fetch_rows


@dataclass(frozen=True)
class SourceSummary:
    """read = kept + the sum of rejected. The counts after those are parts of `kept`.

    `layout` names the layouts that were recognised, and is empty for plain columns. `grader` is empty if built in.
    """

    source: str
    read: int
    kept: int
    rejected: dict[str, int]
    held_out: int
    text_only: int
    conflicting: int
    layout: str = ""
    grader: str = ""


@dataclass(frozen=True)
class RunSummary:
    """`causes` counts failures by the label that later stages use."""

    run_id: str
    model: str
    solved: int
    failed: int
    cut_off: int
    skipped: dict[str, int]
    mean_pass_rate: float | None
    causes: dict[str, int]

    @property
    def answered(self) -> int:
        return self.solved + self.failed + self.cut_off


_SOURCES = """
SELECT
    source, coalesce(usable, 0) AS usable, coalesce(kept, 0) AS kept, coalesce(held_out, 0) AS held_out,
    coalesce(text_only, 0) AS text_only, coalesce(conflicting, 0) AS conflicting,
    layout, grader
FROM sources
LEFT JOIN (SELECT source, count(*) AS usable FROM source_rows GROUP BY ALL) USING (source)
LEFT JOIN (
    SELECT
        source, count(*) AS kept, count_if(held_out) AS held_out, count_if(len(images) = 0) AS text_only
    FROM samples GROUP BY ALL
) USING (source)
LEFT JOIN (SELECT source, count(*) AS conflicting FROM conflicts GROUP BY ALL) USING (source)
ORDER BY added_at, source
"""

_RUNS = """
SELECT
    run_id, runs.model, count(*) FILTER (result = 'solved') AS solved, count(*) FILTER (result = 'failed') AS failed,
    count(*) FILTER (result = 'cut off') AS cut_off, avg(pass_rate) FILTER (result = 'failed') AS mean_pass_rate
FROM runs LEFT JOIN results USING (run_id)
WHERE purpose = 'mine' GROUP BY run_id, runs.model, used_at ORDER BY used_at
"""


def _counts(rows: list[tuple[str, str, int]]) -> dict[str, dict[str, int]]:
    counts: dict[str, dict[str, int]] = defaultdict(dict)
    for owner, name, count in sorted(rows, key=lambda row: (-row[2], row[1])):
        counts[owner][name] = count
    return counts


def summarise_sources(store: Store) -> list[SourceSummary]:
    with store.open() as database:
        rows = fetch_rows(database, _SOURCES)
        rejected = _counts(database.execute("SELECT source, reason, count(*) FROM rejects GROUP BY ALL").fetchall())
        unusable = dict(database.execute("SELECT source, count(*) FROM rejected_rows GROUP BY ALL").fetchall())
    return [
        SourceSummary(read=row.pop("usable") + unusable.get(row["source"], 0), rejected=rejected[row["source"]], **row)
        for row in rows
    ]


def summarise_runs(store: Store) -> list[RunSummary]:
    """The latest last."""
    with store.open() as database:
        rows = fetch_rows(database, _RUNS)
        skipped = _counts(database.execute("SELECT run_id, reason, count(*) FROM skipped GROUP BY ALL").fetchall())
        causes = _counts(database.execute("SELECT run_id, cause, count(*) FROM causes GROUP BY ALL").fetchall())
    return [RunSummary(skipped=skipped[row["run_id"]], causes=causes[row["run_id"]], **row) for row in rows]


def summarise_run(store: Store, run_id: str) -> RunSummary:
    return next(summary for summary in summarise_runs(store) if summary.run_id == run_id)


def latest_answered(runs: Sequence[RunSummary]) -> RunSummary | None:
    """The run that later stages work on."""
    return next((run for run in reversed(runs) if run.answered), None)
