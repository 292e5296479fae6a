"""Starting one training process for each GPU of this machine.

torchrun would do, but it kills its workers 30 seconds after a SIGTERM, which is less than a step can take.
"""

import json
import logging
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ..core.console import MessageHandler
from ..core.environment import read_environment
from ..core.errors import GproError, UsageError
from ..core.interrupts import Interrupted, stop_requests
from ..core.layout import Layout
from ..models.devices import gpus_in_use, pick_device, release_gpu_memory
from .config import TrainConfig
from .distributed import TIMEOUT, LostContact
from .plan import TrainPlan, make_plan
from .stages import fit

_PACKAGE_LOG = logging.getLogger(__package__.partition(".")[0])
_GRACE_SECONDS = 5


def processes_to_start(wanted: int | None) -> int:
    if read_environment().world_size > 1:  # Another launcher has started them.
        return 1
    if not (available := len(gpus_in_use())):
        return wanted or 1
    if wanted is not None and wanted > available:
        raise UsageError(f"--processes can be at most {available}, one for each GPU in use.")
    return wanted or available


def worker_environment(count: int) -> dict[str, str]:
    # On Linux, nothing need listen on the network.
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    # They share the threads even if the user set their number: with more than cores, a step takes ten times as long.
    threads = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // count))}
    return {**loopback, **os.environ, **threads, "WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}


def launch(plan: TrainPlan, count: int) -> None:
    release_gpu_memory()
    job = {
        "workspace": str(plan.layout.root),
        "model": plan.model.location,
        "curriculum": str(plan.curriculum),
        "config": plan.config.model_dump(mode="json"),
        "graders": list(plan.given_graders),
        "log_level": _PACKAGE_LOG.getEffectiveLevel(),
    }
    shared = worker_environment(count)
    workers: list[subprocess.Popen[bytes]] = []

    def pass_on_the_request() -> None:
        for worker in workers:
            worker.terminate()

    with tempfile.TemporaryDirectory() as folder, stop_requests(pass_on_the_request) as stop:
        try:
            for rank in range(count):
                workers.append(
                    subprocess.Popen(
                        [sys.executable, "-P", "-m", __name__, folder, json.dumps(job)],
                        env=shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
                        stdin=subprocess.PIPE,
                        start_new_session=True,  # Or Ctrl-C would reach each worker twice, and so insist.
                    )
                )
            _wait(workers)
            codes = [worker.poll() for worker in workers]
        finally:
            for worker in workers:
                worker.kill()
                worker.communicate()
        if not any(codes):
            return
        if stop.is_set():
            raise Interrupted
        if said := sorted(Path(folder).glob("*.error")):
            raise GproError(said[0].read_text(encoding="utf-8"))
        rank, code = min(((rank, code) for rank, code in enumerate(codes) if code), key=lambda failed: failed[1])
        raise GproError(f"Training process {rank} ended with status {code}. Run the same command to resume.")


def _wait(workers: list[subprocess.Popen[bytes]]) -> None:
    """Until all have ended, or one has failed and the others have had a moment to say why."""
    deadline = float("inf")
    while None in (codes := [worker.poll() for worker in workers]) and time.monotonic() < deadline:
        if any(codes):
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        time.sleep(0.1)


def _end_with_the_launcher() -> None:
    os.read(sys.stdin.fileno(), 1)  # Returns when the launcher's end of the pipe closes, even at kill -9.
    os._exit(1)


def _work(folder: Path, job: dict[str, Any]) -> int:
    threading.Thread(target=_end_with_the_launcher, daemon=True).start()
    environment = read_environment()
    _PACKAGE_LOG.setLevel(logging.ERROR)  # The launcher has already said what there is to say of the plan.
    _PACKAGE_LOG.addHandler(MessageHandler())
    try:
        config = TrainConfig.model_validate(job["config"])
        plan = make_plan(Layout.at(job["workspace"]), job["model"], job["curriculum"], config, job["graders"])
        if environment.rank == 0:
            _PACKAGE_LOG.setLevel(job["log_level"])
        if on_gpu := pick_device().type == "cuda":
            torch.cuda.set_device(environment.rank)
        dist.init_process_group(
            "nccl" if on_gpu else "gloo",
            (folder / "rendezvous").as_uri(),
            TIMEOUT,
            environment.world_size,
            environment.rank,
        )
        fit(plan, None)
    except LostContact:
        return 2  # The process that was lost has the cause.
    except (GproError, OSError) as error:
        (folder / f"{environment.rank}.error").write_text(str(error), encoding="utf-8")
        return 1
    dist.destroy_process_group()
    return 0


if __name__ == "__main__":
    sys.exit(_work(Path(sys.argv[1]), json.loads(sys.argv[2])))
