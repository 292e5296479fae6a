"""Choosing what answers for a model: this process, servers, or a Ray cluster."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec

from ..core.errors import GproError, UsageError
from ..core.layout import Layout, PathLike, as_strings
from ..core.records import Question
from ..models.catalog import FAMILY_NAMES, ModelSpec, resolve_model, resolve_served_model
from ..models.loader import ModelLoader
from ..remote.endpoints import server_endpoint
from ..store.database import Store
from ..store.runs import Run
from .tasks import Backend

log = logging.getLogger(__name__)

REQUESTS_PER_SERVER = 64


@dataclass(frozen=True)
class Engine:
    """Each back end is imported when it starts: a run with nothing to do should not wait for torch."""

    spec: ModelSpec
    servers: tuple[str, ...] = ()
    concurrency: int | None = None
    ray: str | None = None
    loader: ModelLoader | None = None
    route_shares: tuple[tuple[float, ...], ...] | None = None  # By layer, to draw routes from at random.

    def check(self) -> None:
        """Refuse now a model that this machine could not run."""
        if not self.servers and self.ray in (None, "local"):
            from ..models.devices import place_model

            place_model(self.spec)

    def recognised(self, store: Store, run: Run, eval_set: Sequence[Question] | None = None) -> Run:
        """A name does not say which weights a server holds, so this finds out whose stored work is theirs."""
        if not self.servers:
            return run
        from .servers import recognise_student

        return recognise_student(store, run, self.spec, eval_set)

    def start(self) -> Backend:
        if self.servers:
            from .servers import ServedBackend

            concurrency = self.concurrency or REQUESTS_PER_SERVER * len(self.servers)
            return ServedBackend(self.spec, server_endpoint(self.servers), concurrency)
        if self.ray:
            from .ray_cluster import ClusterBackend

            return ClusterBackend(self.spec, self.ray)
        from .local import LocalBackend

        return LocalBackend(self.spec, self.loader, self.route_shares)


@dataclass(frozen=True)
class EngineOptions:
    """Where the user wants a model to run. With neither `servers` nor `ray`, it runs in this process."""

    servers: Sequence[str] = ()
    concurrency: int | None = None
    ray: str | None = None
    loader: ModelLoader | None = None

    def __post_init__(self) -> None:
        if self.ray and self.servers:
            raise UsageError("Give --server or --ray, not both: several servers need no Ray.")
        if self.concurrency is not None and self.concurrency < 1:
            raise UsageError("--concurrency must be at least 1.")
        if self.ray and find_spec("ray") is None:
            raise GproError('--ray needs the ray extra. In the project\'s folder, run: pip install ".[ray]"')


def choose_engine(model: PathLike, layout: Layout, options: EngineOptions) -> Engine:
    if not options.servers:
        return Engine(resolve_model(model, layout), ray=options.ray, loader=options.loader)
    spec, trainable = resolve_served_model(os.fspath(model))
    if not trainable:
        log.info("%s can be diagnosed and exported, but not trained unless it is a %s model.", spec.name, FAMILY_NAMES)
    return Engine(spec, server_endpoint(as_strings(options.servers)).urls, options.concurrency)
