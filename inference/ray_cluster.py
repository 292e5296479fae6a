"""Answering on a Ray cluster: one actor per GPU. Only this process writes results."""

import logging
import os
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

from ..core.errors import GproError, first_line
from ..core.iterables import batched
from ..models.catalog import ModelSpec
from ..store.runs import Run
from .tasks import Answer, Deliver, Skip, Task, with_images, without_images

log = logging.getLogger(__name__)

ROWS_PER_CHUNK = {"cpu": 32, "cuda": 256}
# Rows whose workers keep dying are halved until the one that kills them stands alone.
DEATHS_BEFORE_SPLIT = 2
WAIT_FOR_WORKERS_SECONDS = 1800.0


@contextmanager
def private_ray(local: bool) -> Iterator[Any]:
    """The ray module, set so that a cluster started inside this block contacts nobody.

    Ray's API server queries cloud metadata addresses before it checks whether usage statistics are off, and
    `include_dashboard=False` still starts it (UsageStatsHead.run, Ray 2.61). No setting leaves it out, so it is
    patched out. If Ray renames the method, the patch fails before anything starts.
    """
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if local:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # On any system, this keeps Ray on loopback.
    import ray

    with patch("ray._private.node.Node.start_api_server"):
        yield ray


class _Worker:
    """Runs on the cluster."""

    def __init__(self, spec: ModelSpec) -> None:
        self._spec = spec

    def load(self) -> None:
        from .local import LocalBackend

        self._backend = LocalBackend(self._spec)

    def answer(self, run: Run, tasks: Sequence[Task]) -> list[Answer | Skip]:
        results: list[Answer | Skip] = []
        self._backend.work(run, tasks, lambda delivered, _: results.extend(delivered))
        return without_images(results)


@dataclass(frozen=True)
class _Chunk:
    tasks: list[Task]
    deaths: int = 0


class ClusterBackend:
    def __init__(self, spec: ModelSpec, address: str) -> None:
        self._spec, self._address = spec, address

    def work(self, run: Run, tasks: Iterable[Task], deliver: Deliver) -> None:
        with private_ray(local=self._address == "local") as ray:
            started_here = not ray.is_initialized()
            if started_here:
                options = {"include_dashboard": False} if self._address == "local" else {}
                try:
                    ray.init(self._address, logging_level=logging.ERROR, log_to_driver=False, **options)
                except (ConnectionError, ValueError) as error:
                    raise GproError(f"No Ray cluster at {self._address}. Check --ray ({first_line(error)})") from error
            pool = _Pool(ray, self._spec, run, deliver)
            try:
                pool.work(tasks)
            finally:
                pool.close()
                if started_here:
                    ray.shutdown()


class _Pool:
    """Only an actor that has loaded its model gets rows, so none wait on a node that is gone."""

    def __init__(self, ray: Any, spec: ModelSpec, run: Run, deliver: Deliver) -> None:
        self._ray, self._spec, self._run, self._deliver = ray, spec, run, deliver
        self._running: dict[Any, tuple[Any, _Chunk | None]] = {}  # By future: the actor, and its rows if loaded.
        self._idle: list[Any] = []
        self._redo: deque[_Chunk] = deque()
        self._failed_starts = 0

    def work(self, tasks: Iterable[Task]) -> None:
        nodes = [node["Resources"] for node in self._ray.nodes() if node["Alive"]]
        gpus, cores = int(sum(node.get("GPU", 0) for node in nodes)), [n["CPU"] for n in nodes if n.get("CPU")]
        if not gpus and not cores:
            raise GproError("The Ray cluster has no GPU or CPU to work on. Add a worker node.")
        # Without GPUs, one actor per node: torch uses all of its cores.
        self._resources = {"num_gpus": 1} if gpus else {"num_cpus": min(cores)}
        log.info("Starting %d Ray workers on %s.", gpus or len(cores), "GPUs" if gpus else "CPUs")
        for _ in range(gpus or len(cores)):
            self._start_actor()

        chunks = map(_Chunk, batched(tasks, ROWS_PER_CHUNK["cuda" if gpus else "cpu"]))
        last_busy = time.monotonic()
        while True:
            if not self._redo and (chunk := next(chunks, None)):
                self._redo.append(chunk)
            if self._redo and self._idle:
                self._assign(self._idle.pop(), self._redo.popleft())
                continue
            if any(chunk for _, chunk in self._running.values()):
                last_busy = time.monotonic()
            elif not self._redo:
                return
            elif time.monotonic() - last_busy > WAIT_FOR_WORKERS_SECONDS:
                raise GproError("No Ray worker has come up for half an hour. Check the cluster, then run again.")
            for future in self._ray.wait(list(self._running), timeout=1)[0]:
                self._collect(future, *self._running.pop(future))

    def close(self) -> None:
        for actor in [*self._idle, *(actor for actor, _ in self._running.values())]:
            self._ray.kill(actor)

    def _start_actor(self) -> None:
        actor = self._ray.remote(_Worker).options(**self._resources).remote(self._spec)
        self._running[actor.load.remote()] = (actor, None)

    def _assign(self, actor: Any, chunk: _Chunk) -> None:
        self._running[actor.answer.remote(self._run, with_images(chunk.tasks))] = (actor, chunk)

    def _collect(self, future: Any, actor: Any, chunk: _Chunk | None) -> None:
        try:
            results = self._ray.get(future)
        except self._ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, GproError):
                raise GproError(f"On a Ray worker: {error.cause}") from error
            raise
        except self._ray.exceptions.RayError as error:
            self._replace(actor, chunk, error)
        else:
            self._idle.append(actor)
            self._failed_starts = 0
            if chunk is not None:
                self._deliver(results, len(chunk.tasks))

    def _replace(self, actor: Any, chunk: _Chunk | None, error: Exception) -> None:
        self._failed_starts += chunk is None
        if self._failed_starts > 2 * (len(self._running) + len(self._idle) + 1):
            raise GproError(
                f"Ray workers die while loading. Check each node's memory, and that it has this version of "
                f"gpro-data ({first_line(error)})"
            ) from error
        log.info("A Ray worker was lost. Its rows will be done again.")
        self._ray.kill(actor)
        self._start_actor()
        if chunk is None:
            return
        tasks, half = chunk.tasks, len(chunk.tasks) // 2
        if chunk.deaths < DEATHS_BEFORE_SPLIT:
            self._redo.append(_Chunk(tasks, chunk.deaths + 1))
        elif half:
            self._redo += [_Chunk(tasks[:half], chunk.deaths), _Chunk(tasks[half:], chunk.deaths)]
        else:
            self._deliver([task.skipped("worker died", first_line(error)) for task in tasks], len(tasks))
