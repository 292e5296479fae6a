"""Asking a teacher one request at a time, many at once."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from ..core.errors import GproError, RowError
from ..inference.budget import BudgetReached, Reservation
from ..inference.chat import Json
from ..inference.client import ChatClient, Rejected, Stopping
from ..inference.endpoints import Endpoint
from ..inference.transport import ConnectionLost, ErrorReply, NotConnected
from ..inference.workers import FailureStreak, work_through
from .failures import Failure, Label
from .jobs import AllRejected, Job

# So many rejections before any reply mean that the fault is in the settings, not in the rows.
REJECTIONS_BEFORE_FIRST_REPLY = 20


def label_online(job: Job, endpoint: Endpoint, concurrency: int) -> None:
    labeller = _Labeller(job, ChatClient(endpoint, concurrency))
    work_through(labeller.client, job.pending().rows, labeller.label)
    labeller.finish()


class _Labeller:
    def __init__(self, job: Job, client: ChatClient) -> None:
        self._job, self.client = job, client
        self._streak, self._in_flight = FailureStreak(), 0
        self._unreadable: RowError | None = None
        self._doubtful: list[tuple[str, Label]] = []
        replied = "FROM labels WHERE teacher_key = ? AND reply IS NOT NULL LIMIT 1"
        self._has_replied = bool(job.store.rows(replied, [job.teacher.key]))

    async def label(self, failure: Failure) -> None:
        job, sample_id = self._job, failure.question.sample_id
        reservations: list[Reservation] = []
        try:
            body, worst_case = await asyncio.to_thread(self._request, failure)
            meter = (lambda: self._metered(worst_case, reservations)) if worst_case else None
            reply = await self.client.complete(body, job.teacher.optional, meter)
        except Rejected as error:
            self._doubtful.append((sample_id, Label(problem=error.reason, evidence=error.detail)))
            if self._has_replied:
                job.keep(self._take_doubtful())
            elif len(self._doubtful) >= REJECTIONS_BEFORE_FIRST_REPLY:
                raise self._all_rejected() from error
            self._streak.add(error)
        except RowError as error:  # Passing trouble, or an image that has gone: the row stays pending.
            self._unreadable = error
            self._streak.add(error)
        else:
            self._has_replied = True
            self._streak.clear()
            charges = [job.budget.settle(r, job.teacher.rates.charged(reply.usage)) for r in reservations[-1:]]
            job.keep(
                [(sample_id, job.teacher.label_from_reply(reply, failure)), *self._take_doubtful()], charges=charges
            )

    def _request(self, failure: Failure) -> tuple[Json, float]:
        """With the most that it could cost. Both read the images, so this runs off the loop."""
        teacher, fit = self._job.teacher, self._job.fit
        return teacher.request(failure, fit), teacher.worst_case(teacher.size(failure, fit)) if teacher.price else 0

    def finish(self) -> None:
        if self._doubtful:
            raise self._all_rejected()
        self._streak.check_none_gave_up()
        if self._unreadable is not None:
            raise GproError(f"Some rows are left undone. Run `gpro-data ingest`, then this again ({self._unreadable})")

    def _take_doubtful(self) -> list[tuple[str, Label]]:
        doubtful, self._doubtful = self._doubtful, []
        return doubtful

    def _all_rejected(self) -> GproError:
        return AllRejected(self._doubtful[-1][1])

    @asynccontextmanager
    async def _metered(self, worst_case: float, reservations: list[Reservation]) -> AsyncIterator[None]:
        """Reserve for one sending. If its connection breaks it may still be billed, so the reservation stands."""
        budget, store = self._job.budget, self._job.store
        while not budget.has_room(worst_case):
            if not self._in_flight:
                raise BudgetReached(budget)
            await asyncio.sleep(0.02)
        if self.client.stopping:
            raise Stopping
        reservations.append(reservation := Reservation(worst_case))
        store.write(charges=[budget.reserve(reservation)])
        self._in_flight += 1
        try:
            yield
        except (ErrorReply, NotConnected, ConnectionLost) as error:
            store.write(charges=[budget.settle(reservation, None if isinstance(error, ConnectionLost) else 0)])
            raise
        finally:
            self._in_flight -= 1
