"""Asking a teacher through the Batch API, at half price.

A batch is written down under a tag of ours before it is created, and carries that tag. After a crash at
any step it can therefore be found again, and is never submitted twice.
"""

import logging
import uuid
from collections.abc import Sequence
from contextlib import suppress

import openai
from openai.types import Batch

from ..core.errors import GproError, RowError
from ..inference.budget import BudgetReached, Reservation
from ..inference.client import ChatClient, GaveUp, NotFound, Rejected
from ..inference.endpoints import Endpoint
from ..inference.junk import JUNK_LIMIT
from ..inference.prices import BATCH_DISCOUNT
from ..inference.workers import work_through
from ..store.spool import Row
from .batch_files import CHAT_PATH, BatchFile, BatchResults, Packer
from .batch_queue import QueueLimit
from .failures import failures_by_id
from .jobs import Job
from .screening import LabelScreen, Outcome

log = logging.getLogger(__name__)

FIRST_POLL_SECONDS = 1.0
LONGEST_POLL_SECONDS = 60.0
# A batch created a moment before a crash may not be listed at once.
LISTING_DELAY_SECONDS = 5.0
FRUITLESS_BATCHES_ALLOWED = 8
# A batch is paid for before any of it is seen. Above this many rows, a teacher's first one is a small trial.
ROWS_WITHOUT_TRIAL = 100
_ENDED = ("completed", "failed", "expired", "cancelled")
_TAG = "gpro_data_tag"
_NO_ROOM = "The account's batch queue has no room. Try later, or raise --queue-tokens."
_NOT_FOUND = "not found"
_BY_OUTCOME = "FROM batches WHERE teacher_key = ? AND host = ? AND outcome IS NOT DISTINCT FROM ? ORDER BY tag"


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
        self._queue, self._screen = QueueLimit(queue_tokens), LabelScreen(job)
        self._open = {row["tag"]: row for row in self._stored(outcome=None)}
        self._loads = dict.fromkeys(self._open, self._queued_tokens())
        self._fruitless = 0
        self._stop: GproError | None = None  # Nothing more is submitted, but what is open is still collected.

    async def run(self) -> None:
        await self._find_unconfirmed()
        await self._look_again_for_missing()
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

    def _stored(self, outcome: str | None) -> list[Row]:
        return self._job.store.rows(_BY_OUTCOME, [self._job.teacher.key, self._endpoint.hosts, outcome])

    def _queued_tokens(self) -> int:
        return sum(row["input_tokens"] for row in self._open.values())

    async def _look_again_for_missing(self) -> None:
        """The last run may have had another project's key, and these batches are paid for."""
        for row in self._stored(outcome=_NOT_FOUND):
            row["outcome"] = None if await self._retrieve(row) else "gone"
            self._job.store.write(batches=[row])
            if row["outcome"] is None:
                self._open[row["tag"]], self._loads[row["tag"]] = row, row["input_tokens"]

    async def _find_unconfirmed(self) -> None:
        if unconfirmed := [row for row in self._open.values() if row["batch_id"] is None]:
            await self._client.sleep(LISTING_DELAY_SECONDS)
            for row in unconfirmed:
                self._confirm(row, await self._client.call(lambda api, tag=row["tag"]: _find_by_tag(api, tag)))  # type: ignore[misc]

    def _confirm(self, row: Row, batch: Batch | None) -> None:
        if batch is None:
            self._close(row, "never created", dollars=0)
        else:
            row["batch_id"] = batch.id
            self._job.store.write(batches=[row])

    async def _submit_what_fits(self) -> None:
        job, is_untried = self._job, not self._screen.has_worked
        # Filling each gap as it opens would cut the rows into ever smaller batches.
        if self._open and (is_untried or self._queued_tokens() > self._queue.tokens() / 2):
            return
        pending = job.pending()
        packer = Packer(job.teacher, job.fit, pending.rows)
        trial_rows = JUNK_LIMIT if is_untried and pending.total > ROWS_WITHOUT_TRIAL else None
        while not packer.is_done:
            room = self._queue.tokens(at_least=packer.next_tokens) - self._queued_tokens()
            if not (file := packer.pack(room, job.budget.has_room, trial_rows)).sample_ids:
                break
            await self._submit(file)
            if trial_rows:
                log.info("That batch tries this teacher out. Once it gives a label, this command submits the rest.")
                break
        job.keep(packer.too_large)
        if self._open:
            return
        if not packer.next_is_affordable(job.budget.has_room):
            self._stop = BudgetReached(job.budget)
        elif not packer.is_done:
            self._stop = GproError(_NO_ROOM)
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
        self._loads[tag] = self._queued_tokens()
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

    async def _retrieve(self, row: Row) -> Batch | None:
        with suppress(NotFound):
            return await self._client.call(lambda api: api.batches.retrieve(row["batch_id"]))
        return None

    async def _collect_if_ended(self, row: Row) -> bool:
        if (batch := await self._retrieve(row)) is None:
            self._stop = GproError(
                f"{self._endpoint.hosts} does not know {row['batch_id']}. If another key submitted it, run again with "
                "that key to collect it. Otherwise run again to resubmit its rows."
            )
            self._close(row, _NOT_FOUND, dollars=None)
            return True
        if batch.status not in _ENDED:
            return False
        results = await self._results_of(batch, row)
        asked = set(row["sample_ids"])
        labels = self._screen.sift([item for item in results.labels.items() if item[0] in asked])
        self._react(batch, row, results)
        self._close(row, batch.status, results.dollars, labels + self._screen.release())
        with suppress(GproError, RowError):  # It holds the user's images, which need not stay there.
            await self._client.call(lambda api: api.files.delete(batch.input_file_id))
        return True

    async def _results_of(self, batch: Batch, row: Row) -> BatchResults:
        teacher, results = self._job.teacher, BatchResults()
        failures = failures_by_id(self._job.store, row["run_id"], row["sample_ids"])
        for file_id in filter(None, (batch.output_file_id, batch.error_file_id)):
            try:
                results.read(await self._download(file_id), teacher, failures, self._endpoint.redact)
            except NotFound:  # The rows of a deleted error file were not billed, and simply go again.
                if file_id == batch.output_file_id:
                    used, results.dollars = batch.usage, None
                    if used and used.input_tokens:
                        results.dollars = BATCH_DISCOUNT * teacher.rates.dollars(used.input_tokens, used.output_tokens)
                    self._stop = GproError(
                        f"The results of {batch.id} were deleted before they were collected. "
                        f"Run again to resubmit its {len(row['sample_ids']):,} rows, which costs money again."
                    )
        return results

    async def _download(self, file_id: str) -> bytes:
        return (await self._client.call(lambda api: api.files.content(file_id))).content

    def _react(self, batch: Batch, row: Row, results: BatchResults) -> None:
        errors = (batch.errors.data if batch.errors else None) or []
        said, load = (
            self._endpoint.redact("; ".join(str(error.message) for error in errors[:2])),
            self._loads[row["tag"]],
        )
        if any(error.code == "token_limit_exceeded" for error in errors):
            self._queue.note_refused(load, said)
            if len(row["sample_ids"]) == 1 and load == row["input_tokens"]:  # Nothing smaller can be sent.
                self._stop = GproError(_NO_ROOM)
            else:
                log.info("The account's queue was full, so those rows go again in smaller batches.")
            return
        self._queue.note_accepted(load)
        self._fruitless = 0 if results.labels else self._fruitless + 1
        if results.out_of_money:
            self._stop = GproError("The account is out of quota. Add credit, then run the command again.")
        elif batch.status in ("failed", "cancelled"):
            self._stop = GproError(f"{batch.id} ended as {batch.status}. Run again to resubmit its other rows. {said}")
        elif self._screen.verdict:
            self._stop = self._screen.verdict
        elif self._fruitless >= FRUITLESS_BATCHES_ALLOWED:
            self._stop = GproError(f"{self._fruitless} batches in a row gave no label. Run again later.")

    def _close(self, row: Row, outcome: str, dollars: float | None, labels: Sequence[Outcome] = ()) -> None:
        charge = self._job.budget.settle(Reservation(row["reserved"], row["tag"]), dollars)
        self._job.keep(labels, row["run_id"], batches=[row | {"outcome": outcome}], charges=[charge])
        del self._open[row["tag"]]


async def _find_by_tag(api: openai.AsyncOpenAI, tag: str) -> Batch | None:
    async for batch in api.batches.list(limit=100):
        if (batch.metadata or {}).get(_TAG) == tag:
            return batch
    return None
