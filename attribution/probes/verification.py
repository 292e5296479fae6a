"""Putting a teacher's visual facts to the student. A teacher reads values far better than it judges a response."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from ...core.errors import GproError
from ...core.interrupts import Interrupted
from ...core.records import Cause, Fact, Reply
from ...inference.engine import may_charge
from ...store.database import Store
from ...store.runs import Run
from ..failures import Failure, Label, failures_by_id
from .by_facts import by_facts, checkable
from .experiment import Experiment, StartBackend, run_experiments, working_of
from .wording import only_looks
from .working import is_bare, numbers_in, readings

log = logging.getLogger(__name__)

_LABELS_WITH_FACTS = """
SELECT sample_id, cause, facts FROM attributions
WHERE run_id = ? AND teacher_key = ? AND cause IN ('perception', 'reasoning') AND len(facts) > 0
"""


def verify_labels(store: Store, run: Run, teacher_key: str, start_student: StartBackend, *, insist: bool) -> None:
    """The teacher's labels stay as they are. The view `causes` follows the probes wherever those find a cause.

    Unless the user `insist`s, this is done only if the student is at hand, and costs nothing to ask.
    """
    rows = {row["sample_id"]: row for row in store.rows(_LABELS_WITH_FACTS, [run.run_id, teacher_key])}
    experiments = {
        sample_id: verification(replace(failure, facts=facts), Cause(rows[sample_id]["cause"]))
        for sample_id, failure in failures_by_id(store, run.run_id, list(rows)).items()
        if failure.question.pictures and checkable(facts := tuple(Fact(**fact) for fact in rows[sample_id]["facts"]))
    }
    if not experiments and insist:
        raise GproError("This teacher's labels hold no visual facts to verify. Use a teacher that takes --prompt full.")
    if experiments and not insist and may_charge(run):
        log.info("Add --verify to check these labels by asking %s. Its server may charge for that.", run.model)
        return
    try:
        labels = run_experiments(store, run, start_student, list(experiments.values()))
    except GproError as error:
        if insist or isinstance(error, Interrupted):
            raise
        log.info("The labels were not checked by probes, as the student cannot be asked here. %s", error)
        return
    key = {"run_id": run.run_id, "teacher_key": teacher_key}
    store.write(
        verifications=[
            key | {"sample_id": sample_id, "cause": label.cause, "evidence": label.evidence}
            for sample_id, label in zip(experiments, labels, strict=True)
        ]
    )


def verification(failure: Failure, judged: Cause) -> Experiment:
    """What a response shows counts for more than a probe, which is another attempt at reading.

    So a fact whose value is in the working is not asked. And right replies do not clear a student whose working, or
    whose answer to a mere look-up, the teacher found to be a misreading.
    """
    working = working_of(failure)
    has_working = not is_bare(working)
    read = (
        {each.number for each in readings(working)} - set(numbers_in(failure.question.text)) if has_working else set()
    )
    unstated = tuple(fact for fact in failure.facts if not (numbers := set(numbers_in(fact.answer))) or numbers - read)
    probes = by_facts(replace(failure, facts=unstated), as_mined=False)
    may_have_slipped = judged is Cause.PERCEPTION and (has_working or only_looks(failure.question.text))

    def conclude(replies: Sequence[Reply]) -> Label:
        if (label := probes.conclude(replies)).cause is Cause.REASONING and may_have_slipped:
            return Label(Cause.UNCLEAR, evidence="It can read every fact, but may have misread one in its response.")
        return label

    return replace(probes, conclude=conclude)
