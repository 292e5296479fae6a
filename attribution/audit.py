"""Scoring a teacher on failures whose cause is known: by `audit-teacher`, and before a new teacher's first labels."""

import json
import logging
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ..core.errors import GproError, RowError, UsageError
from ..core.layout import Layout, PathLike
from ..core.records import Cause
from ..core.settings import ImageFit
from ..data.images.pixels import decode_image, pixel_digest
from ..models.loader import ModelLoader
from ..store.database import Store
from ..store.runs import mined_run, now
from .accuracy import Rate
from .agreement import Confusion
from .failures import AUDIT_FIT, AUDIT_RUN, PERSON, Failure, failures_by_id, unlabelled_among
from .mmrefine import HUB_ID, mmrefine_failures
from .planted import planted_failures
from .teachers.job import Work
from .teachers.labelling import Estimate, RequestOptions, label_failures
from .teachers.recognition import recognise_teacher
from .teachers.teacher import Teacher, choose_teacher
from .trust import SHORT_AUDIT, Audit, CaseSet, Verdict, deciding_audit

log = logging.getLogger(__name__)

NO_LABEL = "no label"
PLANTED_CASES = 100

_REVIEWED = """
SELECT sample_id, cause FROM attributions JOIN sample_index USING (sample_id)
WHERE run_id = ? AND teacher_key = ? ORDER BY place, sample_id LIMIT ?
"""
_OUTCOMES = "SELECT sample_id, cause FROM labels WHERE run_id = ? AND teacher_key = ?"
_STORED = "FROM audit_results WHERE teacher_key = ? AND cases_from = ?"
_FAILED = "FROM audit_results WHERE teacher_key = ? AND verdict = 'failed' AND overruled = ?"


class AuditFailed(GproError):
    def __init__(self, teacher: str, audit: Audit) -> None:
        evidence = " ".join(
            f"Of {sum(row.values())} {cause} failures it labelled {', '.join(f'{n} {s}' for s, n in row.items())}."
            for cause, row in audit.confusion.items()
        )
        unlabelled = any(NO_LABEL in row for row in audit.confusion.values())
        super().__init__(
            f"{teacher} is no better than guessing, so it was given none of your failures. It is {audit}. {evidence} "
            + ("--retry-problems asks again where it gave no label. " if unlabelled else "")
            + "Use --teacher probe or a stronger teacher, or add --skip-audit to insist."
        )


@dataclass(frozen=True)
class AuditResult:
    """`right` is by known cause, and for `all`; there a reply with no cause is a miss.

    `deciding` is the audit that now decides whether the teacher may label, which may be another one.
    """

    teacher: str
    estimate: Estimate
    audit: Audit
    deciding: Audit | None
    confusion: Confusion
    right: dict[str, Rate]


@dataclass(frozen=True)
class _Cases:
    """Failures with their known causes, and the run under which a teacher's labels of them are kept."""

    cases_from: CaseSet
    known: Sequence[tuple[Cause, Failure]]
    location: str = ""
    run_id: str = AUDIT_RUN
    fit: ImageFit = AUDIT_FIT


class _Sitting:
    """One teacher on one set of cases. Its replies are stored as labels are, so none is paid for twice."""

    def __init__(self, store: Store, teacher: Teacher, cases: _Cases, retry_before: str | None) -> None:
        self._store, self._teacher, self._cases = store, teacher, cases
        failures = [failure for _, failure in cases.known]
        pending = partial(unlabelled_among, store, failures, cases.run_id, teacher.key, retry_before)
        self.work = Work(cases.run_id, cases.fit, pending, is_audit=True)

    def result(self) -> Audit:
        rows = self._store.rows(_OUTCOMES, [self._cases.run_id, self._teacher.key])
        said = {row["sample_id"]: row["cause"] or NO_LABEL for row in rows}
        pairs = Counter(
            (str(cause), said[failure.question.sample_id])
            for cause, failure in self._cases.known
            if failure.question.sample_id in said
        )
        confusion: Confusion = {}
        for (cause, label), count in sorted(pairs.items()):
            confusion.setdefault(cause, {})[label] = count
        return Audit.of(self._cases.cases_from, confusion)

    def record(self) -> None:
        """A result is never replaced by one on fewer cases. A person's labels change, so they are scored afresh."""
        audit, key = self.result(), self._teacher.key
        stored = [Audit.of_row(row) for row in self._store.rows(_STORED, [key, audit.cases_from])]
        if (
            audit.cases_from is CaseSet.REVIEW
            or not audit.cases
            or any(a == audit or a.cases > audit.cases for a in stored)
        ):
            return
        row = {"teacher_key": key, "teacher": self._teacher.name, "cases_from": audit.cases_from, "overruled": False}
        outcome = {"location": self._cases.location, "confusion": json.dumps(audit.confusion), "verdict": audit.verdict}
        self._store.write(audit_results=[row | outcome])


def audit_teacher(
    teacher: str,
    *,
    cases: int | None = None,
    cases_from: PathLike = CaseSet.PLANTED,
    servers: Sequence[str] = (),
    prompt: str | None = None,
    reply_tokens: int | None = None,
    concurrency: int = 16,
    max_cost: float | None = None,
    dry_run: bool = False,
    yes: bool = False,
    retry_problems: bool = False,
    workspace: PathLike | None = None,
    loader: ModelLoader | None = None,
) -> AuditResult:
    """The teacher is asked exactly as `attribute` would ask it, about 100 planted cases or all of another set.

    `cases_from` is planted, mmrefine, mmrefine=PATH, or review for the failures that a person has labelled.
    """
    if cases is not None and cases < 2:
        raise UsageError("--cases must be at least 2.")
    options = RequestOptions(concurrency, max_cost=max_cost, dry_run=dry_run, yes=yes)
    layout = Layout.at(workspace)
    chosen = choose_teacher(teacher, layout, servers, prompt, reply_tokens)
    known = _read_cases(layout, os.fspath(cases_from), cases)
    store = Store(layout, create=True)
    chosen = recognise_teacher(store, chosen, options)
    sitting = _Sitting(store, chosen, known, now() if retry_problems else None)
    if known.cases_from is CaseSet.MMREFINE and not dry_run:
        _keep_out_of_curricula(store, (failure for _, failure in known.known))
    try:
        estimate = label_failures(store, chosen, [sitting.work], options, loader)
    finally:  # What a stopped audit has shown still counts.
        if not dry_run:
            sitting.record()
    if not dry_run:
        overrule_audit(store, chosen, overruled=False)
    audit = sitting.result()
    right = {cause: Rate.of(row.get(cause, 0), sum(row.values())) for cause, row in audit.confusion.items()}
    right |= {"all": Rate.of(audit.agreed, audit.cases)} if audit.cases else {}
    return AuditResult(teacher, estimate, audit, deciding_audit(store, chosen.key), audit.confusion, right)


def _read_cases(layout: Layout, reference: str, count: int | None) -> _Cases:
    if reference == CaseSet.PLANTED:
        return _Cases(CaseSet.PLANTED, list(planted_failures(count or PLANTED_CASES)))
    if reference == CaseSet.REVIEW:
        run = mined_run(store := Store(layout))
        if not (rows := store.rows(_REVIEWED, [run.run_id, PERSON, count])):
            raise GproError(f"Nobody has labelled a failure of {run.model}. Label some with `gpro-data review` first.")
        failures = failures_by_id(store, run.run_id, [row["sample_id"] for row in rows])
        known = [(Cause(row["cause"]), failures[row["sample_id"]]) for row in rows]
        return _Cases(CaseSet.REVIEW, known, run_id=run.run_id, fit=run.ask.image_fit)
    if reference.lower() in (CaseSet.MMREFINE, HUB_ID):
        return _Cases(CaseSet.MMREFINE, mmrefine_failures(None)[:count])
    path = Path(reference.removeprefix(f"{CaseSet.MMREFINE}=")).expanduser().resolve()
    if not path.exists():
        raise UsageError(f"There is no {path}. Give --cases-from planted, review, mmrefine or mmrefine=PATH.")
    return _Cases(CaseSet.MMREFINE, mmrefine_failures(path)[:count], str(path))


def _keep_out_of_curricula(store: Store, failures: Iterable[Failure]) -> None:
    """They are a benchmark's test items, so no row that shows one of their images may be trained on."""
    digests = set()
    for content in {picture.read() for failure in failures for picture in failure.question.pictures}:
        with suppress(RowError):
            digests.add(pixel_digest(decode_image(content)))
    store.write(benchmark_images=[{"digest": digest} for digest in digests])


def with_audit(
    store: Store, teacher: Teacher, work: Work, options: RequestOptions, retry_before: str | None
) -> list[Work]:
    """`work`, after a short audit if the teacher has not passed one. A failed audit stops what comes after it."""
    earlier = deciding_audit(store, teacher.key)
    if (earlier and earlier.verdict is Verdict.PASSED) or not work.pending().total:
        return [work]
    # A teacher that failed on real cases gains nothing by passing easy ones.
    count = SHORT_AUDIT if earlier is None else earlier.cases if earlier.cases_from is CaseSet.PLANTED else 0
    sitting = _Sitting(store, teacher, _Cases(CaseSet.PLANTED, list(planted_failures(count))), retry_before)

    def conclude() -> None:
        sitting.record()
        if (audit := deciding_audit(store, teacher.key)) is None:
            raise GproError(f"The audit of {teacher.name} waits in an open batch. Add --batch to collect it.")
        if audit.verdict is not Verdict.PASSED:
            raise AuditFailed(teacher.name, audit)
        log.info("%s passed its audit. It is %s.", teacher.name, audit)

    audit = replace(sitting.work, conclude=conclude)
    if earlier is None or audit.pending().total:
        return [audit, work]
    if options.batch and not options.dry_run:  # Its open batches are paid for, so they are collected before it stops.
        return [audit]
    raise AuditFailed(teacher.name, earlier)


def overrule_audit(store: Store, teacher: Teacher, *, overruled: bool) -> None:
    """Say whether the labels of a teacher that failed are to be used all the same."""
    if rows := store.rows(_FAILED, [teacher.key, not overruled]):
        store.write(audit_results=[row | {"overruled": overruled} for row in rows])
