"""Running a model on vLLM: its spread over the GPUs, and the flags that make it see what the built-in engine sees.

The flags follow the source of vLLM 0.36.
"""

import json
import logging
import os
import secrets
import shutil
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core.environment import read_environment
from ..core.errors import GproError
from ..core.settings import ImageFit
from ..models.catalog import ModelSpec
from ..models.hub import config_file, model_folder
from ..remote.endpoints import Endpoint
from ..store.runs import Run
from .launcher import HOST, START_SECONDS, Launch, Server, launched
from .tasks import Answer, Attempt, Deliver, Skip, Task
from .worker_pool import visible_devices

log = logging.getLogger(__name__)

# Half of them ask for four attempts, so this is about the 640 sequences that an 80 GB card holds for a 7B model.
REQUESTS_PER_REPLICA = 256
# On a small card most of those wait their turn.
_TIMEOUT_SECONDS = 3600.0
# The share of a replica's memory that its weights should leave to the cache, and the least that they must.
_WANTED_ROOM, _LEAST_ROOM = 0.4, 0.15
_MAX_IMAGES = 64


def find_vllm() -> str | None:
    """vLLM pins its own torch, so it may be in another environment. This one need not be on the PATH."""
    return shutil.which("vllm") or shutil.which("vllm", path=sysconfig.get_path("scripts"))


@dataclass(frozen=True)
class Spread:
    """`replicas` copies of the model, each split over `shards` GPUs."""

    replicas: int = 1
    shards: int = 1


def spread_over(gpu_bytes: Sequence[int], weight_bytes: float, heads: int) -> Spread | None:
    """As few shards as leave room for a large cache: shards wait for each other, and replicas do not."""
    splits = [shards for shards in (1, 2, 4, 8, 16) if shards <= len(gpu_bytes) and heads % shards == 0]
    for room in (_WANTED_ROOM, _LEAST_ROOM):
        for shards in splits:
            if weight_bytes <= (1 - room) * shards * min(gpu_bytes):
                return Spread(len(gpu_bytes) // shards, shards)
    return None


def plan_spread(spec: ModelSpec) -> Spread | None:
    """None if the model does not fit even on all of this machine's GPUs."""
    import torch

    from ..models.devices import gpus_in_use

    if not (gpus := gpus_in_use()):
        return Spread()
    config = json.loads(config_file(spec.location).read_bytes())
    return spread_over(
        [torch.cuda.get_device_properties(gpu).total_memory for gpu in gpus],
        spec.parameters * (4 if read_environment().dtype == "float32" else 2),
        (config.get("text_config") or config).get("num_attention_heads", 16),
    )


def checked_spread(spec: ModelSpec) -> Spread:
    if (spread := plan_spread(spec)) is None:
        raise GproError(
            f"{spec.name} does not fit in vLLM on this machine's GPUs. Leave out small ones with CUDA_VISIBLE_DEVICES, "
            "try --engine builtin or a smaller model, or serve it elsewhere and give --server URL."
        )
    return spread


def processor_settings(fit: ImageFit) -> dict[str, Any]:
    """Images come already sized, and with these the model's processor neither resizes nor tiles them."""
    if fit.square:
        return {"do_image_splitting": False, "size": {"longest_edge": round(fit.max_pixels**0.5)}}
    if fit.fill:
        return {"max_soft_tokens": fit.max_pixels // fit.multiple**2}
    if fit.multiple > 1:
        return {"size": {"shortest_edge": fit.multiple**2, "longest_edge": fit.max_pixels}}
    return {}


def _flags(spec: ModelSpec, fit: ImageFit, spread: Spread) -> list[str]:
    return [
        *("--served-model-name", spec.location),
        *("--data-parallel-size", str(spread.replicas)),
        *("--tensor-parallel-size", str(spread.shards)),
        *("--dtype", read_environment().dtype or "auto"),
        *("--max-model-len", "auto"),  # The model's whole context, or as much as the memory holds.
        *("--limit-mm-per-prompt", json.dumps({"image": _MAX_IMAGES, "video": 0, "audio": 0})),
        *("--mm-processor-kwargs", json.dumps(processor_settings(fit))),
        *("--generation-config", "vllm"),  # The model's own would cap lengths and make sampling greedy.
        *("--chat-template-content-format", "openai"),  # Images stay where they stand in the question.
        *("--default-chat-template-kwargs", json.dumps({"enable_thinking": False})),
        "--disable-uvicorn-access-log",
    ]


def _variables(program: str, gpus: Sequence[int], key: str) -> dict[str, str]:
    return {
        "VLLM_API_KEY": key,  # Loopback is open to the machine's other users.
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": HOST,
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "VLLM_ENGINE_READY_TIMEOUT_S": str(START_SECONDS),
        "PATH": os.pathsep.join([str(Path(program).resolve().parent), *os.get_exec_path()]),  # For its compilers.
    } | ({"CUDA_VISIBLE_DEVICES": visible_devices(gpus)} if gpus else {})


@dataclass(frozen=True)
class VllmBackend:
    spec: ModelSpec
    server: Server
    endpoint: Endpoint
    concurrency: int

    def work(self, run: Run, tasks: Iterable[Task], deliver: Deliver) -> None:
        from .servers import ServedBackend

        def deliver_graded(results: Sequence[Answer | Skip], finished: int) -> None:
            """As the built-in engine does. These answers cost nothing, so none need be stored ahead of its grade."""
            deliver([result for result in results if isinstance(result, Attempt | Skip)], finished)

        served = ServedBackend(self.spec, self.endpoint, self.concurrency)
        with self.server.watched(served.give_up):
            served.work(run, tasks, deliver_graded)


@contextmanager
def running_vllm(spec: ModelSpec, fit: ImageFit, concurrency: int | None, log_file: Path) -> Iterator[VllmBackend]:
    from ..models.devices import gpus_in_use, release_gpu_memory

    program, spread, key = find_vllm() or "vllm", checked_spread(spec), secrets.token_urlsafe()
    gpus = gpus_in_use()[: spread.replicas * spread.shards]
    # By its folder, so that vLLM has the revision that training will load.
    command = [program, "serve", str(model_folder(spec.location)), *_flags(spec, fit, spread)]
    advice = "Run again, or use --engine builtin (GPRO_ENGINE=builtin for any command)."
    release_gpu_memory()
    where = f"{len(gpus)} GPUs" if len(gpus) > 1 else "one GPU" if gpus else "the CPU"
    log.info("Starting vLLM with %s on %s, which can take minutes. Its log is %s.", spec.name, where, log_file)
    with launched(Launch("vLLM", command, _variables(program, gpus, key), log_file, advice)) as server:
        endpoint = Endpoint((server.url,), key, is_openai=False, timeout_seconds=_TIMEOUT_SECONDS)
        yield VllmBackend(spec, server, endpoint, concurrency or REQUESTS_PER_REPLICA * spread.replicas)
