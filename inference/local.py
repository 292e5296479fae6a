"""Answering with a model in this process.

The calling thread keeps the model busy. Other threads decode the next rows' images, and grade and store the
responses that have ended.
"""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from PIL import Image

from ..core.errors import RowError
from ..core.records import Message, Picture, Reply
from ..core.settings import AskSettings, ImageFit
from ..data.images.pixels import prepare_image
from ..models.assistant import reply_of
from ..models.backbone.image_reader import Prepare
from ..models.backbone.prefill import Context, PromptReader, typical_prompt_tokens
from ..models.catalog import ModelSpec
from ..models.devices import free_bytes, is_out_of_memory
from ..models.generation import Decoder, Request, Row, Sampling
from ..models.loader import ModelLoader
from ..models.policy import Policy
from ..prompts.templates import student_message
from ..store.runs import Purpose, Run
from .tasks import GREEDY, Attempt, Deliver, Skip, Task, attempt_seed

# Rows whose prompts are read at once (a window), and by device the sequences decoded at once. More gain nothing.
MAX_ROWS = 32
MAX_SEQUENCES = {"cpu": 160, "cuda": 256}
# Shares of the free memory: for the prompts that wait, and for the sequences being decoded.
WINDOW_SHARE, CACHE_SHARE = 0.15, 0.5
_OUT_OF_MEMORY = RowError("out of memory", "even alone; lower --max-pixels or --max-new-tokens")


def roomy_decoder(policy: Policy, most_rows: int | None = None) -> Decoder:
    """For a process that has the device to itself."""
    device = policy.backbone.device
    return Decoder(policy, most_rows or MAX_SEQUENCES[device.type], CACHE_SHARE * free_bytes(device))


def read_what_fits(
    reader: PromptReader, messages: Sequence[Message], ask: AskSettings, prepare: Prepare = prepare_image
) -> list[Context | RowError]:
    """In halves if memory runs out, down to the message that does not fit alone. Later calls are none the smaller."""
    try:
        return reader.read(messages, ask, prepare)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
    if len(messages) == 1:
        return [_OUT_OF_MEMORY]
    halves = messages[: len(messages) // 2], messages[len(messages) // 2 :]
    return [context for half in halves for context in read_what_fits(reader, half, ask, prepare)]


class _Window(NamedTuple):
    tasks: list[Task]
    images: dict[str, Future[Image.Image]]

    def prepare(self, picture: Picture, fit: ImageFit) -> Image.Image:
        ready = self.images.pop(picture.digest, None)
        return prepare_image(picture, fit) if ready is None else ready.result()


class LocalBackend:
    def __init__(
        self, spec: ModelSpec, loader: ModelLoader | None = None, route_shares: Sequence[Sequence[float]] | None = None
    ) -> None:
        self._policy = (loader or ModelLoader()).load(spec)
        if route_shares is not None:
            self._policy = replace(self._policy, route_shares=torch.tensor(route_shares))
        self._has_worked = False

    def work(self, run: Run, tasks: Iterable[Task], deliver: Deliver) -> None:
        if run.purpose is Purpose.EVALUATE and not self._has_worked:  # It is timed, so no other model's work may help.
            self._policy = replace(self._policy, reader=self._policy.reader.emptied())
        self._has_worked = True
        with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as preparers, ThreadPoolExecutor(1) as grader:
            work = partial(_Work, self._policy, run, grader, deliver)
            # A prompt that did not fit beside the running rows gets the device to itself, once they have ended.
            for task in work(alone=False).answer(self._windows(run.ask.image_fit, iter(tasks), preparers)):
                work(alone=True).answer(iter([_Window([task], {})]))

    def _windows(self, fit: ImageFit, tasks: Iterator[Task], preparers: ThreadPoolExecutor) -> Iterator[_Window]:
        """Always one ahead, so that a window's images are decoded while the one before is answered."""
        backbone, reader = self._policy.backbone, self._policy.reader
        shape = backbone.cache_shape
        prompt_bytes = typical_prompt_tokens(fit) * shape.bytes_per_token + 2 * shape.bytes_per_row
        size = max(1, min(MAX_ROWS, int(WINDOW_SHARE * free_bytes(backbone.device) / prompt_bytes)))

        def next_window() -> _Window:
            taken = list(itertools.islice(tasks, size))
            pictures = dict.fromkeys(picture for task in taken for picture in task.question.pictures)
            unseen = (picture for picture in pictures if reader.images.lacks(picture, fit))
            return _Window(taken, {picture.digest: preparers.submit(prepare_image, picture, fit) for picture in unseen})

        upcoming = next_window()
        while (window := upcoming).tasks:
            upcoming = next_window()
            yield window


@dataclass(eq=False)
class _Prompt:
    """A task whose prompt has been read."""

    task: Task
    context: Context
    saved_seconds: float
    unanswered: int = 0


class _Answered(NamedTuple):
    prompt: _Prompt
    rollout: int
    reply: Reply | None  # None if it did not fit in memory.
    is_last: bool  # Of those asked so far.


class _Work:
    """Tasks that share one decoder."""

    def __init__(self, policy: Policy, run: Run, grader: ThreadPoolExecutor, deliver: Deliver, *, alone: bool) -> None:
        self._policy, self._run, self._grader, self._deliver = policy, run, grader, deliver
        self._decoder, self._alone = roomy_decoder(policy), alone
        self._crowded_out: list[Task] = []
        self._asked: dict[Row, tuple[_Prompt, int]] = {}
        self._grading: list[Future[list[_Prompt]]] = []

    def answer(self, windows: Iterator[_Window]) -> list[Task]:
        """Returns the tasks whose prompts there was no memory to read.

        Grades are looked at when there is room, and not when they happen to be ready. So a run that is repeated
        has the same batches, and rounds in the same way.
        """
        decoder, more = self._decoder, True
        while more or decoder.busy or self._grading:
            if decoder.wants_more:
                while self._grading:  # Waiting also brings up an error in storing.
                    for prompt in self._grading.pop(0).result():
                        self._ask(prompt, prompt.task.rollouts)
            if more and decoder.wants_more:
                more = self._read(next(windows, None))
            if answered := [self._answered(row) for row in decoder.advance()]:
                self._grading.append(self._grader.submit(self._grade, answered))
        return self._crowded_out

    def _read(self, window: _Window | None) -> bool:
        if window is None:
            return False
        reader, ask = self._policy.reader, self._run.ask
        messages = [student_message(ask.prompt, task.question) for task in window.tasks]
        contexts = read_what_fits(reader, messages, ask, window.prepare)
        saved_seconds = reader.images.take_saved_seconds() / max(1, sum(isinstance(each, Context) for each in contexts))
        skips, done = [], 0
        for task, context in zip(window.tasks, contexts, strict=True):
            if context is _OUT_OF_MEMORY and not self._alone:
                self._crowded_out.append(task)
                continue
            rollouts = task.rollouts if task.greedy_failed_before else (GREEDY,)
            if isinstance(context, RowError):
                skips.append(task.skipped(context.reason, context.detail))
            else:
                self._ask(_Prompt(task, context, saved_seconds), rollouts)
            done += isinstance(context, RowError) or not rollouts
        # Also when none is done: on a CPU, the first answer can be minutes away.
        self._grading.append(self._grader.submit(self._report, skips, done))
        return True

    def _ask(self, prompt: _Prompt, rollouts: Sequence[int]) -> None:
        run, prompt.unanswered = self._run, len(rollouts)
        for rollout in rollouts:
            seed = attempt_seed(run, prompt.task.question, rollout)
            sampling = Sampling(0 if rollout == GREEDY else run.temperature)
            row = self._decoder.submit(Request(prompt.context, seed, run.ask.max_new_tokens, sampling))
            self._asked[row] = prompt, rollout

    def _answered(self, row: Row) -> _Answered:
        prompt, rollout = self._asked.pop(row)
        prompt.unanswered -= 1
        reply = None if row.out_of_memory else reply_of(self._policy, row.completion())
        return _Answered(prompt, rollout, reply, not prompt.unanswered)

    def _grade(self, answered: Sequence[_Answered]) -> list[_Prompt]:
        """Store them, and return the prompts that turn out to need their sampled attempts."""
        results: list[Attempt | Skip] = []
        failed = []
        for prompt, rollout, reply, _ in answered:
            question = prompt.task.question
            if reply is None:
                results.append(Skip(question, _OUT_OF_MEMORY.reason, _OUT_OF_MEMORY.detail, rollout))
                continue
            attempt = replace(Attempt.graded(question, rollout, reply), saved_seconds=prompt.saved_seconds)
            results.append(attempt)
            prompt.saved_seconds = 0
            if rollout == GREEDY and attempt.failed and prompt.task.rollouts:
                failed.append(prompt)
        self._deliver(results, sum(each.is_last for each in answered) - len(failed))
        return failed

    def _report(self, skips: Sequence[Skip], finished: int) -> list[_Prompt]:
        self._deliver(skips, finished)
        return []
