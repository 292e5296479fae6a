"""What the review page shows, and the labels that a person gives there."""

from collections.abc import Mapping
from typing import Any

from cachetools import LRUCache

from ..attribution.failures import PERSON, Label
from ..core.records import Cause, Question
from ..data.images import image_to_send
from ..store.database import Store, fetch_rows
from ..store.runs import Run
from ..store.sources import QuestionMaker

PAGE_ROWS = 50

_MATCHING = """
SELECT sample_id, run_id, input_id, place, pass_rate, cause, teacher
FROM results LEFT JOIN (SELECT run_id, sample_id, cause, teacher FROM causes) USING (run_id, sample_id)
WHERE run_id = $run_id AND result = 'failed' AND $source IN ('', source)
    AND $cause IN ('', coalesce(cause, 'unlabelled'))
"""

# Pages follow a row, not a count: relabelling takes rows out of a filter, which would shift every offset.
_PAGE = f"""
SELECT
    sample_id, source, id, question, choices, answer, also_accepted, images, response, reasoning, pass_rate, cause,
    teacher
FROM (
    FROM ({_MATCHING})
    WHERE $after = '' OR (place, sample_id) > (SELECT (place, sample_id) FROM sample_index WHERE sample_id = $after)
    ORDER BY place, sample_id LIMIT $rows
) page
JOIN (FROM responses WHERE rollout = 0) USING (run_id, input_id)
JOIN samples USING (sample_id)
ORDER BY page.place, sample_id
"""

_OPINIONS = """
SELECT sample_id, teacher, cause, subtype, evidence, wrong_passage, facts, solution, probe_cause
FROM attributions
LEFT JOIN (SELECT run_id, sample_id, teacher_key, probe_cause FROM verified) USING (run_id, sample_id, teacher_key)
WHERE run_id = $run_id AND list_contains($sample_ids, sample_id) AND teacher_key != 'person'
ORDER BY cause = 'unclear', labelled_at DESC, teacher_key
"""


class ReviewItems:
    def __init__(self, store: Store, run: Run) -> None:
        self._store, self._run = store, run
        self._shown: LRUCache[str, Question] = LRUCache(100_000)

    def page(self, source: str, cause: str, after: str) -> dict[str, Any]:
        make_question = QuestionMaker(self._store)
        filters = {"run_id": self._run.run_id, "source": source, "cause": cause}
        with self._store.open() as database:
            rows = fetch_rows(database, _PAGE, filters | {"after": after, "rows": PAGE_ROWS})
            total = fetch_rows(database, f"SELECT count(*) AS n FROM ({_MATCHING})", filters)[0]["n"]
            sources = database.execute("SELECT source FROM sources ORDER BY added_at").fetchall()
            ids = [row["sample_id"] for row in rows]
            opinions = fetch_rows(database, _OPINIONS, {"run_id": self._run.run_id, "sample_ids": ids}) if ids else []
        for row in rows:
            self._shown[row["sample_id"]] = make_question(row)
            row["images"] = len(row["images"])
            row["opinions"] = [opinion for opinion in opinions if opinion["sample_id"] == row["sample_id"]]
        return {"model": self._run.model, "sources": [name for (name,) in sources], "total": total, "items": rows}

    def image(self, sample_id: str, number: int) -> tuple[str, bytes]:
        """The pixels that the student saw."""
        return image_to_send(self._shown[sample_id].pictures[number], self._run.ask.image_fit)

    def relabel(self, change: Mapping[str, Any]) -> None:
        """A cause of None takes the person's label back."""
        sample_id, cause = self._shown[change["sample_id"]].sample_id, change["cause"]
        label = Label(None if cause is None else Cause(cause))
        self._store.write(labels=[label.row(self._run.run_id, sample_id, PERSON, PERSON)])
