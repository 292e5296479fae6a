"""Recognising a served teacher by its stored replies."""

import asyncio
from dataclasses import replace
from functools import partial

from ...core.errors import RowError
from ...core.settings import ImageFit
from ...remote.client import ChatClient
from ...remote.endpoints import Endpoint
from ...remote.recognition import Said, Subject, Witness, is_providers_name, last_met, recognise
from ...remote.spending import Budget, MeteredClient
from ...store.database import Store
from ...store.runs import Purpose, answered_runs
from ..failures import AUDIT_FIT, AUDIT_RUN, Failure, failures_by_id
from ..planted import planted_failures
from .labelling import Sending
from .teacher import Teacher

WITNESSES = 24

_REPLIES = """
SELECT sample_id, reply, cause FROM labels
WHERE teacher_key = $key AND run_id = $run_id AND reply != '' AND (cause IS NOT NULL OR problem = 'invalid reply')
    AND (list_contains($planted, sample_id) OR sample_id IN (SELECT sample_id FROM sample_index))
ORDER BY cause IS NULL, row_number() OVER (PARTITION BY cause ORDER BY sample_id), sample_id LIMIT $limit
"""


def recognise_teacher(store: Store, teacher: Teacher, sending: Sending) -> Teacher:
    """`teacher`, with the key of the model that its servers now hold. A dry run sends nothing, and so guesses."""
    endpoint, key = teacher.place, f"{Purpose.TEACH} {teacher.key}"
    if not isinstance(endpoint, Endpoint):
        return teacher
    if sending.dry_run:
        return replace(teacher, variant=last_met(store, key, endpoint))
    budget = Budget(store, teacher.model, sending.max_cost)
    metered: dict[ChatClient, MeteredClient] = {}

    def connect(place: Endpoint) -> ChatClient:
        client = ChatClient(place, sending.concurrency)
        metered[client] = MeteredClient(client, store, budget, teacher.price)
        return client

    async def ask(failure: Failure, fit: ImageFit, client: ChatClient) -> Said:
        body = await asyncio.to_thread(teacher.request, failure, fit)
        reply, charges = await metered[client].complete(body, teacher.optional, teacher.size(failure, fit).most)
        store.write(charges=charges)
        if not (label := teacher.label_from_reply(reply, failure)).reply:
            raise RowError("empty reply")
        return Said(label.reply, label.cause)

    def witnesses(variant: int) -> list[Witness[ChatClient]] | None:
        if (stored := _stored_replies(store, replace(teacher, variant=variant).key)) is None:
            return None
        return [Witness(said, partial(ask, failure, fit)) for said, failure, fit in stored]

    subject = Subject(
        key,
        (teacher.model,),
        witnesses,
        connect,
        needs_consent=not sending.yes and (teacher.price is not None or not endpoint.is_on_this_machine),
        is_providers=is_providers_name(endpoint, teacher.price),
    )
    return replace(teacher, variant=recognise(store, subject, endpoint))


def _stored_replies(store: Store, key: str) -> list[tuple[Said, Failure, ImageFit]] | None:
    """Each with what the teacher was shown: a mined failure, or else a planted one."""
    labelled = {row["run_id"] for row in store.rows("SELECT DISTINCT run_id FROM labels WHERE teacher_key = ?", [key])}
    if not labelled:
        return None
    fits = {run.run_id: run.ask.image_fit for run in answered_runs(store, Purpose.MINE)} | {AUDIT_RUN: AUDIT_FIT}
    planted = {failure.question.sample_id: failure for _, failure in planted_failures(WITNESSES)}
    found: dict[str, tuple[Said, Failure, ImageFit]] = {}
    for run_id, fit in fits.items():
        if run_id in labelled and len(found) < WITNESSES:
            chosen = {"key": key, "run_id": run_id, "planted": list(planted), "limit": WITNESSES - len(found)}
            rows = store.rows(_REPLIES, chosen)
            failures = planted | failures_by_id(store, run_id, [row["sample_id"] for row in rows])
            for row in rows:
                if failure := failures.get(row["sample_id"]):
                    found.setdefault(row["sample_id"], (Said(row["reply"], row["cause"]), failure, fit))
    return list(found.values())
