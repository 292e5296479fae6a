"""What mining and labelling found, as the few numbers and examples that a report shows, however many rows there are."""

import base64
import io
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass

from ..attribution.agreement import wilson_interval
from ..core.errors import RowError
from ..core.records import Cause, Question, diagnosed
from ..data.images.pixels import decode_image, shrunk
from ..store.database import Store
from ..store.runs import ON_VLLM
from ..store.sources import QuestionMaker
from ..store.spool import Row

MAX_GROUPS = 12
EXAMPLES_PER_CAUSE = 3
_THUMBNAIL, _IMAGES_SHOWN = (560, 420), 2
_NO_FAILURES = [Cause.NOT_A_FAILURE.value, Cause.BAD_QUESTION.value]

_CAUSES_BY = """
SELECT coalesce({column}, '(none)') AS name, cause, count(*) AS n
FROM (SELECT sample_id, cause FROM causes WHERE run_id = ?) JOIN samples USING (sample_id) GROUP BY ALL
"""

_DIFFICULTY = """
SELECT round(pass_rate * 4) / 4 AS pass_rate, coalesce(cause, 'unlabelled') AS cause, count(*) AS n
FROM results LEFT JOIN (SELECT run_id, sample_id, cause FROM causes) USING (run_id, sample_id)
WHERE run_id = ? AND result = 'failed' AND pass_rate IS NOT NULL GROUP BY ALL ORDER BY ALL
"""

# Bands that double in length.
_LENGTHS = """
SELECT (2 ** floor(log2(greatest(tokens, 1))))::INTEGER AS least, count(*) AS n, count_if(result = 'solved') AS solved
FROM results JOIN (SELECT run_id, input_id, tokens FROM responses WHERE rollout = 0) USING (run_id, input_id)
WHERE run_id = ? AND tokens IS NOT NULL GROUP BY ALL ORDER BY ALL
"""

_EXAMPLE_IDS = """
SELECT sample_id FROM causes WHERE run_id = ? AND cause IN ('perception', 'reasoning')
QUALIFY row_number() OVER (PARTITION BY cause ORDER BY sample_id) <= ?
"""

# A query of its own, so that only these rows' texts are read.
_EXAMPLES = """
SELECT cause, teacher, teacher_key, evidence, source, question, choices, answer, also_accepted, images, response
FROM (
    SELECT run_id, sample_id, cause, teacher, teacher_key, evidence FROM causes
    WHERE run_id = ? AND list_contains(?, sample_id)
)
JOIN samples USING (sample_id) JOIN responses USING (run_id, input_id)
WHERE rollout = 0 ORDER BY cause, sample_id
"""

_LABELLERS = """
SELECT
    count(DISTINCT sample_id) FILTER (teacher_key = 'person') AS by_person,
    count(*) FILTER (teacher_key != 'person') > 0 AS any_by_model
FROM causes
"""

# Each question of an evaluation that both models have a score for, with how the base did on it.
_PAIRED = f"""
WITH roles AS (
    SELECT
        position, sample_id,
        max(score) FILTER (role = 'base') AS before, max(score) FILTER (role = 'model') AS after
    FROM scores WHERE evaluation_id = $evaluation AND seen = $seen GROUP BY position, sample_id
), base_causes AS (
    SELECT sample_id, arg_max(cause, (teacher_key = 'person', labelled_at)) AS cause
    FROM causes JOIN runs USING (run_id)
    WHERE settings->>'identity' IN (
        SELECT prefix || replace(settings->>'identity', '{ON_VLLM}', '')
        FROM runs, (VALUES (''), ('served ')) AS kinds(prefix)
        WHERE run_id IN (SELECT run_id FROM marks WHERE evaluation_id = $evaluation AND role = 'base')
    )
    GROUP BY ALL
), paired AS (
    SELECT
        position, sample_id, (before >= 0.5) != (after >= 0.5) AS changed,
        CASE WHEN before >= 0.5 THEN 'solved' ELSE coalesce(cause, 'unlabelled') END AS was
    FROM roles LEFT JOIN base_causes USING (sample_id) WHERE before IS NOT NULL AND after IS NOT NULL
)
"""

_CHANGES = f"""{_PAIRED}
SELECT was, count(*) AS n, count_if(changed) AS changed FROM paired GROUP BY was ORDER BY was = 'solved', was
"""

# Only the workspace's own rows have their images at hand, so they come first.
_CHANGED_EXAMPLES = f"""{_PAIRED}, chosen AS (
    SELECT position, sample_id, was FROM paired WHERE changed AND NOT list_contains($left_out, was)
    QUALIFY row_number() OVER (
        PARTITION BY was = 'solved' ORDER BY sample_id NOT IN (SELECT sample_id FROM sample_index), sample_id, position
    ) <= $each
), answers AS (
    SELECT
        position, question, answer,
        max(response) FILTER (role = 'base') AS before, max(response) FILTER (role = 'model') AS after
    FROM scores SEMI JOIN chosen USING (position) WHERE evaluation_id = $evaluation GROUP BY position, question, answer
)
SELECT was, answers.*, source, coalesce(choices, []) AS choices, also_accepted, images
FROM chosen JOIN answers USING (position) LEFT JOIN samples USING (sample_id)
ORDER BY was = 'solved', sample_id
"""


@dataclass(frozen=True)
class Tally:
    name: str
    hits: int
    total: int

    @property
    def share(self) -> float:
        return self.hits / self.total

    @property
    def interval(self) -> tuple[float, float]:
        return wilson_interval(self.hits, self.total)


def perception_rates(counts: dict[str, dict[str, int]]) -> list[Tally]:
    """Of each group's perception and reasoning failures, the perception ones. The smallest groups are merged."""
    rates = [Tally(name, causes.get(Cause.PERCEPTION, 0), diagnosed(causes)) for name, causes in counts.items()]
    rates = sorted((rate for rate in rates if rate.total), key=lambda rate: (-rate.total, rate.name))
    if len(rates) > MAX_GROUPS:
        rest = rates[MAX_GROUPS - 1 :]
        rates[MAX_GROUPS - 1 :] = [
            Tally(f"{len(rest):,} others", sum(r.hits for r in rest), sum(r.total for r in rest))
        ]
    return rates


def causes_by(store: Store, run_id: str, column: str) -> list[Tally]:
    counts: dict[str, dict[str, int]] = defaultdict(dict)
    for row in store.rows(_CAUSES_BY.format(column=column), [run_id]):
        counts[row["name"]][row["cause"]] = row["n"]
    return perception_rates(counts)


def difficulty(store: Store, run_id: str) -> dict[float, dict[str, int]]:
    """Failures by pass rate, to the nearest quarter, and then by cause."""
    counts: dict[float, dict[str, int]] = defaultdict(lambda: dict.fromkeys(("perception", "reasoning", "other"), 0))
    for row in store.rows(_DIFFICULTY, [run_id]):
        bar = counts[row["pass_rate"]]
        bar[row["cause"] if row["cause"] in bar else "other"] += row["n"]
    return dict(counts)


def accuracy_by_length(store: Store, run_id: str) -> list[Tally]:
    return [
        Tally(f"{row['least']}–{2 * row['least'] - 1}" if row["least"] > 1 else "1", row["solved"], row["n"])
        for row in store.rows(_LENGTHS, [run_id])
    ]


def example_failures(store: Store, run_id: str) -> list[Row]:
    """By their hashes, so at random and not picked."""
    make_question = QuestionMaker(store)
    ids = [row["sample_id"] for row in store.rows(_EXAMPLE_IDS, [run_id, EXAMPLES_PER_CAUSE])]
    rows = store.rows(_EXAMPLES, [run_id, ids]) if ids else []
    return [row | {"thumbnails": _thumbnails(make_question(row))} for row in rows]


def _thumbnails(question: Question) -> list[str]:
    urls = []
    for picture in question.pictures[:_IMAGES_SHOWN]:
        with suppress(RowError):  # The data may be on another machine; the rest of the report still stands.
            image = shrunk(decode_image(picture.read()), _THUMBNAIL)
            image.save(encoded := io.BytesIO(), "WEBP", quality=82)
            urls.append(f"data:image/webp;base64,{base64.b64encode(encoded.getvalue()).decode()}")
    return urls


def labellers(store: Store) -> Row:
    """How many rows have a person's label as their cause, and whether any has a model's."""
    return store.rows(_LABELLERS)[0]


def changes(store: Store, evaluation_id: str, seen: bool) -> tuple[list[Tally], list[Tally]]:
    """For the base's failures of each cause, how many are now right; for its solved rows, how many are now wrong.

    Second come the rows whose label says that the base did not fail, so that there was nothing to fix.
    """
    rows = store.rows(_CHANGES, {"evaluation": evaluation_id, "seen": seen})
    rates = [Tally(row["was"], row["changed"], row["n"]) for row in rows]
    return [r for r in rates if r.name not in _NO_FAILURES], [r for r in rates if r.name in _NO_FAILURES]


def changed_examples(store: Store, evaluation_id: str, seen: bool) -> list[Row]:
    """Some that were fixed, and then some that broke. `source` is None for a row that is not in the workspace."""
    make_question = QuestionMaker(store)
    given = {"evaluation": evaluation_id, "seen": seen, "left_out": _NO_FAILURES, "each": EXAMPLES_PER_CAUSE}
    return [
        row | {"thumbnails": _thumbnails(make_question(row)) if row["images"] else []}
        for row in store.rows(_CHANGED_EXAMPLES, given)
    ]


def routed_answers(store: Store, evaluation_id: str, seen: bool) -> list[Row]:
    """A few answers with each token's routes, from as many categories as there are."""
    return store.rows(
        "SELECT question, answer, score, pieces, routes FROM scores "
        "WHERE evaluation_id = ? AND seen = ? AND role = 'model' AND routes IS NOT NULL AND score IS NOT NULL "
        "ORDER BY row_number() OVER (PARTITION BY category ORDER BY sample_id), sample_id LIMIT 4",
        [evaluation_id, seen],
    )
