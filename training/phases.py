"""Running a phase of training so that it can be killed at any moment and resumed to the same weights."""

import json
import logging
import time
from collections import defaultdict
from pathlib import Path
from typing import Protocol

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from ..core.files import atomic_write
from ..core.interrupts import Interrupted, stop_requests
from ..core.progress import Progress
from .schedule import learning_rate_scale
from .session import Metrics, Session

log = logging.getLogger(__name__)

STATE_FILE = "state.safetensors"
LOG_FILE = "log.jsonl"
_SHOWN = ("loss", "accuracy", "fast_share")


class Phase(Protocol):
    name: str
    steps: int

    @property
    def optimizer(self) -> torch.optim.Optimizer: ...

    def step(self, step: int) -> Metrics:
        """Train on the batch that belongs to this step."""


def run_phase(phase: Phase, session: Session, folder: Path) -> None:
    """Bring the session's modules to the end of the phase, from wherever `folder` shows it to be."""
    state, rates = folder / STATE_FILE, [group["lr"] for group in phase.optimizer.param_groups]
    done = _restore(state, session, phase.optimizer) if state.is_file() else 0
    if done:
        log.info("%s: %d of %d steps were already done.", phase.name, done, phase.steps)
    _cut_log(folder / LOG_FILE, done)
    saved_at = time.monotonic()
    with stop_requests() as stop, Progress(phase.name, phase.steps, unit="steps", done=done) as progress:
        for step in range(done, phase.steps):
            started = time.monotonic()
            for group, rate in zip(phase.optimizer.param_groups, rates, strict=True):
                group["lr"] = rate * learning_rate_scale(step, phase.steps)
            metrics = phase.step(step)
            with (folder / LOG_FILE).open("a", encoding="utf-8") as file:
                print(
                    json.dumps({"step": step + 1, "seconds": time.monotonic() - started, **metrics}),
                    file=file,
                )
            shown = [f"{name.replace('_', ' ')} {metrics[name]:.2f}" for name in _SHOWN if name in metrics]
            progress.advance(note=", ".join(shown))

            stopping = stop.is_set()
            overdue = time.monotonic() - saved_at >= session.config.runtime.save_every_seconds
            if stopping or overdue or step + 1 == phase.steps:
                _save(state, session, phase.optimizer, step + 1)
                saved_at = time.monotonic()
            if stopping:
                raise Interrupted


def _save(path: Path, session: Session, optimizer: torch.optim.Optimizer, done: int) -> None:
    tensors = {f"weights/{name}": weight for name, weight in session.gpr.state_dict().items()}
    for number, moments in optimizer.state_dict()["state"].items():
        tensors |= {f"optimizer/{number}/{name}": moment for name, moment in moments.items()}
    with atomic_write(path) as draft:
        save_file(tensors | {"steps_done": torch.tensor(done)}, draft)


def _restore(path: Path, session: Session, optimizer: torch.optim.Optimizer) -> int:
    tensors = load_file(path)
    weights: dict[str, Tensor] = {}
    moments: dict[int, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        match key.split("/"):
            case ["weights", name]:
                weights[name] = tensor
            case ["optimizer", number, name]:
                moments[int(number)][name] = tensor.clone()
    session.gpr.load_state_dict(weights)
    optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})
    return int(tensors["steps_done"])


def _cut_log(path: Path, steps: int) -> None:
    """Forget the steps after the last save, which are about to be done again."""
    lines = path.read_bytes().splitlines(keepends=True) if path.is_file() else []
    with atomic_write(path) as draft:
        draft.write_bytes(b"".join(lines[:steps]))
