"""Work that one run takes over from another, because its settings make no difference to it."""

from collections.abc import Mapping

from .database import Store
from .runs import Purpose, Run, answered_runs

# An answer holds under another token cap if it ended by itself, short of that cap.
_REUSABLE = """
CREATE OR REPLACE TEMPORARY TABLE reusable AS
SELECT input_id FROM responses SEMI JOIN ({wanted}) USING (input_id)
WHERE run_id = $other AND rollout = 0
    AND ($other_cap = $cap OR (finish_reason = 'stop' AND ($other_cap < $cap OR tokens < $cap)))
EXCEPT SELECT input_id FROM responses WHERE run_id = $run_id AND rollout = 0
"""
# Grades follow their responses, so that a kill between the two leaves only some grading to do.
_COPY = (
    """
    INSERT INTO responses SELECT * REPLACE ($run_id AS run_id) FROM responses
    SEMI JOIN (FROM reusable WHERE hash(input_id) % $parts = $part) USING (input_id)
    WHERE run_id = $other AND rollout = 0
    """,
    """
    INSERT OR IGNORE INTO grades SELECT * REPLACE ($run_id AS run_id) FROM grades
    SEMI JOIN (FROM sample_index JOIN reusable USING (input_id) WHERE hash(input_id) % $parts = $part) USING (sample_id)
    WHERE run_id = $other AND rollout = 0
    """,
)
_ROWS_PER_TRANSACTION = 50_000  # To stay inside DuckDB's memory limit.

# What a probe shows belongs to the model, so only a run with the same greedy answers takes that over. A person's
# and a probe's label follow their newest word. A teacher's label is never replaced, but its problem is.
_SHARE_LABELS = """
INSERT OR REPLACE INTO labels
WITH mined AS (
    SELECT unnest($run_ids) AS run_id, unnest($greedy_keys) AS greedy_key
), offers AS MATERIALIZED (
    SELECT l.run_id, l.sample_id, l.teacher_key, i.input_id, taker.run_id AS taker
    FROM labels l
    JOIN mined giver USING (run_id)
    JOIN sample_index i USING (sample_id)
    JOIN mined taker ON taker.run_id != l.run_id AND (l.teacher_key != 'probe' OR taker.greedy_key = giver.greedy_key)
    LEFT JOIN labels own
        ON own.run_id = taker.run_id AND own.sample_id = l.sample_id AND own.teacher_key = l.teacher_key
    WHERE CASE
        WHEN own.run_id IS NULL THEN true
        WHEN l.teacher_key IN ('person', 'probe') THEN l.labelled_at > own.labelled_at
        ELSE own.cause IS NULL AND (l.cause IS NOT NULL OR l.labelled_at > own.labelled_at)
    END
), said AS MATERIALIZED (
    SELECT run_id, input_id, md5(to_json([response, coalesce(reasoning, ''), finish_reason])) AS said
    FROM responses SEMI JOIN offers USING (input_id) WHERE rollout = 0
), taken AS (
    SELECT o.run_id, o.sample_id, o.teacher_key, o.taker
    FROM offers o
    JOIN said given USING (run_id, input_id)
    JOIN said same ON same.run_id = o.taker AND same.input_id = o.input_id AND same.said = given.said
    JOIN labels l ON l.run_id = o.run_id AND l.sample_id = o.sample_id AND l.teacher_key = o.teacher_key
    QUALIFY row_number() OVER (
        PARTITION BY o.taker, o.sample_id, o.teacher_key
        ORDER BY l.cause IS NULL AND o.teacher_key NOT IN ('person', 'probe'), l.labelled_at DESC, o.run_id
    ) = 1
)
SELECT labels.* REPLACE (taker AS run_id) FROM labels JOIN taken USING (run_id, sample_id, teacher_key)
"""


def reuse_greedy_answers(store: Store, run: Run, wanted: str, parameters: Mapping[str, object]) -> int:
    """Copy the answers that `run` would only repeat, for the input ids of the query `wanted`. Returns how many."""
    copied = 0
    for other in _givers(store, run):
        ids = {"run_id": run.run_id, "other": other.run_id}
        caps = {"cap": run.ask.max_new_tokens, "other_cap": other.ask.max_new_tokens}
        with store.open() as database:
            ((count,),) = database.execute(_REUSABLE.format(wanted=wanted), {**parameters, **ids, **caps}).fetchall()
            parts = -(-count // _ROWS_PER_TRANSACTION)
            for part in range(parts):
                for statement in _COPY:
                    database.execute(statement, ids | {"parts": parts, "part": part})
        copied += count
    return copied


def _givers(store: Store, run: Run) -> list[Run]:
    """Mining also takes an evaluation's answers, but not from a server: each purpose tells its models apart anew."""
    others = answered_runs(store, run.purpose)
    if run.purpose is Purpose.MINE and not run.servers:
        others += [other for other in answered_runs(store, Purpose.EVALUATE) if not other.servers]
    return [
        other
        for other in others
        if other.run_id != run.run_id and other.model_copy(update={"purpose": run.purpose}).greedy_key == run.greedy_key
    ]


def share_labels(store: Store) -> None:
    """A label belongs to a question and a response, so every run that gave that response gets it."""
    if len(runs := answered_runs(store, Purpose.MINE)) > 1:
        keys = {"run_ids": [run.run_id for run in runs], "greedy_keys": [run.greedy_key for run in runs]}
        with store.open() as database:
            database.execute(_SHARE_LABELS, keys)
