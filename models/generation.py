"""The one decode loop, for mining, rollouts, evaluation and serving. A waiting row takes the place of one that ends."""

import logging
import math
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch

from .backbone.page_pool import MOST_READERS
from .backbone.prefill import Context
from .decoding.batch import Batch
from .decoding.requests import Completion, Request, Row, Sampling, Trace
from .decoding.schedule import StepSchedule, schedule_for
from .decoding.stock_batch import StockBatch
from .devices import is_out_of_memory
from .gpr.decode_step import image_bytes_per_token
from .policy import Policy

__all__ = [
    "Completion",
    "Decoder",
    "Request",
    "Row",
    "Sampling",
    "Trace",
    "complete",
    "decode",
    "finished_rows",
    "schedule_for",
]

log = logging.getLogger(__name__)

# A row joins only if every row could grow by this many tokens, so that few have to make way again.
GROWTH_TOKENS = 256


class RowLimit:
    """Halves when memory runs out, and climbs back as rows finish: more slowly each time that it was too soon."""

    def __init__(self, most: int) -> None:
        self.most = self.rows = max(1, most)
        self._patience = self._finished = 1

    def shrink(self, rows: int) -> None:
        self.rows, self._patience, self._finished = max(1, rows // 2), 2 * self._patience, 0

    def grow(self, finished: int) -> None:
        gained, self._finished = divmod(self._finished + finished, self._patience)
        self.rows += gained
        if self.rows >= self.most:
            self.restore()

    def restore(self) -> None:
        self.rows, self._patience = self.most, 1


class Decoder:
    """Decodes up to `rows` requests at once, in the order given, as far as `cache_bytes` holds their keys and values.

    Which rows share a step follows from the calls alone, never from the clock or from what memory is free. So the same
    calls round in the same way. The policy's weights must not change while it is in use.
    """

    def __init__(
        self, policy: Policy, rows: int, cache_bytes: float = math.inf, schedule: StepSchedule | None = None
    ) -> None:
        self._policy, self._cache_bytes = policy, cache_bytes
        self._schedule = schedule or schedule_for(policy.backbone.device)
        self._shape = policy.backbone.cache_shape
        self._image_token_bytes = image_bytes_per_token(policy.gpr, policy.backbone) if policy.gpr else 0
        self.limit = RowLimit(rows)
        self._waiting: deque[Row] = deque()
        self._live: list[Row] = []  # Oldest first.
        self._batch: Batch | StockBatch | None = None
        # Slots decoded, and those of them that gave a token, while other rows were waiting.
        self.contested_slots = self.live_slots = 0

    @property
    def busy(self) -> bool:
        return bool(self._live or self._waiting)

    @property
    def wants_more(self) -> bool:
        """Whether there is room that no waiting row will fill."""
        rows = [*self._live, *self._waiting]
        return len(rows) < self.limit.rows and self._fitting(rows, GROWTH_TOKENS) == len(rows)

    def submit(self, request: Request) -> Row:
        self._waiting.append(row := Row(request))
        return row

    def cancel(self, row: Row) -> None:
        for rows in (self._live, self._waiting):
            if row in rows:
                rows.remove(row)

    def advance(self) -> list[Row]:
        """Decode a few steps. Returns the rows that are over: they are finished, or else `out_of_memory`."""
        self._admit()
        if not self._live:
            return []
        decoded = sum(row.decoded for row in self._live)
        try:
            self._batch = self._batch or self._new_batch()
            self._batch.run(self._live)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            return self._recover()
        if self._waiting:
            self.contested_slots += self._batch.memory.slots * self._schedule.check_every
            self.live_slots += sum(row.decoded for row in self._live) - decoded
        finished = [row for row in self._live if row.finished]
        self._live = [row for row in self._live if not row.finished]
        self.limit.grow(len(finished))
        return finished

    def _new_batch(self) -> Batch | StockBatch:
        if self._policy.backbone.is_stock:
            return StockBatch(self._policy.backbone, self.limit.most)
        return Batch(self._policy, self.limit.most, self._schedule)

    def _admit(self) -> None:
        self._send_back(self._fitting(self._live, self._schedule.check_every))
        if self._waiting and (free := self.limit.rows - len(self._live)) > 0:
            rows = self._live + [row for row, _ in zip(self._waiting, range(free), strict=False)]
            for _ in range(self._fitting(rows, GROWTH_TOKENS) - len(self._live)):
                self._live.append(self._waiting.popleft())

    def _send_back(self, staying: int) -> None:
        """The youngest rows make way, because they have the least to decode again."""
        while len(self._live) > staying:
            self._waiting.appendleft(self._live.pop())
            self._waiting[0].rewind()

    def _fitting(self, rows: Sequence[Row], growth: int) -> int:
        """How many of the first rows the cache holds once each has grown. The very first is always tried."""
        if self._cache_bytes == math.inf:
            return len(rows)
        page, room = self._schedule.page_tokens, self._cache_bytes
        readers: Counter[int] = Counter()
        for count, row in enumerate(rows):
            context = row.request.context
            tokens = math.ceil(min(len(row.tokens) + growth, row.request.max_new_tokens) / page) * page
            if readers[id(context)] % MOST_READERS == 0:  # Its pages, and the keys that the context itself holds.
                tokens += math.ceil(context.length / page) * page
                room -= sum(segment.nbytes for segment in context.segments)
                room -= self._image_token_bytes * sum(map(len, context.images))
            readers[id(context)] += 1
            room -= tokens * self._shape.bytes_per_token + self._shape.bytes_per_row
            if room < 0:
                return max(1, count)
        return len(rows)

    def _recover(self) -> list[Row]:
        """A step that broke off leaves the batch in no known state, so its rows start again."""
        self._batch = None
        if len(self._live) == 1:  # The fault was this row's, and the others need not pay for it.
            self._live[0].out_of_memory = True
            self.limit.restore()
            return [self._live.pop()]
        self.limit.shrink(len(self._live))
        log.info("Memory ran out, so %d rows are decoded at once for a while.", self.limit.rows)
        self._send_back(0)
        return []


def finished_rows(decoder: Decoder, submit_more: Callable[[], bool]) -> Iterator[Row]:
    """Rows as they finish, among them any that the caller submits meanwhile.

    `submit_more` is called whenever there is room, and returns whether it had anything left.
    """
    while True:
        while decoder.wants_more and submit_more():
            pass
        if not decoder.busy:
            return
        for row in decoder.advance():
            if row.out_of_memory:
                raise torch.OutOfMemoryError(f"A prompt of {row.request.context.length:,} tokens does not fit alone.")
            yield row


def complete(decoder: Decoder, requests: Iterable[Request]) -> Iterator[tuple[int, Completion]]:
    """Each request's number and completion, as they finish. A request is taken only once there is room for it."""
    remaining, numbers = enumerate(requests), dict[Row, int]()

    def submit_next() -> bool:
        if taken := next(remaining, None):
            numbers[decoder.submit(taken[1])] = taken[0]
        return taken is not None

    return ((numbers.pop(row), row.completion()) for row in finished_rows(decoder, submit_next))


def decode(
    policy: Policy,
    contexts: Sequence[Context],
    seeds: Sequence[int],
    *,
    temperature: float,
    max_new_tokens: int,
    schedule: StepSchedule | None = None,
) -> list[Completion]:
    """Continue a few contexts all at once: greedily at temperature 0, else from the whole distribution."""
    requests = [Request(*each, max_new_tokens, Sampling(temperature)) for each in zip(contexts, seeds, strict=True)]
    completions = dict(complete(Decoder(policy, len(requests), schedule=schedule), requests))
    return [completions[number] for number in range(len(requests))]
