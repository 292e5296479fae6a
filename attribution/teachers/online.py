"""Asking a teacher with one request per failure, many at once."""

import asyncio

from ...core.errors import GproError, RowError
from ...remote.chat import Json
from ...remote.client import FailureStreak, Rejected, work_through
from ...remote.endpoints import Endpoint
from ...remote.spending import MeteredClient
from ..failures import Failure, Label
from .job import Job, LabelFilter, filtering


def label_online(job: Job, endpoint: Endpoint, concurrency: int) -> None:
    client = MeteredClient(endpoint, concurrency, job.store, job.budget, job.teacher.price)
    with filtering(job) as label_filter:
        labeller = _Labeller(job, client, label_filter)
        work_through(client, job.work.pending().rows, labeller.label)
    labeller.finish()


class _Labeller:
    def __init__(self, job: Job, client: MeteredClient, label_filter: LabelFilter) -> None:
        self._job, self._client, self._label_filter = job, client, label_filter
        self._streak = FailureStreak()
        self._unreadable: RowError | None = None

    async def label(self, failure: Failure) -> None:
        job, label_filter = self._job, self._label_filter
        try:
            body, most_tokens = await asyncio.to_thread(self._request, failure)
            reply, charges = await self._client.complete_and_charge(body, job.teacher.optional, most_tokens)
        except Rejected as error:
            label, charges = Label(problem=error.reason, evidence=error.detail), []
        except RowError as error:  # Passing trouble, or an image that has gone: the row stays pending.
            self._unreadable = error
            self._streak.add(error)
            return
        else:
            label = job.teacher.label_from_reply(reply, failure)
            self._streak.clear()
        if (passed := label_filter.take([(failure.question.sample_id, label)])) or charges:
            job.keep(passed, charges=charges)
        label_filter.check()

    def _request(self, failure: Failure) -> tuple[Json, int]:
        """With the most input tokens that it could take. Both read the images, so this runs off the loop."""
        teacher, fit = self._job.teacher, self._job.work.fit
        return teacher.request(failure, fit), teacher.size(failure, fit).most if teacher.price else 0

    def finish(self) -> None:
        self._streak.check_none_gave_up()
        if self._unreadable is not None:
            raise GproError(f"Some rows are left undone. Run `gpro-data ingest`, then this again ({self._unreadable})")
