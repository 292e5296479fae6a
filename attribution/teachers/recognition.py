"""Recognising a served teacher by its stored replies."""

import asyncio
from dataclasses import replace
from functools import partial

from ...core.errors import RowError
from ...core.settings import ImageFit
from ...remote.endpoints import Endpoint
from ...remote.recognition import ParsedReply, Replay, ServedName, is_providers_name, last_met, recognise
from ...remote.spending import Budget, MeteredClient, needs_consent
from ...store.database import Store
from ...store.runs import Purpose, answered_runs
from ..failures import AUDIT_FIT, AUDIT_RUN, Failure, failures_by_id
from ..planted import planted_failures
from .labelling import RequestOptions
from .teacher import Teacher

REPLAYS = 24

_REPLIES = """
SELECT sample_id, reply, cause FROM labels
WHERE teacher_key = $key AND run_id = $run_id AND reply != '' AND (cause IS NOT NULL OR problem = 'invalid reply')
    AND (list_contains($planted, sample_id) OR sample_id IN (SELECT sample_id FROM sample_index))
ORDER BY cause IS NULL, row_number() OVER (PARTITION BY cause ORDER BY sample_id), sample_id LIMIT $limit
"""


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


def _stored_replies(store: Store, key: str) -> list[tuple[ParsedReply, Failure, ImageFit]] | None:
    """Each with what the teacher was shown: a mined failure, or else a planted one."""
    labelled = {row["run_id"] for row in store.rows("SELECT DISTINCT run_id FROM labels WHERE teacher_key = ?", [key])}
    if not labelled:
        return None
    fits = {run.run_id: run.ask.image_fit for run in answered_runs(store, Purpose.MINE)} | {AUDIT_RUN: AUDIT_FIT}
    planted = {failure.question.sample_id: failure for _, failure in planted_failures(REPLAYS)}
    found: dict[str, tuple[ParsedReply, Failure, ImageFit]] = {}
    for run_id, fit in fits.items():
        if run_id in labelled and len(found) < REPLAYS:
            chosen = {"key": key, "run_id": run_id, "planted": list(planted), "limit": REPLAYS - len(found)}
            rows = store.rows(_REPLIES, chosen)
            failures = planted | failures_by_id(store, run_id, [row["sample_id"] for row in rows])
            for row in rows:
                if failure := failures.get(row["sample_id"]):
                    found.setdefault(row["sample_id"], (ParsedReply(row["reply"], row["cause"]), failure, fit))
    return list(found.values())
