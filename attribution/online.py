"""Asking a teacher one request at a time, many at once."""

import asyncio

from ..core.errors import GproError, RowError
from ..inference.chat import Json
from ..inference.client import ChatClient, Rejected
from ..inference.endpoints import Endpoint
from ..inference.metering import MeteredClient
from ..inference.workers import FailureStreak, work_through
from .failures import Failure, Label
from .jobs import AllRejected, Job

# So many rejections before any reply mean that the fault is in the settings, not in the rows.
REJECTIONS_BEFORE_FIRST_REPLY = 20


def label_online(job: Job, endpoint: Endpoint, concurrency: int) -> None:
    client = ChatClient(endpoint, concurrency)
    labeller = _Labeller(job, MeteredClient(client, job.store, job.budget, job.teacher.price))
    work_through(client, job.pending().rows, labeller.label)
    labeller.finish()


class _Labeller:
    def __init__(self, job: Job, client: MeteredClient) -> None:
        self._job, self._client = job, client
        self._streak = FailureStreak()
        self._unreadable: RowError | None = None
        self._doubtful: list[tuple[str, Label]] = []
        replied = "FROM labels WHERE teacher_key = ? AND reply IS NOT NULL LIMIT 1"
        self._has_replied = bool(job.store.rows(replied, [job.teacher.key]))

    async def label(self, failure: Failure) -> None:
        job, sample_id = self._job, failure.question.sample_id
        try:
            body, most_tokens = await asyncio.to_thread(self._request, failure)
            reply, charges = await self._client.complete(body, job.teacher.optional, most_tokens)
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
            job.keep(
                [(sample_id, job.teacher.label_from_reply(reply, failure)), *self._take_doubtful()], charges=charges
            )

    def _request(self, failure: Failure) -> tuple[Json, int]:
        """With the most input tokens that it could take. Both read the images, so this runs off the loop."""
        teacher, fit = self._job.teacher, self._job.fit
        return teacher.request(failure, fit), teacher.size(failure, fit).most if teacher.price else 0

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
