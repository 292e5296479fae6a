"""Asking a teacher one request at a time, many at once."""

import asyncio

from ...core.errors import GproError, RowError
from ...remote.chat import Json
from ...remote.client import ChatClient, FailureStreak, Rejected, work_through
from ...remote.endpoints import Endpoint
from ...remote.spending import MeteredClient
from ..failures import Failure, Label
from .job import Job, LabelScreen


def label_online(job: Job, endpoint: Endpoint, concurrency: int) -> None:
    client, screen = ChatClient(endpoint, concurrency), LabelScreen(job)
    labeller = _Labeller(job, MeteredClient(client, job.store, job.budget, job.teacher.price), screen)
    try:
        work_through(client, job.pending().rows, labeller.label)
    finally:
        if problems := screen.release():
            job.keep(problems)
    labeller.finish()


class _Labeller:
    def __init__(self, job: Job, client: MeteredClient, screen: LabelScreen) -> None:
        self._job, self._client, self._screen = job, client, screen
        self._streak = FailureStreak()
        self._unreadable: RowError | None = None

    async def label(self, failure: Failure) -> None:
        job, screen = self._job, self._screen
        try:
            body, most_tokens = await asyncio.to_thread(self._request, failure)
            reply, charges = await self._client.complete(body, job.teacher.optional, most_tokens)
        except Rejected as error:
            label, charges = Label(problem=error.reason, evidence=error.detail), []
        except RowError as error:  # Passing trouble, or an image that has gone: the row stays pending.
            self._unreadable = error
            self._streak.add(error)
            return
        else:
            label = job.teacher.label_from_reply(reply, failure)
            self._streak.clear()
        if (passed := screen.sift([(failure.question.sample_id, label)])) or charges:
            job.keep(passed, charges=charges)
        if screen.must_stop and screen.verdict:
            raise screen.verdict

    def _request(self, failure: Failure) -> tuple[Json, int]:
        """With the most input tokens that it could take. Both read the images, so this runs off the loop."""
        teacher, fit = self._job.teacher, self._job.fit
        return teacher.request(failure, fit), teacher.size(failure, fit).most if teacher.price else 0

    def finish(self) -> None:
        if self._screen.verdict:
            raise self._screen.verdict
        self._streak.check_none_gave_up()
        if self._unreadable is not None:
            raise GproError(f"Some rows are left undone. Run `gpro-data ingest`, then this again ({self._unreadable})")
