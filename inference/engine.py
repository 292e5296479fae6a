"""Choosing what answers for a model: this process, a worker on each GPU, vLLM, servers, or a Ray cluster."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from ..core.environment import read_environment
from ..core.errors import GproError, UsageError
from ..core.layout import Layout, PathLike, as_strings
from ..core.records import Question
from ..core.settings import AskSettings, ImageFit
from ..models.catalog import FOUR_BIT, ModelSpec, resolve_model, resolve_served_model
from ..models.loader import ModelLoader
from ..remote.endpoints import server_endpoint
from ..store.database import Store
from ..store.runs import Run
from .keeping import is_keeping, kept
from .tasks import Backend, Deliver, Task
from .vllm_server import checked_spread, find_vllm, plan_spread, running_vllm
from .worker import Load
from .worker_pool import worker_count, worker_pool

log = logging.getLogger(__name__)

REQUESTS_PER_SERVER = 64
AUTO, BUILTIN, VLLM = ENGINES = ("auto", "builtin", "vllm")


@dataclass(frozen=True)
class Engine:
    """Each back end imports torch only when it starts: a run with nothing to do should not wait for that."""

    spec: ModelSpec
    servers: tuple[str, ...] = ()
    concurrency: int | None = None
    ray: str | None = None
    loader: ModelLoader | None = None
    route_shares: tuple[tuple[float, ...], ...] | None = None  # By layer, to draw routes from at random.
    vllm_log: Path | None = None  # Given if the model is to run on vLLM.

    @property
    def is_vllm(self) -> bool:
        return self.vllm_log is not None

    @property
    def _is_in_this_process(self) -> bool:
        return not (self.servers or self.ray or self.is_vllm) and (self.loader is not None or worker_count() == 1)

    def asking(self, ask: AskSettings) -> "Engine":
        """vLLM is started for one pixel budget, so it must know that beforehand."""
        return replace(self, spec=replace(self.spec, ask=ask))

    def check(self) -> None:
        """Refuse now a model that this machine could not run."""
        if self.is_vllm:
            checked_spread(self.spec)
        elif not self.servers and self.ray in (None, "local"):
            from ..models.devices import place_model

            # A loader may hold the model already.
            place_model(self.spec, on_any_gpu=self.loader is not None or not self._is_in_this_process)

    def recognised(self, store: Store, run: Run, eval_set: Sequence[Question] | None = None) -> Run:
        """A name does not say which weights a server holds, so this finds out whose stored work is theirs."""
        if not self.servers:
            return run
        from .servers import recognise_student

        return recognise_student(store, run, self.spec, eval_set)

    def start(self) -> Backend:
        """Other processes start now if they will be kept, and otherwise for each call of the back end's `work`."""
        if self.servers:
            from .servers import ServedBackend

            concurrency = self.concurrency or REQUESTS_PER_SERVER * len(self.servers)
            return ServedBackend(self.spec, server_endpoint(self.servers), concurrency)
        if self.ray:
            from .ray_cluster import ClusterBackend

            return ClusterBackend(self.spec, self.ray)
        if self._is_in_this_process:
            from .local import LocalBackend

            with kept("this process", lambda: nullcontext(ModelLoader())) as loader:
                return LocalBackend(self.spec, self.loader or loader, self.route_shares)
        backend = _OtherProcesses(self)
        if is_keeping():  # So that the wait does not count as time spent answering.
            with backend.running(self.spec.ask.image_fit):
                pass
        return backend


@dataclass(frozen=True)
class _OtherProcesses:
    """Starts them again if another model has had the GPUs in the meantime."""

    engine: Engine

    def work(self, run: Run, tasks: Iterable[Task], deliver: Deliver) -> None:
        with self.running(run.ask.image_fit) as backend:
            backend.work(run, tasks, deliver)

    @contextmanager
    def running(self, fit: ImageFit) -> Iterator[Backend]:
        spec, concurrency, log_file = self.engine.spec, self.engine.concurrency, self.engine.vllm_log
        if log_file is not None:
            with kept((VLLM, spec.identity, fit), lambda: running_vllm(spec, fit, concurrency, log_file)) as server:
                yield server
        else:  # A checkpoint and its base share their workers, as they share their weights.
            with kept((BUILTIN, (spec.base or spec).identity), lambda: worker_pool(spec)) as pool:
                pool.load(Load(spec, self.engine.route_shares))
                yield pool


@dataclass(frozen=True)
class EngineOptions:
    """Where the user wants a model to run. A `loader` keeps it in this process, to share it between stages."""

    servers: Sequence[str] = ()
    concurrency: int | None = None
    ray: str | None = None
    loader: ModelLoader | None = None
    engine: str | None = None

    def __post_init__(self) -> None:
        if self.ray and self.servers:
            raise UsageError("Give --server or --ray, not both: several servers need no Ray.")
        if self.engine not in (None, *ENGINES):
            raise UsageError(f"--engine is one of {', '.join(ENGINES)}, not {self.engine}.")
        if self.engine in (BUILTIN, VLLM) and self.servers:
            raise UsageError("Give --server or --engine, not both: a server has its own engine.")
        if self.engine == VLLM and (self.ray or self.loader):
            raise UsageError("--engine vllm starts a server on this machine, so it takes neither --ray nor a loader.")
        if self.concurrency is not None and self.concurrency < 1:
            raise UsageError("--concurrency must be at least 1.")
        if self.ray and find_spec("ray") is None:
            raise GproError('--ray needs the ray extra. In the project\'s folder, run: pip install ".[ray]"')

    def following(self, mined: Run) -> "EngineOptions":
        """A model that was mined without vLLM goes on without it, unless the user says otherwise."""
        is_chosen = self.engine or read_environment().engine or self.servers
        return self if is_chosen or mined.by_vllm else replace(self, engine=BUILTIN)


def choose_engine(
    model: PathLike, layout: Layout, options: EngineOptions, *, beside: ModelSpec | None = None
) -> Engine:
    if not options.servers:
        return engine_for(resolve_model(model, layout), layout, options, beside=beside)
    spec, trainable = resolve_served_model(os.fspath(model))
    if not trainable:
        log.info("To train %s afterwards, give `train --model` its hub id or folder.", spec.name)
    return Engine(spec, server_endpoint(as_strings(options.servers)).urls, options.concurrency)


def engine_for(spec: ModelSpec, layout: Layout, options: EngineOptions, *, beside: ModelSpec | None = None) -> Engine:
    """For a model that is run here. One that is compared `beside` it must be able to use the same engine."""
    is_checkpoint = any(each and each.base for each in (spec, beside))
    if options.engine == VLLM and is_checkpoint:
        raise UsageError(
            "vLLM cannot run a checkpoint. Leave out --engine, or give it the folder that `export` writes."
        )
    builtin = Engine(spec, ray=options.ray, loader=options.loader)
    if is_checkpoint or options.ray or options.loader or not _wants_vllm(options.engine):
        return builtin
    # Only the built-in engine packs weights, and a model that fits on several GPUs together needs no packing.
    if spec.four_bit and options.engine != VLLM and (read_environment().bits or plan_spread(spec) is None):
        return builtin
    return Engine(spec.in_four_bits(False), concurrency=options.concurrency, vllm_log=layout.root / "vllm.log")


def _wants_vllm(engine: str | None) -> bool:
    engine = engine or read_environment().engine or AUTO
    if engine == VLLM and find_vllm() is None:
        raise GproError('vLLM is not installed. In the project\'s folder, run: pip install ".[vllm]"')
    if engine == AUTO and find_vllm() is not None:
        from ..models.devices import gpus_in_use

        return bool(gpus_in_use())
    return engine == VLLM


def may_charge(mined: Run) -> bool:
    """Whether asking the student again could cost money: it was served, and is no model that we could run here."""
    return bool(mined.servers) and not resolve_served_model(mined.model)[1]


def student_starter(
    store: Store, run: Run, servers: Sequence[str], loader: ModelLoader | None
) -> Callable[[], Backend]:
    """Finds the mined model again. One that was served is asked where it was, or at `servers`."""

    def start() -> Backend:
        served_at = (servers or run.servers) if run.servers else ()
        options = EngineOptions(served_at, loader=loader).following(run)
        engine = choose_engine(run.model, store.layout, options)
        spec = engine.spec.in_four_bits(run.identity.endswith(FOUR_BIT))  # As it was mined.
        if spec.identity != run.identity:
            raise GproError(f"{run.location} has changed since it was mined. Mine it again before probing.")
        if spec != engine.spec:
            engine = Engine(spec, loader=loader)
        if served_at:  # A probe says nothing about a failure if another model answers it.
            from .servers import check_student

            check_student(store, run, engine.spec, as_strings(served_at))
        return engine.asking(run.ask).start()

    return start
