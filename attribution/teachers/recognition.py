"""Recognising a served teacher by its stored replies."""

import asyncio
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from ...core.errors import GproError, RowError
from ...core.records import Cause
from ...core.settings import ImageFit
from ...remote.endpoints import Endpoint
from ...remote.recognition import ParsedReply, Replay, ServedName, is_providers_name, last_met, recognise
from ...remote.spending import Budget, MeteredClient, needs_consent
from ...store.database import Store
from ...store.runs import Purpose, answered_runs
from ..failures import AUDIT_FIT, AUDIT_RUN, Failure, failures_by_id
from ..mmrefine import mmrefine_failures
from ..planted import planted_failures
from .labelling import RequestOptions
from .teacher import Teacher

REPLAYS = 24

_REPLIES = """
SELECT sample_id, reply, cause FROM labels
WHERE teacher_key = $key AND run_id = $run_id AND reply != '' AND (cause IS NOT NULL OR problem = 'invalid reply')
    AND (list_contains($cases, sample_id) OR sample_id IN (SELECT sample_id FROM sample_index))
ORDER BY cause IS NULL, row_number() OVER (PARTITION BY cause ORDER BY sample_id), sample_id LIMIT $limit
"""
_MMREFINE_AUDIT = "SELECT location FROM audit_results WHERE teacher_key = ? AND cases_from = 'mmrefine'"

_Stored = tuple[ParsedReply, Failure, ImageFit]  # A reply, with what the teacher was shown.


def recognise_teacher(store: Store, teacher: Teacher, options: RequestOptions) -> Teacher:
    """`teacher`, with the key of the model that its servers now hold. A dry run sends nothing, and so guesses."""
    endpoint, key = teacher.place, f"{Purpose.TEACH} {teacher.key}"
    if not isinstance(endpoint, Endpoint):
        return teacher
    if options.dry_run:
        return replace(teacher, variant=last_met(store, key, endpoint))
    budget = Budget(store, teacher.model, options.max_cost)

    def connect(place: Endpoint) -> MeteredClient:
        return MeteredClient(place, options.concurrency, store, budget, teacher.price)

    async def ask(failure: Failure, fit: ImageFit, client: MeteredClient) -> ParsedReply:
        body = await asyncio.to_thread(teacher.request, failure, fit)
        reply, charges = await client.complete_and_charge(body, teacher.optional, teacher.size(failure, fit).most)
        store.write(charges=charges)
        if not (label := teacher.label_from_reply(reply, failure)).reply:
            raise RowError("empty reply")
        return ParsedReply(label.reply, label.cause)

    def replays(variant: int) -> list[Replay[MeteredClient]] | None:
        if (stored := _stored_replies(store, replace(teacher, variant=variant).key)) is None:
            return None
        return [Replay(said, partial(ask, failure, fit)) for said, failure, fit in stored]

    subject = ServedName(
        key,
        (teacher.model,),
        replays,
        connect,
        needs_consent=needs_consent(endpoint, teacher.price, options.yes),
        is_providers=is_providers_name(endpoint, teacher.price),
    )
    return replace(teacher, variant=recognise(store, subject, endpoint))


def _stored_replies(store: Store, key: str) -> list[_Stored] | None:
    """Of mined failures, or else of an audit's cases."""
    labelled = {row["run_id"] for row in store.rows("SELECT DISTINCT run_id FROM labels WHERE teacher_key = ?", [key])}
    if not labelled:
        return None
    fits = {run.run_id: run.ask.image_fit for run in answered_runs(store, Purpose.MINE)} | {AUDIT_RUN: AUDIT_FIT}
    fits = {run_id: fit for run_id, fit in fits.items() if run_id in labelled}
    found = _replies_to(store, key, fits, planted_failures(REPLAYS))
    if not found and (audits := store.rows(_MMREFINE_AUDIT, [key])):
        with suppress(GproError):  # The copy has gone, so nothing can be replayed.
            path = audits[0]["location"]
            found = _replies_to(store, key, fits, mmrefine_failures(Path(path) if path else None))
    return found


def _replies_to(
    store: Store, key: str, fits: Mapping[str, ImageFit], audit_cases: Iterable[tuple[Cause, Failure]]
) -> list[_Stored]:
    cases = {failure.question.sample_id: failure for _, failure in audit_cases}
    found: dict[str, _Stored] = {}
    for run_id, fit in fits.items():
        if len(found) < REPLAYS:
            chosen = {"key": key, "run_id": run_id, "cases": list(cases), "limit": REPLAYS - len(found)}
            rows = store.rows(_REPLIES, chosen)
            failures = cases | failures_by_id(store, run_id, [row["sample_id"] for row in rows])
            for row in rows:
                if failure := failures.get(row["sample_id"]):
                    found.setdefault(row["sample_id"], (ParsedReply(row["reply"], row["cause"]), failure, fit))
    return list(found.values())
