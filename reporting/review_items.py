"""What the review page shows, and the labels that a person gives there."""

from collections.abc import Mapping
from typing import Any

from cachetools import LRUCache
from duckdb import DuckDBPyConnection

from ..attribution.failures import PERSON, Label
from ..core.records import Cause, Question
from ..data.images.pixels import image_to_send
from ..store.database import Store, fetch_rows
from ..store.runs import Run
from ..store.sources import QuestionMaker

PAGE_ROWS = 50
_FILTERS = ("source", "cause", "reviewed")

_MATCHING = """
SELECT sample_id, run_id, input_id, place, pass_rate, cause, teacher
FROM results LEFT JOIN (SELECT run_id, sample_id, cause, teacher FROM causes) USING (run_id, sample_id)
WHERE run_id = $run_id AND result = 'failed' AND $source IN ('', source)
    AND $cause IN ('', coalesce(cause, 'unlabelled'))
    AND $reviewed IN ('', if(teacher = 'person', 'yes', 'no'))
"""

# By its sample id or the user's own. Sources may share an id, so a row that matches the filters is preferred.
_FIND = f"""
SELECT sample_id FROM samples SEMI JOIN (FROM results WHERE run_id = $run_id AND result = 'failed') USING (sample_id)
WHERE $name IN (sample_id, id) ORDER BY sample_id NOT IN (SELECT sample_id FROM ({_MATCHING})), place LIMIT 1
"""

_COUNTS = f"""
SELECT
    count(*) AS total, count(*) FILTER (sample_id = $anchor) AS found,
    count(*) FILTER (
        (place, sample_id) < (SELECT (place, sample_id) FROM sample_index WHERE sample_id = $anchor) AND $anchor != ''
    ) AS earlier
FROM ({_MATCHING})
"""

_PAGE = f"""
SELECT
    sample_id, source, id, question, choices, answer, also_accepted, images, response, reasoning, pass_rate, cause,
    teacher
FROM (
    FROM ({_MATCHING}) ORDER BY place, sample_id LIMIT $rows OFFSET $start
) page
JOIN (FROM responses WHERE rollout = 0) USING (run_id, input_id)
JOIN samples USING (sample_id)
ORDER BY page.place, sample_id
"""

_OPINIONS = """
SELECT
    sample_id, teacher, cause, subtype, evidence, wrong_passage, facts, solution, probe_cause, probe_evidence, verdict,
    coalesce(verdict != 'failed' OR overruled, true) AS counts
FROM attributions
LEFT JOIN (SELECT teacher_key, verdict, overruled FROM audits WHERE decides) USING (teacher_key)
LEFT JOIN (SELECT run_id, sample_id, teacher_key, probe_cause, probe_evidence FROM verified)
    USING (run_id, sample_id, teacher_key)
WHERE run_id = $run_id AND list_contains($sample_ids, sample_id) AND teacher_key != 'person'
ORDER BY NOT counts, cause = 'unclear', verdict IS NOT DISTINCT FROM 'failed', labelled_at DESC, teacher_key
"""

_HABITS = "SELECT sample_id, habit FROM habits WHERE run_id = $run_id AND list_contains($sample_ids, sample_id)"


def _find(database: DuckDBPyConnection, filters: dict[str, str], name: str | None) -> str:
    """Its sample id, or nothing if no failure has that name."""
    rows = fetch_rows(database, _FIND, filters | {"name": name}) if name else []
    return rows[0]["sample_id"] if rows else ""


class ReviewItems:
    def __init__(self, store: Store, run: Run) -> None:
        self._store, self._run = store, run
        self._shown: LRUCache[str, Question] = LRUCache(100_000)

    def page(self, request: Mapping[str, str]) -> dict[str, Any]:
        """Rows that match `source`, `cause` and `reviewed`, from a `row` or `number` on, or `after` or `before` a row.

        Paging follows a row, not a count: relabelling takes rows out of a filter, which would shift every offset.
        """
        make_question = QuestionMaker(self._store)
        filters = {"run_id": self._run.run_id} | {name: request.get(name, "") for name in _FILTERS}
        with self._store.open() as database:
            anchor = request.get("after") or request.get("before") or _find(database, filters, request.get("row"))
            total, found, earlier = fetch_rows(database, _COUNTS, filters | {"anchor": anchor})[0].values()
            if "after" in request:
                start, count = earlier + found, PAGE_ROWS
            elif "before" in request:
                start, count = max(0, earlier - PAGE_ROWS), min(earlier, PAGE_ROWS)
            else:
                wanted = earlier if anchor else int(request.get("number", 1)) - 1
                start, count = max(0, min(wanted, total - 1)), PAGE_ROWS
            rows = fetch_rows(database, _PAGE, filters | {"start": start, "rows": count})
            sources = database.execute("SELECT source FROM sources ORDER BY added_at").fetchall()
            ids = [row["sample_id"] for row in rows]
            shown = {"run_id": self._run.run_id, "sample_ids": ids}
            opinions = fetch_rows(database, _OPINIONS, shown) if ids else []
            habits = dict(database.execute(_HABITS, shown).fetchall()) if ids else {}
        for row in rows:
            self._shown[row["sample_id"]] = make_question(row)
            row["images"], row["habit"] = len(row["images"]), habits.get(row["sample_id"])
            row["opinions"] = [opinion for opinion in opinions if opinion["sample_id"] == row["sample_id"]]
        return {
            "model": self._run.model,
            "sources": [name for (name,) in sources],
            "total": total,
            "start": start,
            "found": bool(found),
            "items": rows,
        }

    def image(self, sample_id: str, number: int) -> tuple[str, bytes]:
        """The pixels that the student saw."""
        return image_to_send(self._shown[sample_id].pictures[number], self._run.ask.image_fit)

    def relabel(self, change: Mapping[str, Any]) -> None:
        """A cause of None takes the person's label back."""
        sample_id, cause = self._shown[change["sample_id"]].sample_id, change["cause"]
        label = Label(None if cause is None else Cause(cause))
        self._store.write(labels=[label.row(self._run.run_id, sample_id, PERSON, PERSON)])
