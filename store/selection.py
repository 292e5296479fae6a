"""The rows that a command works on: those of some sources, in the workspace's fair order."""

from collections.abc import Sequence
from dataclasses import dataclass

from .database import Store

SELECTED = """
SELECT sample_id, input_id, source, position, group_id FROM sample_index
WHERE held_out = $held_out AND sample_id IN (SELECT sample_id FROM source_rows WHERE list_contains($sources, source))
ORDER BY place, sample_id LIMIT $first
"""


@dataclass(frozen=True)
class RowSelection:
    """The `first` so many rows, or all, on one side of the holdout. Its fields are the parameters of SELECTED."""

    sources: Sequence[str]
    first: int | None = None
    held_out: bool = False

    def sample_ids(self, store: Store) -> list[str]:
        return [row["sample_id"] for row in store.rows(SELECTED, vars(self))]


def narrowing(selection: RowSelection | None) -> tuple[str, dict[str, object]]:
    """A condition on sample_id that keeps a query to these rows, and its parameters. None keeps every row."""
    return (f"sample_id IN (SELECT sample_id FROM ({SELECTED}))", vars(selection)) if selection else ("true", {})
