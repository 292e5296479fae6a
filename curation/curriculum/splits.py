"""Which rows train and which validate. An image's side is decided once, and holds for every later curriculum."""

import logging
from collections.abc import Iterable
from pathlib import Path

import polars as pl
import pyarrow as pa
from duckdb import DuckDBPyConnection

from ...core.errors import GproError
from ...core.layout import Layout
from ...data.curriculum_folder import MANIFEST_FILE, read_examples, read_manifest
from ...data.seen_rows import SEEN_FILE, SeenRows
from ...store.database import Store

log = logging.getLogger(__name__)

VALIDATION_SHARE = 0.2
MAX_VALIDATION_ROWS = 500
SMALLEST_POOL_TO_SPLIT = 10

# A later row, or a copy found later, can join two groups of different sides. The joined group is then no fair
# test, and its validation images must still not be trained on, so the rows that show them are on neither side.
# `turn` is a fixed random order of groups, unrelated to the one that holds rows out.
_SIDES = """
WITH validated AS (
    SELECT DISTINCT sample_id FROM (SELECT sample_id, unnest(group_keys) AS key FROM source_rows)
    SEMI JOIN (FROM sides WHERE side = 'validation') USING (key)
), groups AS (
    SELECT group_id, bool_or(side = 'train') AS trains FROM sides JOIN key_groups USING (key) GROUP BY group_id
)
SELECT
    sample_id, md5('validation' || group_id) AS turn,
    CASE
        WHEN trains AND sample_id IN (FROM validated) THEN 'neither' WHEN trains THEN 'train'
        WHEN NOT trains THEN 'validation'
    END AS side
FROM sample_index SEMI JOIN pool USING (sample_id) LEFT JOIN groups USING (group_id)
"""

_FIX = """
INSERT INTO sides
SELECT DISTINCT key, side FROM key_groups JOIN decided USING (group_id) ANTI JOIN sides USING (key)
"""


def with_sides(database: DuckDBPyConnection, pool: pl.DataFrame) -> pl.DataFrame:
    """`pool`, which has sample_id and group_id, with each row's `side` and `turn`. Nothing is stored yet."""
    database.register("pool", pool.select("sample_id").to_arrow())
    return decide_sides(pool.join(pl.DataFrame(database.sql(_SIDES).to_arrow_table()), on="sample_id"))


def validation_size(rows: int) -> int:
    return min(int(VALIDATION_SHARE * rows), MAX_VALIDATION_ROWS) if rows >= SMALLEST_POOL_TO_SPLIT else 0


def decide_sides(pool: pl.DataFrame) -> pl.DataFrame:
    """Fill in `side` where it is null. Of the groups that do not train yet, the first in `turn` validate."""
    wanted = validation_size(len(pool))
    groups = pool.filter(pl.col("side").fill_null("validation") == "validation").group_by("turn").len().sort("turn")
    first = groups.filter(pl.col("len") <= wanted).filter(pl.col("len").cum_sum() <= wanted)["turn"].to_list()
    side = pl.when(pl.col("turn").is_in(first)).then(pl.lit("validation")).otherwise(pl.lit("train"))
    return pool.with_columns(pl.col("side").fill_null(side))


def validation_ids(pool: pl.DataFrame) -> list[str]:
    """As the rows come, and not by kind, so that a score on them stands for the whole pool."""
    rows = pool.filter(pl.col("side") == "validation").sort("turn", "sample_id")
    return rows["sample_id"].head(MAX_VALIDATION_ROWS).to_list()


def fix_sides(database: DuckDBPyConnection, pool: pl.DataFrame) -> None:
    decided = pool.filter(pl.col("side") != "neither").select("group_id", "side").unique()
    database.register("decided", decided.to_arrow())
    database.execute(_FIX)


def adopt_earlier_sides(store: Store) -> None:
    """Take over the sides of what was built before sides were stored. An image that ever trained stays there."""
    if store.rows("FROM sides LIMIT 1"):
        return
    sides: dict[str, str] = {}
    for folder in _curricula(store.layout):
        try:
            for split, files in read_manifest(folder).files.items():
                for example in read_examples(folder, files):
                    for key in [picture.digest for picture in example.question.pictures] or [example.question.input_id]:
                        sides[key] = "train" if sides.get(key) == "train" else split
        except GproError as error:
            log.warning("An earlier curriculum cannot be read, so its rows may now validate. %s", error)
    # A checkpoint outlives its curriculum, but does not say which of its images only validated.
    for file in store.layout.checkpoints.folder.glob(f"[!.]*/{SEEN_FILE}"):
        sides = dict.fromkeys(SeenRows.of_checkpoint(file.parent).images, "train") | sides
    if sides:
        with store.open() as database:
            database.register("earlier", pa.table({"key": list(sides), "side": list(sides.values())}))
            database.execute("INSERT INTO sides FROM earlier ANTI JOIN sides USING (key)")


def _curricula(layout: Layout) -> Iterable[Path]:
    folders = {*layout.curricula.folder.glob("[!.]*"), layout.curricula.latest()}
    return sorted(folder for folder in folders if folder and (folder / MANIFEST_FILE).is_file())
