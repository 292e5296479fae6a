"""Grading stored responses again, without the model, after a gold or the grader has changed."""

from ..core.iterables import batched
from ..core.progress import Progress
from ..core.records import Question, Reply
from ..grading import grader_version
from ..store.database import Store
from ..store.reuse import share_labels
from .tasks import Attempt

_UNGRADED = """
SELECT run_id, input_id, rollout, sample_id
FROM (SELECT run_id, input_id, rollout FROM responses SEMI JOIN (FROM runs WHERE purpose = 'mine') USING (run_id))
JOIN sample_index USING (input_id)
ANTI JOIN (FROM grades WHERE grader = $grader) USING (run_id, sample_id, rollout)
"""

_WITH_TEXT = f"""
SELECT run_id, rollout, sample_id, response, finish_reason, question, choices, answer, also_accepted
FROM ({_UNGRADED}) JOIN responses USING (run_id, input_id, rollout) JOIN samples USING (sample_id)
"""


def regrade(store: Store) -> int:
    """Bring every mined response's grade and labels up to date; return how many responses had to be graded."""
    share_labels(store)
    parameters = {"grader": grader_version()}
    if not store.rows(f"{_UNGRADED} LIMIT 1", parameters):
        return 0
    stale = store.snapshot(_WITH_TEXT, parameters)
    with store.draining(), Progress("Regrading", stale.count, unit="responses") as progress:
        for rows in batched(stale.rows, 2000):
            grades = []
            for row in rows:
                question = Question(row["question"], (row["answer"], *row["also_accepted"]), tuple(row["choices"]))
                attempt = Attempt.graded(question, row["rollout"], Reply(row["response"], row["finish_reason"], None))
                grades.append(attempt.grade_row(row["run_id"], row["sample_id"]))
            store.write(grades=grades)
            progress.advance(len(rows))
    return stale.count
