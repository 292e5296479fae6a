"""Asking a teacher through the Batch API, at half price.

A batch is written down under a tag of ours before it is created, and carries that tag. After a crash at
any step it can therefore be found again, and is never submitted twice.
"""

import logging
import math
import uuid
from contextlib import suppress

import openai
from openai.types import Batch

from ..core.errors import GproError, RowError
from ..inference.budget import BudgetReached, Reservation
from ..inference.client import ChatClient, GaveUp, Rejected
from ..inference.endpoints import Endpoint
from ..inference.workers import work_through
from ..store.spool import Row
from .batch_files import CHAT_PATH, BatchFile, BatchResults, Packer
from .failures import failures_by_id
from .jobs import AllRejected, Job

log = logging.getLogger(__name__)

FIRST_POLL_SECONDS = 1.0
LONGEST_POLL_SECONDS = 60.0
# A batch created a moment before a crash may not be listed at once.
LISTING_DELAY_SECONDS = 5.0
FRUITLESS_BATCHES_ALLOWED = 8
_ENDED = ("completed", "failed", "expired", "cancelled")
_TAG = "gpro_data_tag"
_OPEN = "FROM batches WHERE teacher_key = ? AND host = ? AND outcome IS NULL ORDER BY tag"


def label_in_batches(job: Job, endpoint: Endpoint, queue_tokens: int | None) -> None:
    """Submit, wait and collect until nothing is pending. `queue_tokens` is the account's enqueued-token limit."""
    client = ChatClient(endpoint, concurrency=1)
    try:
        work_through(client, [_Batcher(job, endpoint, client, queue_tokens)], _Batcher.run)
    except (GaveUp, Rejected) as error:
        raise GproError(f"{endpoint.hosts} failed a call of its Batch API. Run again to go on ({error})") from error


class _Batcher:
    def __init__(self, job: Job, endpoint: Endpoint, client: ChatClient, queue_tokens: int | None) -> None:
        self._job, self._endpoint, self._client = job, endpoint, client
        self._queue_tokens: float = queue_tokens or math.inf
        self._open = {row["tag"]: row for row in job.store.rows(_OPEN, [job.teacher.key, endpoint.hosts])}
        self._fruitless = 0
        self._stop: GproError | None = None  # Nothing more is submitted, but what is open is still collected.

    async def run(self) -> None:
        await self._find_unconfirmed()
        pause, may_submit = FIRST_POLL_SECONDS, True
        while True:
            if may_submit and self._stop is None:
                await self._submit_what_fits()
            if not self._open:
                break
            await self._client.sleep(pause)
            may_submit = any([await self._collect_if_ended(row) for row in list(self._open.values())])
            pause = FIRST_POLL_SECONDS * 2**self._fruitless if may_submit else 1.5 * pause
            pause = min(pause, LONGEST_POLL_SECONDS)
        if self._stop is not None:
            raise self._stop

    async def _find_unconfirmed(self) -> None:
        if unconfirmed := [row for row in self._open.values() if row["batch_id"] is None]:
            await self._client.sleep(LISTING_DELAY_SECONDS)
            for row in unconfirmed:
                self._confirm(row, await self._client.call(lambda api, tag=row["tag"]: _find_by_tag(api, tag)))  # type: ignore[misc]

    def _confirm(self, row: Row, batch: Batch | None) -> None:
        if batch is None:
            self._close(row, "never created", BatchResults())
        else:
            row["batch_id"] = batch.id
            self._job.store.write(batches=[row])

    async def _submit_what_fits(self) -> None:
        job = self._job
        packer = Packer(job.teacher, job.fit, job.pending().rows)
        while not packer.is_done:
            queued = sum(row["input_tokens"] for row in self._open.values())
            if not (file := packer.pack(self._queue_tokens - queued, job.budget.has_room)).sample_ids:
                break
            await self._submit(file)
        job.keep(packer.too_large)
        if self._open:
            return
        if not packer.next_is_affordable(job.budget.has_room):
            self._stop = BudgetReached(job.budget)
        elif not packer.is_done:
            self._stop = GproError("The account's batch queue has no room. Try later, or raise --queue-tokens.")
        elif packer.unreadable:
            self._stop = GproError(f"Some rows are left undone. Run `gpro-data ingest` first ({packer.unreadable})")

    async def _submit(self, file: BatchFile) -> None:
        job, tag, content = self._job, uuid.uuid4().hex, bytes(file.content)
        uploaded = await self._client.call(
            lambda api: api.files.create(file=(f"{tag}.jsonl", content), purpose="batch")
        )
        row = self._open[tag] = {
            "tag": tag,
            "run_id": job.run_id,
            "teacher_key": job.teacher.key,
            "teacher": job.teacher.name,
            "host": self._endpoint.hosts,
            "sample_ids": file.sample_ids,
            "input_tokens": file.input_tokens,
            "reserved": file.worst_case,
            "batch_id": None,
            "outcome": None,
        }
        job.store.write(batches=[row], charges=[job.budget.reserve(Reservation(file.worst_case, tag))])
        may_exist = False

        async def create(api: openai.AsyncOpenAI) -> Batch:
            nonlocal may_exist
            if in_doubt := may_exist:  # An earlier try may have worked although its answer was lost.
                await self._client.sleep(LISTING_DELAY_SECONDS)
                if found := await _find_by_tag(api, tag):
                    return found
            may_exist = True
            try:
                return await api.batches.create(
                    input_file_id=uploaded.id, endpoint=CHAT_PATH, completion_window="24h", metadata={_TAG: tag}
                )
            except openai.APIStatusError as error:
                may_exist = in_doubt or error.status_code >= 500
                raise

        try:
            self._confirm(row, await self._client.call(create))
        except Exception:
            if not may_exist:  # Plainly refused, so its rows and its money are free again.
                self._confirm(row, None)
            raise
        log.info(
            "Submitted %d requests as %s. Stopping is safe: a rerun collects it.", len(file.sample_ids), row["batch_id"]
        )

    async def _collect_if_ended(self, row: Row) -> bool:
        job = self._job
        batch = await self._client.call(lambda api: api.batches.retrieve(row["batch_id"]))
        if batch.status not in _ENDED:
            return False
        results, failures = BatchResults(), failures_by_id(job.store, row["run_id"], row["sample_ids"])
        for file_id in filter(None, (batch.output_file_id, batch.error_file_id)):
            results.read(await self._download(file_id), job.teacher, failures, self._endpoint.redact)
        self._react(batch, row, results)
        self._close(row, batch.status, results)
        with suppress(GproError, RowError):  # It holds the user's images, which need not stay there.
            await self._client.call(lambda api: api.files.delete(batch.input_file_id))
        return True

    async def _download(self, file_id: str) -> bytes:
        return (await self._client.call(lambda api: api.files.content(file_id))).content

    def _react(self, batch: Batch, row: Row, results: BatchResults) -> None:
        errors = (batch.errors.data if batch.errors else None) or []
        said = self._endpoint.redact("; ".join(str(error.message) for error in errors[:2]))
        if any(error.code == "token_limit_exceeded" for error in errors):
            # With others queued, the limit lies below the total; alone, below this batch.
            others = sum(other["input_tokens"] for other in self._open.values() if other is not row)
            self._queue_tokens = min(self._queue_tokens, others or row["input_tokens"] / 2)
            log.info("The account's queue was full, so those rows go again in smaller batches.")
            return
        self._fruitless = 0 if results.labels else self._fruitless + 1
        if results.out_of_money:
            self._stop = GproError("The account is out of quota. Add credit, then run the command again.")
        elif batch.status in ("failed", "cancelled"):
            self._stop = GproError(f"{batch.id} ended as {batch.status}. Run again to resubmit its other rows. {said}")
        elif len(results.rejections) == len(row["sample_ids"]) > 1:
            self._stop = AllRejected(next(iter(results.rejections.values())))
            results.rejections.clear()
        elif self._fruitless >= FRUITLESS_BATCHES_ALLOWED:
            self._stop = GproError(f"{self._fruitless} batches in a row gave no label. Run again later.")

    def _close(self, row: Row, outcome: str, results: BatchResults) -> None:
        charge = self._job.budget.settle(Reservation(row["reserved"], row["tag"]), results.dollars)
        asked = set(row["sample_ids"])
        labels = [item for item in (results.rejections | results.labels).items() if item[0] in asked]
        self._job.keep(labels, row["run_id"], batches=[row | {"outcome": outcome}], charges=[charge])
        del self._open[row["tag"]]


async def _find_by_tag(api: openai.AsyncOpenAI, tag: str) -> Batch | None:
    async for batch in api.batches.list(limit=100):
        if (batch.metadata or {}).get(_TAG) == tag:
            return batch
    return None
