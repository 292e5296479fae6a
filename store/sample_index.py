"""Deriving the distinct samples from all sources' rows: duplicates merged, groups found, test rows reserved."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import pyarrow as pa
from duckdb import DuckDBPyConnection

# A group that grows keeps its name, or its lot for holdout would be drawn again.
_GROUP = """
CREATE OR REPLACE TEMP TABLE roots AS
SELECT key, first(key) OVER (PARTITION BY least_key ORDER BY group_id IS NULL, key) AS root
FROM linked LEFT JOIN (SELECT DISTINCT group_id FROM key_groups) ON key = group_id;

DELETE FROM key_groups;
INSERT INTO key_groups
FROM roots UNION ALL
SELECT key, key FROM (SELECT DISTINCT group_keys[1] AS key FROM source_rows) ANTI JOIN roots USING (key);

CREATE OR REPLACE TEMP TABLE grouped AS
SELECT
    source, position, sample_id, input_id, coalesce(root, group_keys[1]) AS group_id,
    (solution IS NOT NULL)::INTEGER + (description IS NOT NULL OR len(facts) > 0)::INTEGER AS extras
FROM source_rows LEFT JOIN roots ON roots.key = group_keys[1]
"""

_RESERVE = """
CREATE OR REPLACE TEMP TABLE held_groups AS
SELECT group_id FROM grouped JOIN sources USING (source)
WHERE holdout > 0 AND ('0x' || md5(group_id)[:8])::BIGINT < holdout * 4294967296
UNION
SELECT coalesce(root, key) FROM reserved_keys LEFT JOIN roots USING (key);

INSERT INTO reserved_keys
(SELECT group_id FROM held_groups UNION SELECT key FROM roots SEMI JOIN held_groups ON root = group_id)
EXCEPT FROM reserved_keys;
"""

# Of duplicates, the one that brings a solution or probe material is kept. A sample's place is its rank in
# its source, in the order of its hash, as a share of that source. Any first N are then a random sample
# in which each source has its proportion.
_INDEX = """
DELETE FROM sample_index;
INSERT INTO sample_index
WITH kept AS (
    FROM grouped JOIN (SELECT source, added_at FROM sources) USING (source) ANTI JOIN leaks USING (input_id)
    QUALIFY row_number() OVER (PARTITION BY sample_id ORDER BY extras DESC, added_at, source, position) = 1
)
SELECT
    sample_id, input_id, source, position, group_id, group_id IN (FROM held_groups),
    (row_number() OVER (PARTITION BY source ORDER BY input_id, sample_id) - 1) / count(*) OVER (PARTITION BY source)
FROM kept;
DROP TABLE roots;
DROP TABLE grouped;
DROP TABLE held_groups;
"""


class Copies(NamedTuple):
    """The digest and phash of images that were just searched for copies, and the pairs of digests found."""

    compared: pa.Table
    pairs: list[tuple[str, str]]


def connected_roots(links: Iterable[Sequence[str]]) -> dict[str, str]:
    """For each key, the least key that it is linked to through any chain."""
    parents: dict[str, str] = {}

    def root(key: str) -> str:
        while (parent := parents.setdefault(key, key)) != key:
            parents[key] = key = parents[parent]
        return key

    for keys in links:
        roots = {root(key) for key in keys}
        parents.update(dict.fromkeys(roots, min(roots)))
    return {key: root(key) for key in parents}


def rebuild_sample_index(database: DuckDBPyConnection, copies: Copies | None = None) -> None:
    if copies:
        database.from_arrow(copies.compared).insert_into("compared_images")
    if copies and copies.pairs:
        database.from_arrow(pa.table(list(zip(*copies.pairs, strict=True)), ["digest", "other"])).insert_into(
            "image_copies"
        )
    links = database.execute(
        "SELECT group_keys FROM source_rows WHERE len(group_keys) > 1 UNION SELECT [digest, other] FROM image_copies"
    ).fetchall()
    roots = connected_roots(keys for (keys,) in links)
    columns = {"key": pa.array(roots, pa.string()), "least_key": pa.array(roots.values(), pa.string())}
    database.register("linked", pa.table(columns))
    for script in (_GROUP, _RESERVE, _INDEX):
        database.execute(script)
    database.unregister("linked")
