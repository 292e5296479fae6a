"""Attribution by experiment: finding out whether the student can read what a question depends on.

Probes label failures by themselves, or check the labels of a teacher.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from ..core.errors import GproError
from ..core.records import Cause, Fact, Grader, Question
from ..data.graders import grades_key, read_grader
from ..grading import Outcome, why_uncheckable
from ..inference.runner import answer_once
from ..inference.tasks import GREEDY, Attempt, Backend, Deliver, Task
from ..prompts.templates import builtin_template, render
from ..store.database import Store
from ..store.runs import Purpose, Run
from ..store.sources import read_sources
from ..store.spool import Row
from .failures import PROBE, Failure, Label, failures_by_id, probeable_failures


def probe_failures(
    store: Store, mined: Run, start_backend: Callable[[], Backend], failures: Sequence[Failure]
) -> list[Label]:
    """Put each failure's facts, or else its description, to the student, asked just as it was mined."""
    template = builtin_template("described")
    probes = [_probes(failure, template) for failure in failures]
    run = mined.model_copy(update={"purpose": Purpose.PROBE})
    # Sorted so that probes of one image meet in a batch.
    questions = sorted({q for row in probes for q in row}, key=lambda q: ([p.digest for p in q.pictures], q.sample_id))
    attempts = dict(zip(questions, answer_once(store, run, start_backend, questions, "Probing"), strict=True))
    return [_verdict(failure, [attempts[q] for q in row]) for failure, row in zip(failures, probes, strict=True)]


def checkable(facts: Sequence[Fact]) -> list[Fact]:
    """Against any other, such as a whole sentence, a right reply would pass for a misreading."""
    return [fact for fact in facts if not why_uncheckable(fact.answer)]


def _probes(failure: Failure, template: str) -> list[Question]:
    question = failure.question
    if not question.pictures:
        return []
    if (facts := checkable(failure.facts)) or not failure.description:
        return [Question(fact.question, (fact.answer,), pictures=question.pictures) for fact in facts]
    # The image stays, so that the added text is the only thing that differs from the failed attempt.
    return [replace(question, text=render(template, description=failure.description, question=question.text))]


def _verdict(failure: Failure, probes: Sequence[Attempt | None]) -> Label:
    if not failure.question.pictures:
        return Label(Cause.REASONING, evidence="The question has no image to misread.")
    attempts = [attempt for attempt in probes if attempt is not None]
    if len(attempts) < len(probes):
        return Label(problem="a probe could not be asked")
    if by_description := failure.description and not checkable(failure.facts):
        # Against the question as it was mined. The grader passes over what repeats a question, and the answer may
        # well repeat the description.
        attempts = [Attempt.graded(failure.question, GREEDY, attempts[0].reply)]
    if any(attempt.grade.outcome is Outcome.UNGRADED for attempt in attempts):
        return Label(problem="a probe could not be graded")
    return _by_description(attempts[0]) if by_description else _by_facts(failure, attempts)


def _by_facts(failure: Failure, attempts: Sequence[Attempt]) -> Label:
    for outcome, cause in ((Outcome.WRONG, Cause.PERCEPTION), (Outcome.NO_ANSWER, Cause.UNCLEAR)):
        for attempt in attempts:
            if attempt.grade.outcome is outcome:
                question = attempt.question
                evidence = f'Asked "{question.text}" ({question.answers[0]}), it said: {attempt.reply.text}'
                return Label(cause, evidence=evidence, facts=failure.facts)
    if len(attempts) < len(failure.facts):
        return Label(Cause.UNCLEAR, evidence="Some facts have answers that no rule can check.", facts=failure.facts)
    return Label(Cause.REASONING, evidence="It read every fact correctly.", facts=failure.facts)


def _by_description(attempt: Attempt) -> Label:
    causes = {Outcome.CORRECT: Cause.PERCEPTION, Outcome.WRONG: Cause.REASONING, Outcome.NO_ANSWER: Cause.UNCLEAR}
    cause = causes[attempt.grade.outcome]
    return Label(cause, evidence=f"Given the image's content as text, it said: {attempt.reply.text}")


def label_by_probes(store: Store, run: Run, limit: int | None, start_student: Callable[[], Backend]) -> None:
    failures = list(probeable_failures(store, run.run_id, limit).rows)
    if not failures:
        raise GproError(
            "Probes need rows with `facts` or a `description`, and no failure has either. Name one with "
            "`ingest --column description=COLUMN`, or use a teacher: --teacher gpt-4, --teacher MODEL --server URL, "
            "or a local one such as --teacher qwen2.5-vl-7b."
        )
    update_probe_labels(store, run)
    # Responses to probes are kept, so all labels are derived anew for free, and follow edited facts.
    labels = probe_failures(store, run, start_student, failures)
    stored = store.rows("FROM labels WHERE run_id = ? AND teacher_key = ?", [run.run_id, PROBE])
    unchanged = {(row["sample_id"], row["cause"], row["evidence"]) for row in stored}
    store.write(
        labels=[
            _probe_row(run, failure, label)
            for failure, label in zip(failures, labels, strict=True)
            if (failure.question.sample_id, label.cause, label.evidence) not in unchanged
        ]
    )


def _graded_by(grader: Grader) -> str:
    return f"grader {grades_key(grader)}"


def _probe_row(run: Run, failure: Failure, label: Label) -> Row:
    label = replace(label, teacher_model=_graded_by(failure.question.grader))
    return label.row(run.run_id, failure.question.sample_id, PROBE, PROBE)


class _StoredRepliesOnly:
    def work(self, run: Run, tasks: Iterable[Task], deliver: Deliver) -> None:
        """Asks nothing."""


def update_probe_labels(store: Store, run: Run) -> None:
    """Derive again, from the stored replies, the probes' labels that an older grader decided."""
    graders = {name: _graded_by(read_grader(record.grader)) for name, record in read_sources(store).items()}
    query = """
    SELECT sample_id, labelled_at
    FROM (SELECT sample_id, labelled_at, teacher_model FROM attributions WHERE run_id = ? AND teacher_key = ?)
    JOIN (SELECT sample_id, source FROM samples WHERE len(facts) > 0 OR description IS NOT NULL) USING (sample_id)
    JOIN (SELECT unnest(?::VARCHAR[]) AS source, unnest(?::VARCHAR[]) AS graded_by) USING (source)
    WHERE teacher_model IS DISTINCT FROM graded_by
    """
    rows = store.rows(query, [run.run_id, PROBE, list(graders), list(graders.values())])
    times = {row["sample_id"]: row["labelled_at"] for row in rows}
    if not times:
        return
    failures = list(failures_by_id(store, run.run_id, list(times)).values())
    # Each keeps its time, or it would overrule a teacher's label that came later.
    store.write(
        labels=[
            _probe_row(run, failure, label) | {"labelled_at": times[failure.question.sample_id].isoformat()}
            for failure, label in zip(failures, probe_failures(store, run, _StoredRepliesOnly, failures), strict=True)
            if label.cause is not None
        ]
    )


def verify_labels(store: Store, run: Run, teacher_key: str, start_student: Callable[[], Backend]) -> None:
    """Put the teacher's visual facts to the student. What that shows is kept beside the label, not in its place."""
    rows = store.rows(
        "SELECT sample_id, facts FROM attributions "
        "WHERE run_id = ? AND teacher_key = ? AND cause IN ('perception', 'reasoning') AND len(facts) > 0",
        [run.run_id, teacher_key],
    )
    by_id = failures_by_id(store, run.run_id, [row["sample_id"] for row in rows])
    failures = [
        replace(by_id[row["sample_id"]], facts=facts)
        for row in rows
        if checkable(facts := tuple(Fact(**fact) for fact in row["facts"]))
    ]
    if not failures:
        raise GproError("This teacher's labels hold no visual facts to verify. Use a teacher that takes --prompt full.")
    key = {"run_id": run.run_id, "teacher_key": teacher_key}
    store.write(
        verifications=[
            key | {"sample_id": failure.question.sample_id, "cause": label.cause, "evidence": label.evidence}
            for failure, label in zip(failures, probe_failures(store, run, start_student, failures), strict=True)
        ]
    )
