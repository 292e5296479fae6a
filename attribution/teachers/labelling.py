"""Putting failures to a teacher: what it will cost, whether the user agrees, and which way to ask."""

import itertools
import logging
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from statistics import fmean

from ...core.console import Progress, require_consent
from ...core.errors import RowError, UsageError
from ...core.locks import claim
from ...inference.engine import EngineOptions, engine_for
from ...inference.keeping import keeping_engines
from ...models.loader import ModelLoader
from ...remote.endpoints import Endpoint, require_key
from ...remote.prices import BATCH_DISCOUNT, dollars_text
from ...remote.spending import Budget, cost_text, needs_consent, total_spending
from ...store.database import Store
from ..failures import AUDIT_RUN
from .job import Job, Work
from .teacher import Teacher

log = logging.getLogger(__name__)

_ROWS_SAMPLED = 200
# An audit's cases are short, so its replies stand in only until there are real ones.
_REPLY_LENGTH = """
SELECT coalesce(avg(output_tokens) FILTER (run_id != ?), avg(output_tokens)) AS mean FROM labels WHERE teacher_key = ?
"""
_OPEN_BATCHES = "SELECT teacher, teacher_key, host FROM batches WHERE outcome IS NULL"


@dataclass(frozen=True)
class RequestOptions:
    """How requests are sent and paid for."""

    concurrency: int = 16
    batch: bool = False
    queue_tokens: int | None = None
    max_cost: float | None = None
    dry_run: bool = False
    yes: bool = False

    def __post_init__(self) -> None:
        if self.concurrency < 1 or (self.max_cost is not None and not self.max_cost >= 0):
            raise UsageError("--concurrency must be at least 1, and --max-cost cannot be negative.")


@dataclass(frozen=True)
class Estimate:
    """For the `rows` still to label and the `audit_cases` together. `dollars` is None if the price is not known."""

    model: str
    host: str
    rows: int
    input_tokens: int
    output_tokens: int
    dollars: float | None
    spent_before: float
    audit_cases: int = 0


@keeping_engines()
def label_failures(
    store: Store, teacher: Teacher, works: Sequence[Work], options: RequestOptions, loader: ModelLoader | None
) -> Estimate:
    """Do the `works` in turn, unless this is a dry run. Returns the one estimate that was made for them beforehand."""
    place = teacher.place
    _check(store, teacher, options)
    if options.dry_run:
        _announce_alias(teacher)
        return _estimate(store, teacher, works, options.batch)
    with ExitStack() as stack:
        stack.enter_context(claim(store.layout.root / f"labels-{teacher.key}.lock", f"Labelling by {teacher.name}"))
        if options.max_cost is not None:
            stack.enter_context(claim(store.layout.root / "budget.lock", "Another job under --max-cost"))
        estimate = _estimate(store, teacher, works, options.batch)
        to_collect = _check_open_batches(store, teacher, options.batch)
        to_send = estimate.rows + estimate.audit_cases
        if isinstance(place, Endpoint) and (to_send or to_collect):
            require_key(place)
            _announce_alias(teacher)
            if to_send and needs_consent(place, teacher.price, options.yes):
                require_consent(_question(estimate, options))

        stack.enter_context(store.draining())
        budget = Budget(store, teacher.model, options.max_cost)
        for work in works:
            if (rows := estimate.audit_cases if work.is_audit else estimate.rows) or to_collect:
                with Progress("Auditing" if work.is_audit else "Labelling", None if to_collect else rows) as progress:
                    _ask(Job(store, teacher, work, budget, progress), options, loader)
                to_collect = False
            work.conclude()
    return estimate


def _ask(job: Job, options: RequestOptions, loader: ModelLoader | None) -> None:
    """Each way is imported here, as it brings a library that is slow to import."""
    if not isinstance(place := job.teacher.place, Endpoint):
        from .local import label_locally

        label_locally(job, engine_for(place, job.store.layout, EngineOptions(loader=loader)))
    elif options.batch:
        from .batch_api import label_in_batches

        label_in_batches(job, place, options.queue_tokens)
    else:
        from .online import label_online

        label_online(job, place, options.concurrency)


def _announce_alias(teacher: Teacher) -> None:
    if teacher.model != teacher.name:
        log.info("Using %s: on OpenAI's endpoint, %s stands for that vision model.", teacher.model, teacher.name)


def _check(store: Store, teacher: Teacher, options: RequestOptions) -> None:
    place = teacher.place
    if options.batch and not (isinstance(place, Endpoint) and len(place.urls) == 1):
        raise UsageError("--batch needs a teacher at one address that has OpenAI's Batch API.")
    if options.max_cost is not None and teacher.price is None and isinstance(place, Endpoint):
        raise UsageError(
            f"--max-cost needs the price of {teacher.model}. Add it to {store.layout.teachers_file} as "
            f'[models."{teacher.model}"] with input and output in dollars per million tokens.'
        )


def _check_open_batches(store: Store, teacher: Teacher, batch: bool) -> bool:
    """Whether this run has earlier batches to collect."""
    host = teacher.place.hosts if isinstance(teacher.place, Endpoint) else None
    rows = store.rows(_OPEN_BATCHES)
    others = [row for row in rows if not (batch and (row["teacher_key"], row["host"]) == (teacher.key, host))]
    if others:
        log.warning(
            "%d batches of %s at %s are still open. Collect them by running their --batch command again.",
            len(others),
            others[0]["teacher"],
            others[0]["host"],
        )
    return len(rows) > len(others)


def _estimate(store: Store, teacher: Teacher, works: Sequence[Work], batch: bool) -> Estimate:
    """From the first rows, which are a random sample, and from how long this teacher's replies have been."""
    rows = audit_cases = input_tokens = 0
    for work in works:
        failures, sizes = work.pending(), []
        for failure in itertools.islice(failures.rows, _ROWS_SAMPLED):
            with suppress(RowError):
                sizes.append(teacher.size(failure, work.fit).likely)
        input_tokens += round(failures.total * fmean(sizes or [0]))
        if work.is_audit:
            audit_cases += failures.total
        else:
            rows += failures.total
    seen = store.rows(_REPLY_LENGTH, [AUDIT_RUN, teacher.key])[0]["mean"]
    output_tokens = round(
        (rows + audit_cases) * (seen or min(teacher.rates.typical_output_tokens, teacher.reply_tokens))
    )
    dollars = teacher.rates.dollars(input_tokens, output_tokens) * (BATCH_DISCOUNT if batch else 1)
    is_remote = isinstance(teacher.place, Endpoint)
    return Estimate(
        model=teacher.model,
        host=teacher.place.hosts if isinstance(teacher.place, Endpoint) else "this machine",
        rows=rows,
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        dollars=None if teacher.price is None and is_remote else dollars,
        spent_before=total_spending(store),
        audit_cases=audit_cases,
    )


def _question(estimate: Estimate, options: RequestOptions) -> str:
    counts = {"audit cases": estimate.audit_cases, "failures": estimate.rows}
    what = " and, if it passes, ".join(f"{count:,} {name}" for name, count in counts.items() if count)
    cost = cost_text(estimate.dollars)
    cap = "" if options.max_cost is None else f" (stopping at {dollars_text(options.max_cost)} in all)"
    return f"Send {what} and their images to {estimate.model} at {estimate.host}, {cost}{cap}?"
