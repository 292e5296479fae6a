"""Answering with a model in this process.

The calling thread keeps the model busy. Other threads decode the next rows' images, and grade and store
the last batch's responses.
"""

import itertools
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple, TypeVar

import torch
from PIL import Image

from ..core.errors import RowError
from ..core.records import Message, Picture, Reply
from ..core.settings import ImageFit
from ..data.images.pixels import prepare_image
from ..models.assistant import reply_of
from ..models.backbone.prefill import Context, typical_prompt_tokens
from ..models.catalog import ModelSpec
from ..models.devices import free_bytes, is_out_of_memory
from ..models.generation import Completion, decode
from ..models.loader import ModelLoader
from ..prompts.templates import student_message
from ..store.runs import Purpose, Run
from .tasks import GREEDY, Attempt, Deliver, Skip, Task, attempt_seed

log = logging.getLogger(__name__)

T = TypeVar("T")
R = TypeVar("R")

# By device: rows read at once (a window), and sequences decoded at once. Past these, a CPU gains nothing.
MAX_ROWS = {"cpu": 32, "cuda": 256}
MAX_SEQUENCES = {"cpu": 160, "cuda": 256}
# The share of free memory for two windows' prompts, and again for the sequences being decoded.
MEMORY_SHARE = 0.35
_OUT_OF_MEMORY = RowError("out of memory", "even alone; lower --max-pixels or --max-new-tokens")


class _Job(NamedTuple):
    task: Task
    context: Context
    rollout: int


class _Window(NamedTuple):
    tasks: list[Task]
    messages: list[Message]
    images: dict[str, Future[Image.Image]]

    def prepare(self, picture: Picture, fit: ImageFit) -> Image.Image:
        ready = self.images.pop(picture.digest, None)
        return prepare_image(picture, fit) if ready is None else ready.result()


class BatchSize:
    """Halves whenever memory runs out, and stays there."""

    def __init__(self, limit: int) -> None:
        self.limit = max(1, limit)

    def run(self, work: Callable[[Sequence[T]], R], items: Sequence[T]) -> Iterator[tuple[Sequence[T], R | None]]:
        """Each batch with its result, which is None for a lone item that does not fit."""
        while items:
            batch, result = items[: self.limit], None
            try:
                result = work(batch)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            if result is None and len(batch) > 1:
                self.limit = len(batch) // 2
                log.info("Memory ran out, so batches are now of %d.", self.limit)
                continue
            yield batch, result
            items = items[len(batch) :]


class LocalBackend:
    def __init__(
        self, spec: ModelSpec, loader: ModelLoader | None = None, route_shares: Sequence[Sequence[float]] | None = None
    ) -> None:
        self._policy = (loader or ModelLoader()).load(spec)
        if route_shares is not None:
            self._policy = replace(self._policy, route_shares=torch.tensor(route_shares))
        self._sizes: dict[str, tuple[BatchSize, BatchSize]] = {}

    def work(self, run: Run, tasks: Iterable[Task], deliver: Deliver) -> None:
        if run.purpose is Purpose.EVALUATE and not self._sizes:  # It is timed, so another model's work must not help.
            self._policy = replace(self._policy, reader=self._policy.reader.emptied())
        rows, sequences = self._sizes.setdefault(run.run_id, self._batch_sizes(run))
        with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as decoders, ThreadPoolExecutor(1) as grader:
            earlier: list[_Job] = []
            graded: list[Future[list[Attempt]]] = []
            for window in self._windows(run, iter(tasks), rows, decoders):
                for count, jobs, skips in self._read(run, window, rows):
                    # The earlier rows' rollouts join these rows' greedy attempts: each batch ends in a slow
                    # tail of a few long responses, so fewer batches are faster.
                    batch = [job for job in jobs if not job.task.greedy_failed_before] + _rollouts(earlier, graded)
                    earlier, graded = jobs, self._answer(run, batch, sequences, grader, deliver)
                    graded.append(grader.submit(_report, deliver, skips, count))
            for future in self._answer(run, _rollouts(earlier, graded), sequences, grader, deliver):
                future.result()

    def _batch_sizes(self, run: Run) -> tuple[BatchSize, BatchSize]:
        backbone, fit = self._policy.backbone, run.ask.image_fit
        tokens = MEMORY_SHARE * free_bytes(backbone.device) / backbone.cache_shape.bytes_per_token
        prompt = typical_prompt_tokens(fit)
        return (
            BatchSize(min(MAX_ROWS[backbone.device.type], int(tokens / prompt / 2))),
            BatchSize(min(MAX_SEQUENCES[backbone.device.type], int(tokens / (prompt + run.ask.max_new_tokens)))),
        )

    def _windows(
        self, run: Run, tasks: Iterator[Task], rows: BatchSize, decoders: ThreadPoolExecutor
    ) -> Iterator[_Window]:
        """Always one ahead, so that a window's images are decoded while the one before is answered."""
        upcoming = self._next_window(run, tasks, rows.limit, decoders)
        while (window := upcoming).tasks:
            upcoming = self._next_window(run, tasks, rows.limit, decoders)
            yield window

    def _next_window(self, run: Run, tasks: Iterator[Task], size: int, decoders: ThreadPoolExecutor) -> _Window:
        taken, fit = list(itertools.islice(tasks, size)), run.ask.image_fit
        pictures = dict.fromkeys(picture for task in taken for picture in task.question.pictures)
        return _Window(
            taken,
            [student_message(run.ask.prompt, task.question) for task in taken],
            {p.digest: decoders.submit(prepare_image, p, fit) for p in pictures if self._policy.reader.lacks(p, fit)},
        )

    def _read(self, run: Run, window: _Window, rows: BatchSize) -> Iterator[tuple[int, list[_Job], list[Skip]]]:
        def read(places: Sequence[int]) -> list[Context | RowError]:
            return self._policy.reader.read([window.messages[place] for place in places], run.ask, window.prepare)

        for places, contexts in rows.run(read, range(len(window.tasks))):
            outcomes = list(zip([window.tasks[place] for place in places], contexts or [_OUT_OF_MEMORY], strict=True))
            yield (
                len(places),
                [_Job(task, context, GREEDY) for task, context in outcomes if isinstance(context, Context)],
                [task.skipped(e.reason, e.detail) for task, e in outcomes if isinstance(e, RowError)],
            )

    def _answer(
        self,
        run: Run,
        jobs: Sequence[_Job],
        sequences: BatchSize,
        grader: ThreadPoolExecutor,
        deliver: Deliver,
    ) -> list[Future[list[Attempt]]]:
        def generate(batch: Sequence[_Job]) -> list[Completion]:
            contexts = [job.context for job in batch]
            seeds = [attempt_seed(run, job.task.question, job.rollout) for job in batch]
            greedy = [job.rollout == GREEDY for job in batch]
            cap = run.ask.max_new_tokens
            return decode(self._policy, contexts, seeds, temperature=run.temperature, max_new_tokens=cap, greedy=greedy)

        futures = []
        for batch, completions in sequences.run(generate, sorted(jobs, key=lambda job: job.context.length)):
            if completions is None:
                skip = Skip(batch[0].task.question, _OUT_OF_MEMORY.reason, _OUT_OF_MEMORY.detail, batch[0].rollout)
                futures.append(grader.submit(_report, deliver, [skip], 0))
            else:
                replies = (reply_of(self._policy, completion) for completion in completions)
                asked = [(job.task, job.rollout, reply) for job, reply in zip(batch, replies, strict=True)]
                futures.append(grader.submit(_grade, deliver, asked, self._policy.reader.take_saved_seconds()))
        return futures


def _rollouts(jobs: Sequence[_Job], graded: Sequence[Future[list[Attempt]]]) -> list[_Job]:
    """The sampled attempts that these rows turn out to need. Waiting also brings up an error in storing."""
    failed = {a.question for future in graded for a in future.result() if a.rollout == GREEDY and a.failed}
    wanting = [job for job in jobs if job.task.greedy_failed_before or job.task.question in failed]
    return [job._replace(rollout=rollout) for job in wanting for rollout in job.task.rollouts]


def _grade(deliver: Deliver, asked: Sequence[tuple[Task, int, Reply]], saved_seconds: float) -> list[Attempt]:
    graded = (Attempt.graded(task.question, rollout, reply) for task, rollout, reply in asked)
    attempts = [replace(attempt, saved_seconds=saved_seconds / len(asked)) for attempt in graded]
    deliver(attempts, 0)
    return attempts


def _report(deliver: Deliver, skips: Sequence[Skip], finished: int) -> list[Attempt]:
    deliver(skips, finished)
    return []
