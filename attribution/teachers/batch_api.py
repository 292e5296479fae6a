"""Asking a teacher through the Batch API, at half price.

A batch is written down under a tag of ours before it is created, and carries that tag. After a crash at
any step it can therefore be found again, and is never submitted twice.
"""

import json
import logging
import math
import re
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Final

import openai
from openai.types import Batch
from pydantic import BaseModel

from ...core.errors import GproError, RowError
from ...core.settings import ImageFit
from ...remote.chat import ChatReply
from ...remote.client import ChatClient, GaveUp, NotFound, Rejected, work_through
from ...remote.endpoints import Endpoint
from ...remote.prices import BATCH_DISCOUNT
from ...remote.spending import JUNK_LIMIT, BudgetReached, Reservation
from ...remote.transport import ErrorReply
from ...store.spool import Row
from ..failures import Failure, Label, failures_by_id
from .job import Job, LabelFilter, Outcome
from .teacher import Teacher

log = logging.getLogger(__name__)

CHAT_PATH: Final = "/v1/chat/completions"
MAX_REQUESTS = 50_000
MAX_BYTES = 190_000_000  # The limit is 200 MB.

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


@dataclass
class BatchFile:
    sample_ids: list[str] = field(default_factory=list)
    content: bytearray = field(default_factory=bytearray)
    input_tokens: int = 0
    worst_case: float = 0.0


@dataclass(frozen=True)
class _Line:
    sample_id: str
    content: bytes
    input_tokens: int
    worst_case: float


class Packer:
    """Cuts failures, in their order, into files."""

    def __init__(self, teacher: Teacher, fit: ImageFit, failures: Iterator[Failure]) -> None:
        self.unreadable: RowError | None = None
        self.too_large: list[tuple[str, Label]] = []
        self._lines = self._encode(teacher, fit, failures)
        self._next = next(self._lines, None)

    @property
    def is_done(self) -> bool:
        return self._next is None

    @property
    def next_tokens(self) -> int:
        return self._next.input_tokens if self._next else 0

    def pack(self, max_tokens: float, affordable: Callable[[float], bool], max_requests: int | None) -> BatchFile:
        """As many requests as every limit allows, which may be none."""
        file = BatchFile()
        while (
            (line := self._next) is not None
            and len(file.sample_ids) < (max_requests or MAX_REQUESTS)
            and len(file.content) + len(line.content) <= MAX_BYTES
            and file.input_tokens + line.input_tokens <= max_tokens
            and affordable(file.worst_case + line.worst_case)
        ):
            file.sample_ids.append(line.sample_id)
            file.content += line.content
            file.input_tokens += line.input_tokens
            file.worst_case += line.worst_case
            self._next = next(self._lines, None)
        return file

    def next_is_affordable(self, affordable: Callable[[float], bool]) -> bool:
        return self._next is None or affordable(self._next.worst_case)

    def _encode(self, teacher: Teacher, fit: ImageFit, failures: Iterator[Failure]) -> Iterator[_Line]:
        for failure in failures:
            sample_id = failure.question.sample_id
            try:
                body, size = teacher.request(failure, fit), teacher.size(failure, fit)
            except RowError as error:
                self.unreadable = error
                continue
            request = {"custom_id": sample_id, "method": "POST", "url": CHAT_PATH, "body": body}
            if len(content := json.dumps(request).encode() + b"\n") > MAX_BYTES:
                self.too_large.append((sample_id, Label(problem="rejected request", evidence="too large for a batch")))
            else:
                worst_case = BATCH_DISCOUNT * teacher.rates.worst_case(size.most, teacher.reply_tokens)
                yield _Line(sample_id, content, size.likely, worst_case)


class _Response(BaseModel):
    status_code: int
    body: Any = None


class _Result(BaseModel):
    custom_id: str
    response: _Response | None = None
    error: Any = None


@dataclass
class BatchResults:
    """A row that expired or met a server error has no entry in `labels`, and so is pending again."""

    labels: dict[str, Label] = field(default_factory=dict)
    dollars: float | None = 0.0  # None if any reply did not say what it used.
    out_of_money: bool = False

    def read(
        self, content: bytes, teacher: Teacher, failures: Mapping[str, Failure], redact: Callable[[str], str]
    ) -> None:
        for line in filter(bytes.strip, content.splitlines()):
            try:
                result = _Result.model_validate(json.loads(line))
            except ValueError:  # It names no row, but may have been billed.
                self.dollars = None
                continue
            response = result.response or _Response(status_code=0)
            if response.status_code == 200:
                self._add_reply(result.custom_id, response.body, teacher, failures)
                continue
            error = ErrorReply(response.status_code, json.dumps(response.body or result.error).encode(), {})
            if error.is_out_of_money:
                self.out_of_money = True
            elif error.status in (400, 413, 422) or error.is_too_large:
                self.labels[result.custom_id] = Label(problem="rejected request", evidence=redact(str(error))[:300])

    def _add_reply(self, sample_id: str, body: object, teacher: Teacher, failures: Mapping[str, Failure]) -> None:
        try:
            reply = ChatReply.model_validate(body)
        except ValueError:
            self.labels[sample_id], charged = Label(problem="invalid reply", evidence="It is no chat completion."), None
        else:
            self.labels[sample_id] = teacher.label_from_reply(reply, failures.get(sample_id))
            charged = teacher.rates.charged(reply.usage)
        self.dollars = None if charged is None or self.dollars is None else self.dollars + BATCH_DISCOUNT * charged


class QueueLimit:
    """Halves at a refusal and doubles at a success, so that a queue that was full for a while does no lasting harm.

    A `load` is the tokens of one batch and of those that were open when it was submitted.
    """

    def __init__(self, given: int | None) -> None:
        self._ceiling: float = given or math.inf
        self._learned = math.inf

    def tokens(self, at_least: int = 0) -> float:
        """Only a limit that the user or the server stated can be below `at_least`."""
        return min(self._ceiling, max(self._learned, at_least))

    def note_refused(self, load: int, message: str) -> None:
        if stated := re.search(r"Limit: (\d[\d,]*) enqueued tokens", message):
            self._ceiling = min(self._ceiling, limit := int(stated[1].replace(",", "")))
            if load > limit:
                return
        self._learned = min(self._learned, load / 2)

    def note_accepted(self, load: int) -> None:
        self._learned = max(self._learned, 2 * load)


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
        self._queue, self._label_filter = QueueLimit(queue_tokens), LabelFilter(job)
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
        job, is_untried = self._job, not self._label_filter.has_worked
        # Filling each gap as it opens would cut the rows into ever smaller batches.
        if self._open and (is_untried or self._queued_tokens() > self._queue.tokens() / 2):
            return
        pending = job.work.pending()
        packer = Packer(job.teacher, job.work.fit, pending.rows)
        trial_rows = JUNK_LIMIT if is_untried and pending.total > ROWS_WITHOUT_TRIAL else None
        while not packer.is_done:
            room = self._queue.tokens(at_least=packer.next_tokens) - self._queued_tokens()
            if not (file := packer.pack(room, job.budget.has_room, trial_rows)).sample_ids:
                break
            await self._submit(file)
            if trial_rows:
                log.info(
                    "That batch is a small trial of this teacher. Once it gives a label, this command submits the rest."
                )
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
            "run_id": job.work.run_id,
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
        labels = self._label_filter.take([item for item in results.labels.items() if item[0] in asked])
        self._react(batch, row, results)
        self._close(row, batch.status, results.dollars, labels + self._label_filter.release())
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
        elif self._label_filter.error:
            self._stop = self._label_filter.error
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
