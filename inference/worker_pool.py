"""Answering on every GPU of this machine: one process for each, fed from one stream of tasks.

Only this process writes results. Workers are new interpreters and not multiprocessing's, which would run the user's
script again in each of them.
"""

import itertools
import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from queue import SimpleQueue
from typing import Self

from ..core.environment import read_environment
from ..core.errors import GproError
from ..core.iterables import batched
from ..models.catalog import ModelSpec
from ..models.hub import model_folder
from ..store.runs import Run
from . import worker as protocol
from .tasks import Answer, Deliver, Task, with_images
from .worker import Delivered, Done, Failed, Load, Logged, Report, Took, received, send

log = logging.getLogger(__name__)

# By device, the tasks that wait at each worker. They are dealt in turn, so a short job is shared out evenly.
WAITING_TASKS = {"cpu": 16, "cuda": 128}
# Rows about one image go to one worker, which encodes it once; but no more of them than this.
_CHUNK_TASKS = 16


@dataclass(frozen=True)
class Seat:
    """Where one worker runs, and the environment variables that put it there."""

    name: str
    variables: Mapping[str, str]


def worker_count() -> int:
    """One for each GPU, or fewer if GPRO_WORKERS says so. Without a GPU, that many share the cores."""
    from ..models.devices import gpus_in_use

    gpus, wanted = len(gpus_in_use()), read_environment().workers
    return min(wanted or gpus, gpus) if gpus else wanted or 1


def worker_pool(spec: ModelSpec) -> "WorkerPool":
    """Checks that `spec` fits and downloads it, once for all the workers."""
    import torch

    from ..models.devices import gpus_in_use, place_model, release_gpu_memory

    release_gpu_memory()
    device, gpus, count = place_model(spec, on_any_gpu=True).device, gpus_in_use(), worker_count()
    model_folder((spec.base or spec).location)
    log.info("Loading %s %s.", spec.name, f"on {count} GPUs" if gpus else f"in {count} CPU processes")
    return WorkerPool(seats_for(gpus, count, torch.get_num_threads()), WAITING_TASKS[device.type])


def seats_for(gpus: Sequence[int], count: int, threads: int) -> list[Seat]:
    shared = {"OMP_NUM_THREADS": str(max(1, threads // count))}
    if not gpus:
        return [Seat(f"CPU worker {number}", shared | {"GPRO_DEVICE": "cpu"}) for number in range(count)]
    return [
        Seat(f"GPU {gpu}", shared | {"GPRO_DEVICE": "cuda", "CUDA_VISIBLE_DEVICES": visible_devices([gpu])})
        for gpu in gpus[:count]
    ]


def visible_devices(gpus: Sequence[int]) -> str:
    """The CUDA_VISIBLE_DEVICES that shows another process only these of this process's GPUs."""
    names = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    return ",".join(names[gpu].strip() if any(names) else str(gpu) for gpu in gpus)


class _Worker:
    def __init__(self, seat: Seat, reports: SimpleQueue[tuple["_Worker", Report]]) -> None:
        self.name, self.waiting = seat.name, 0
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {protocol.__name__} import main; main()"],
            env={**os.environ, **seat.variables, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is for this process, which then stops the workers.
        )
        assert self._process.stdin and self._process.stdout
        self._orders, self._replies = self._process.stdin, self._process.stdout
        threading.Thread(target=self._listen, args=(reports,), daemon=True).start()

    def send(self, message: object) -> None:
        send(self._orders, message)

    def kill(self) -> None:
        self._process.kill()
        with suppress(BrokenPipeError):
            self._orders.close()

    def wait(self) -> None:
        self._process.wait()

    def _listen(self, reports: SimpleQueue[tuple["_Worker", Report]]) -> None:
        try:
            with self._replies:
                for report in received(self._replies):
                    reports.put((self, report))
        except Exception as error:  # Or the pool would wait for this worker for ever.
            reports.put((self, Failed(repr(error), "Its report could not be read.")))
        else:
            advice = "The work so far is saved. Run the same command to go on."
            reports.put((self, Failed(f"the worker {_ending(self._process.wait())}. {advice}")))

    def error(self, failure: Failed) -> Exception:
        if failure.trace is None:
            return GproError(f"On {self.name}: {failure.message}")
        return RuntimeError(f"On {self.name}: {failure.message}\n{failure.trace}")


def _ending(status: int) -> str:
    if status >= 0:
        return f"ended with status {status}"
    if -status == signal.SIGKILL:
        return "was killed, which usually means that the machine's memory ran out"
    return f"was ended by a signal ({signal.strsignal(-status)})"


class WorkerPool:
    def __init__(self, seats: Sequence[Seat], waiting_tasks: int) -> None:
        self._seats, self._waiting_tasks = seats, waiting_tasks
        self._workers: list[_Worker] = []
        self._reports: SimpleQueue[tuple[_Worker, Report]] = SimpleQueue()
        self._loaded: Load | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for worker in self._workers:
            worker.kill()
        for worker in self._workers:
            worker.wait()

    def load(self, order: Load) -> None:
        """A GPU that cannot take the model, perhaps because another job has it, is left out."""
        if order == self._loaded:
            return
        if not self._workers:
            for seat in self._seats:
                self._workers.append(_Worker(seat, self._reports))
        failures: dict[_Worker, Failed] = {}
        for worker, report in self._reports_on(order):
            if isinstance(report, Failed):
                failures.setdefault(worker, report)  # The first has the cause. Its ending follows.
        if len(failures) == len(self._workers):
            raise self._workers[0].error(failures[self._workers[0]])
        for worker, failure in failures.items():
            log.warning("Going on without %s: %s", worker.name, failure.message)
            worker.kill()
            worker.wait()
            self._workers.remove(worker)
        self._loaded = order

    def work(self, run: Run, tasks: Iterable[Task], deliver: Deliver) -> None:
        reports, chunks = self._reports_on(run), _chunks(tasks)
        more = self._deal(chunks)
        for worker, report in reports:
            if isinstance(report, Failed):
                raise worker.error(report)
            if isinstance(report, Took):
                worker.waiting -= report.count
                more = more and self._deal(chunks)
            elif isinstance(report, Delivered):
                # Stored times are of the whole machine's clock, which each worker's saving shortens only in part.
                share = 1 / len(self._workers)
                results = [
                    replace(each, saved_seconds=share * each.saved_seconds) if isinstance(each, Answer) else each
                    for each in report.results
                ]
                deliver(results, report.finished)

    def _deal(self, chunks: Iterator[list[Task]]) -> bool:
        """Top up the workers' queues. Returns whether any tasks may be left."""
        while (worker := min(self._workers, key=lambda each: each.waiting)).waiting < self._waiting_tasks:
            if (chunk := next(chunks, None)) is None:
                for worker in self._workers:
                    worker.send([])
                return False
            worker.send(with_images(chunk))
            worker.waiting += len(chunk)
        return True

    def _reports_on(self, order: Load | Run) -> Iterator[tuple[_Worker, Report]]:
        """Give every worker `order` now. Its reports follow, until each has done it or failed."""
        for worker in self._workers:
            worker.send(order)
        return self._until_done(set(self._workers))

    def _until_done(self, busy: set[_Worker]) -> Iterator[tuple[_Worker, Report]]:
        while busy:
            worker, report = self._reports.get()
            if isinstance(report, Logged):
                log.log(report.level, "On %s: %s", worker.name, report.text)
            elif worker in self._workers:
                if isinstance(report, Done | Failed):
                    busy.discard(worker)
                yield worker, report


def _chunks(tasks: Iterable[Task]) -> Iterator[list[Task]]:
    for _, same_images in itertools.groupby(tasks, key=lambda task: task.question.pictures):
        yield from batched(same_images, _CHUNK_TASKS)
