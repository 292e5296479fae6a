"""`attribute --teacher probe`: choosing each failure's experiment, and storing what it shows."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

from ...core.records import Cause, Grader
from ...data.graders import grade_response, grades_key, read_grader
from ...grading import Outcome
from ...store.database import Store
from ...store.runs import Run
from ...store.selection import RowSelection
from ...store.sources import read_sources
from ...store.spool import Row
from ..failures import PROBE, Failure, Label, failures_by_id, first_failures
from .by_description import by_description, doubt_about_text
from .by_facts import by_facts, checkable
from .by_gold import by_gold
from .by_table import by_table
from .experiment import Experiment, StartBackend, StoredRepliesOnly, answer_text, run_experiments
from .second_reader import can_read_tables, tables_in
from .tables import cells_in
from .wording import only_looks

log = logging.getLogger(__name__)


def design_experiment(failure: Failure, table: str, text_doubt: Callable[[], str | None]) -> Experiment:
    """The first that applies, of those that were measured to tell the causes apart. `table` is what OCR read."""

    def settled(cause: Cause, evidence: str) -> Experiment:
        return Experiment.settled(Label(cause, evidence=evidence))

    question = failure.question
    if not question.pictures:
        return settled(Cause.REASONING, "The question has no image to misread.")
    if checkable(failure.facts):
        return by_facts(failure)
    grade = grade_response(question, failure.response)
    if grade.outcome is Outcome.NO_ANSWER:
        return settled(Cause.UNCLEAR, "It gave no answer, so there is no mistake to trace.")
    given = grade.extracted or failure.response[-80:]  # A user's own grader need not say what it read.
    if only_looks(question.text):
        wrong, gold = (answer_text(question, answer) for answer in (given, question.answers[0]))
        return settled(Cause.PERCEPTION, f"The question only asks to read or count. It answered {wrong}, not {gold}.")
    cells = cells_in(failure.description or "") or cells_in(table)
    if experiment := (by_table(failure, cells, given) if cells else None) or by_gold(failure):
        return experiment
    if not failure.description:
        return settled(Cause.UNCLEAR, "No probe can tell which values this question needs, or check them.")
    return settled(Cause.UNCLEAR, doubt) if (doubt := text_doubt()) else by_description(failure)


def _design(
    store: Store, run: Run, failures: Sequence[Failure], start: StartBackend, *, read_more: bool
) -> list[Experiment]:
    unknown = [
        failure.question.pictures[0]
        if len(failure.question.pictures) == 1
        and not (checkable(failure.facts) or cells_in(failure.description or "") or only_looks(failure.question.text))
        else None
        for failure in failures
    ]
    tables = tables_in(store, filter(None, unknown), read_more=read_more)
    text_doubt = cache(partial(doubt_about_text, store, run, start))
    return [
        design_experiment(failure, tables.get(picture, "") if picture else "", text_doubt)
        for failure, picture in zip(failures, unknown, strict=True)
    ]


def label_by_probes(
    store: Store, run: Run, limit: int | None, within: RowSelection | None, start_student: StartBackend
) -> None:
    update_probe_labels(store, run)
    failures = list(first_failures(store, run.run_id, limit, within).rows)
    experiments = _design(store, run, failures, start_student, read_more=can_read_tables())
    stored = store.rows("FROM labels WHERE run_id = ? AND teacher_key = ?", [run.run_id, PROBE])
    unchanged = {(row["sample_id"], row["cause"], row["evidence"]) for row in stored}
    undecided = 0
    # What needs no student is stored first, so that it is there even if the student cannot run here.
    for asks in (False, True):
        chosen = {f: each for f, each in zip(failures, experiments, strict=True) if bool(each.questions) == asks}
        # Replies are kept, so all labels are derived anew for free, and follow edited facts.
        labels = run_experiments(store, run, start_student, list(chosen.values()))
        undecided += sum(label.cause is Cause.UNCLEAR for label in labels)
        store.write(
            labels=[
                _probe_row(run, failure, label)
                for failure, label in zip(chosen, labels, strict=True)
                if (failure.question.sample_id, label.cause, label.evidence) not in unchanged
            ]
        )
    if undecided and not can_read_tables():
        log.info('If these images are tables, OCR finds more causes: install Tesseract, and pip install ".[ocr]"')


def _graded_by(grader: Grader) -> str:
    return f"grader {grades_key(grader)}"


def _probe_row(run: Run, failure: Failure, label: Label) -> Row:
    label = replace(label, teacher_model=_graded_by(failure.question.grader))
    return label.row(run.run_id, failure.question.sample_id, PROBE, PROBE)


def update_probe_labels(store: Store, run: Run) -> None:
    """Derive again, from the stored replies, the probes' labels that an older grader decided."""
    graders = {name: _graded_by(read_grader(record.grader)) for name, record in read_sources(store).items()}
    query = """
    SELECT sample_id, labelled_at
    FROM (SELECT sample_id, labelled_at, teacher_model FROM attributions WHERE run_id = ? AND teacher_key = ?)
    JOIN sample_index USING (sample_id)
    JOIN (SELECT unnest(?::VARCHAR[]) AS source, unnest(?::VARCHAR[]) AS graded_by) USING (source)
    WHERE teacher_model IS DISTINCT FROM graded_by
    """
    rows = store.rows(query, [run.run_id, PROBE, list(graders), list(graders.values())])
    times = {row["sample_id"]: row["labelled_at"] for row in rows}
    if not times:
        return
    failures = list(failures_by_id(store, run.run_id, list(times)).values())
    experiments = _design(store, run, failures, StoredRepliesOnly, read_more=False)
    labels = run_experiments(store, run, StoredRepliesOnly, experiments)
    outdated = Label(Cause.UNCLEAR, evidence="Its probes have changed. Run `gpro-data attribute --teacher probe`.")
    # Each keeps its time, or it would overrule a teacher's label that came later.
    store.write(
        labels=[
            _probe_row(run, failure, label if label.cause else outdated)
            | {"labelled_at": times[failure.question.sample_id].isoformat()}
            for failure, label in zip(failures, labels, strict=True)
            if label.cause or not checkable(failure.facts)
        ]
    )
