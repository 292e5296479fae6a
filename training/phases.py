"""Running a phase of training so that it can be killed at any moment and resumed to the same weights."""

import logging
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Protocol

import torch
from torch import nn

from ..core.errors import GproError
from ..core.interrupts import Interrupted
from ..core.progress import Progress
from .learner import Derailed
from .logs import LOG_FILE, Record, append_to_log, read_log, write_log
from .schedule import learning_rate_scale
from .session import Metrics, Session
from .states import STATE_FILE, restore_state, save_state

log = logging.getLogger(__name__)

_SHOWN = ("loss", "accuracy", "length", "fast_share")
_COLLAPSED_STEPS, _COLLAPSED_SHARE = 5, 0.998
_EMPTY_STEPS = 20
# However short the interval asked for, saving takes at most this share of the time.
_SAVING_SHARE = 0.1


class Phase(Protocol):
    name: str
    steps: int

    @property
    def weights(self) -> Mapping[str, nn.Parameter]: ...

    @property
    def optimizer(self) -> torch.optim.Optimizer: ...

    def step(self, step: int) -> Metrics:
        """Train on the batch that belongs to this step."""


def run_phase(
    phase: Phase, session: Session, folder: Path, stop: threading.Event, after_step: Callable[[Record], None]
) -> None:
    """Bring the weights to the end of the phase, from wherever `folder` shows it to be."""
    team, state = session.team, folder / STATE_FILE
    rates, done = [group["lr"] for group in phase.optimizer.param_groups], 0
    if team.gather(state.is_file())[0]:
        done = restore_state(state, phase.weights, phase.optimizer)
        session.learner.publish()
        session.reader.forget_prompts()
        log.info("%s: %d of %d steps were already done.", phase.name, done, phase.steps)
    # Steps after the last save are about to be done again.
    history = team.gather(read_log(folder / LOG_FILE)[:done] if team.leads else [])[0]
    if team.leads:
        write_log(folder / LOG_FILE, history)

    interval = session.config.runtime.save_every_seconds
    save_at = time.monotonic() + interval
    with Progress(phase.name, phase.steps, unit="steps", done=done) if team.leads else nullcontext() as progress:
        for step in range(done, phase.steps):
            started = time.monotonic()
            for group, rate in zip(phase.optimizer.param_groups, rates, strict=True):
                group["lr"] = rate * learning_rate_scale(step, phase.steps)
            metrics = phase.step(step)
            history.append({"step": step + 1, **metrics, "seconds": time.monotonic() - started})
            if progress is not None:
                append_to_log(folder / LOG_FILE, history[-1])
                shown = [f"{name.replace('_', ' ')} {metrics[name]:.2f}" for name in _SHOWN if name in metrics]
                progress.advance(note=", ".join(shown))
            if len(history) == min(phase.steps, _EMPTY_STEPS) and not any("fast_share" in each for each in history):
                reasons = ", ".join(team.total(session.skipped))
                raise GproError(f"No curriculum row could be asked ({reasons}). Check --model and --curriculum.")
            if session.config.paths and has_collapsed(history):
                raise Derailed(
                    f"routing has collapsed: for {_COLLAPSED_STEPS} steps nearly every token took the fast path. "
                    "Lower reward.cost_weight or the learning rates, or raise ppo.route_entropy_weight"
                )
            after_step(history[-1])

            wishes = team.gather((stop.is_set(), time.monotonic() >= save_at))
            stopping, overdue = map(any, zip(*wishes, strict=True))
            if (finished := step + 1 == phase.steps) or stopping or overdue:
                started = time.monotonic()
                save_state(state, phase.weights, None if finished else phase.optimizer, step + 1, team)
                save_at = time.monotonic() + (interval and max(interval, (time.monotonic() - started) / _SAVING_SHARE))
            if stopping:
                team.gather(None)  # Nobody leaves before the state is on disk.
                raise Interrupted


def has_collapsed(history: Sequence[Record]) -> bool:
    recent = history[-_COLLAPSED_STEPS:]
    return len(recent) == _COLLAPSED_STEPS and all(step.get("fast_share", 0) >= _COLLAPSED_SHARE for step in recent)
