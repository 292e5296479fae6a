"""The thread that runs the model. A new request joins the running batch, and an abandoned one leaves it."""

import logging
import queue
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from ..core.errors import RowError
from ..core.records import Message, Route
from ..inference.local import read_what_fits, roomy_decoder
from ..models.assistant import Assistant
from ..models.generation import Request, Row, Sampling
from .text_stream import TextStream

log = logging.getLogger(__name__)

# Running replies pause while prompts are read, so only a few are read between steps.
_READ_AT_ONCE = 4


@dataclass(frozen=True)
class Ending:
    finish_reason: str
    prompt_tokens: int
    tokens: int
    route_counts: list[int] | None


@dataclass(frozen=True)
class Delta:
    """More text of one of a request's choices."""

    index: int
    text: str
    ending: Ending | None


@dataclass(frozen=True)
class Job:
    """One request, with a seed for each choice. `send` is called on the worker's thread."""

    message: Message
    sampling: Sampling
    max_tokens: int
    seeds: Sequence[int]
    stops: Sequence[str]
    send: Callable[[Delta | Exception], object]
    abandoned: threading.Event = field(default_factory=threading.Event)


@dataclass(frozen=True)
class _Choice:
    job: Job
    number: int
    stream: TextStream


class ModelWorker:
    def __init__(self, assistant: Assistant) -> None:
        self._policy = assistant.policy
        # A prompt is refused only if it leaves room for no token at all.
        self._ask = assistant.settings.model_copy(update={"max_new_tokens": 1})
        self._decoder = roomy_decoder(self._policy)
        self._choices: dict[Row, _Choice] = {}
        self._inbox: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="model", daemon=True)
        self._thread.start()

    def submit(self, job: Job) -> None:
        self._inbox.put(job)

    def close(self) -> None:
        self._closing = True
        self._inbox.put(None)
        self._thread.join()

    def _run(self) -> None:
        while not self._closing:
            jobs = self._take_jobs()
            self._guarded(jobs, lambda: self._start(jobs))  # noqa: B023
            if not self._guarded([choice.job for choice in self._choices.values()], self._advance):
                self._decoder, self._choices = roomy_decoder(self._policy), {}

    def _guarded(self, jobs: Sequence[Job], work: Callable[[], None]) -> bool:
        """A bug fails the requests that met it, and the server goes on."""
        try:
            work()
        except Exception as error:
            log.exception("A request failed.")
            for job in jobs:
                job.send(error)
            return False
        return True

    def _take_jobs(self) -> list[Job]:
        """Waits only if there is nothing else to do."""
        jobs: list[Job] = []
        while len(jobs) < _READ_AT_ONCE and self._decoder.wants_more:
            try:
                job = self._inbox.get(block=not (jobs or self._decoder.busy))
            except queue.Empty:
                break
            if job is None:
                break
            jobs += [] if job.abandoned.is_set() else [job]
        return jobs

    def _start(self, jobs: Sequence[Job]) -> None:
        backbone, messages = self._policy.backbone, [job.message for job in jobs]
        contexts = read_what_fits(self._policy.reader, messages, self._ask) if jobs else []
        for job, context in zip(jobs, contexts, strict=True):
            if isinstance(context, RowError):
                job.send(context)
                continue
            cap = min(job.max_tokens, backbone.context_length - context.length)
            for number, seed in enumerate(job.seeds):
                row = self._decoder.submit(Request(context, seed, cap, job.sampling))
                self._choices[row] = _Choice(job, number, TextStream(backbone.tokenizer, job.stops))

    def _advance(self) -> None:
        for row in [row for row, choice in self._choices.items() if choice.job.abandoned.is_set()]:
            self._drop(row)
        self._decoder.advance()
        for row, choice in list(self._choices.items()):
            if row.out_of_memory:
                choice.job.send(RowError("out of memory", "send fewer images, or lower max_tokens"))
                self._drop(row)
                continue
            text = choice.stream.add(row.tokens[len(choice.stream.tokens) : row.decoded])
            if row.finished or choice.stream.stopped:
                text += choice.stream.finish()
                choice.job.send(Delta(choice.number, text, _ending(row, choice.stream)))
                self._drop(row)
            elif text:
                choice.job.send(Delta(choice.number, text, None))

    def _drop(self, row: Row) -> None:
        self._decoder.cancel(row)
        del self._choices[row]


def _ending(row: Row, stream: TextStream) -> Ending:
    tokens, trace = len(stream.tokens), row.completion().trace
    counts = trace.routes[:tokens].flatten().bincount(minlength=len(Route)).tolist() if trace else None
    return Ending("stop" if row.stopped or stream.stopped else "length", row.request.context.length, tokens, counts)
