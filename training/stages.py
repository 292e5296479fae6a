"""Carrying out a training plan: the warm start, PPO and the checkpoint. A run can be killed at any moment, and
resumes to the same weights."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Protocol

import torch
from torch import nn

from ..core.console import Progress
from ..core.errors import GproError
from ..core.interrupts import Interrupted, stop_requests
from ..core.locks import claim
from ..data.curriculum_folder import Example, read_examples
from ..models.checkpoint import TrainOutcome
from ..models.devices import is_out_of_memory
from ..models.loader import ModelLoader
from .distributed import ProcessGroup, join_process_group
from .forecast import announce
from .logs import LOG_FILE, Record, Track, append_to_log, read_log, tracking, write_log
from .plan import TrainPlan
from .ppo.algorithm import PPO, ppo_steps
from .saving import STATE_FILE, publish_checkpoint, restore_state, save_state
from .trainer import Diverged, Metrics, Trainer, learning_rate_scale
from .validation import BestCheckpoint, validation_steps
from .warm_start import WarmStart

log = logging.getLogger(__name__)


_SHOWN = ("loss", "accuracy", "length", "fast_share")
_COLLAPSED_STEPS, _COLLAPSED_SHARE = 5, 0.998
_EMPTY_STEPS = 20
# However short the interval asked for, saving takes at most this share of the time.
_SAVING_SHARE = 0.1


def fit(plan: TrainPlan, loader: ModelLoader | None) -> None:
    examples = read_examples(plan.curriculum, plan.manifest.files["train"])
    held_out = read_examples(plan.curriculum, plan.manifest.files.get("validation", []))
    with (
        join_process_group(shards=plan.config.tune == "full") as processes,
        _claimed(processes, plan.ppo_folder, "This training run"),
    ):
        if processes.gather(plan.checkpoint.is_dir())[0]:
            return
        policy = (loader or ModelLoader()).load(plan.model, to_change=plan.config.tune == "full")
        try:
            trainer = Trainer(policy, examples, plan.ask, plan.config, processes, plan.manifest.order == "shuffled")
            with tracking(trainer.config, plan.ppo_folder) as track:
                _train(trainer, held_out, plan, track)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise GproError(
                "Out of memory. Under [runtime] in --config, lower micro_batch_tokens or decode_batch_size, or set "
                "gradient_checkpointing; the run resumes."
            ) from error
        processes.gather(None)


def _train(trainer: Trainer, held_out: Sequence[Example], plan: TrainPlan, track: Track) -> None:
    warm_start = WarmStart(trainer)
    if trainer.processes.is_main_process:
        announce(trainer, warm_start)
    if trainer.config.ppo.validations == 0:
        held_out = []
    elif not held_out and ppo_steps(trainer):
        log.warning("The curriculum has no validation rows, so PPO's last weights are kept unchecked.")

    with stop_requests() as stop:
        with _claimed(trainer.processes, plan.warm_start_folder, "This warm start"):
            try:
                run_phase(
                    warm_start, trainer, plan.warm_start_folder, stop, lambda r: track("warm_start", r, int(r["step"]))
                )
            except Diverged as error:
                raise GproError(f"The warm start stopped, because {error}.") from error
        first_step = warm_start.steps
        del warm_start  # Its optimiser state is twice the size of the weights.
        keeper = BestCheckpoint(trainer, held_out, plan.ppo_folder)
        stopped_early = _run_ppo(trainer, keeper, plan, stop, lambda s, r, step: track(s, r, first_step + step))

    for reason, count in trainer.processes.total(trainer.skipped).items():
        log.warning("Rows were skipped %d times: %s.", count, reason)
    if trainer.processes.is_main_process:
        scores = {name: value for name, value in keeper.best.items() if name not in ("step", "sample_routes")}
        outcome = TrainOutcome(ppo_step=int(keeper.best["step"]), validation=scores, stopped_early=stopped_early)
        publish_checkpoint(
            plan,
            [*trainer.examples, *held_out],
            trainer.config,
            trainer.gpr.shape,
            keeper.best_weights,
            bool(keeper.best["sample_routes"]),
            outcome,
        )


def _run_ppo(
    trainer: Trainer, keeper: BestCheckpoint, plan: TrainPlan, stop: threading.Event, track: Track
) -> str | None:
    """Returns why it stopped early, if it did."""
    ppo = PPO(trainer)
    validated = validation_steps(ppo.steps, trainer.config.ppo.validations)

    def validate(step: int) -> None:
        if step in validated and (record := keeper.consider(step)):
            track("validation", record, step)

    def after_step(record: Record) -> None:
        track("ppo", record, int(record["step"]))
        validate(int(record["step"]))

    validate(0)
    try:
        run_phase(ppo, trainer, plan.ppo_folder, stop, after_step)
    except Diverged as error:
        return str(error)
    return None


@contextmanager
def _claimed(processes: ProcessGroup, folder: Path, job: str) -> Iterator[None]:
    with claim(folder.with_suffix(".lock"), job) if processes.is_main_process else nullcontext():
        yield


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
    phase: Phase, trainer: Trainer, folder: Path, stop: threading.Event, after_step: Callable[[Record], None]
) -> None:
    """Bring the weights to the end of the phase, from wherever `folder` shows it to be."""
    processes, state = trainer.processes, folder / STATE_FILE
    rates, done = [weights["lr"] for weights in phase.optimizer.param_groups], 0
    if processes.gather(state.is_file())[0]:
        done = restore_state(state, phase.weights, phase.optimizer)
        trainer.publish()
        trainer.reader.forget_prompts()
        log.info("%s: %d of %d steps were already done.", phase.name, done, phase.steps)
    # Steps after the last save are about to be done again.
    history = processes.gather(read_log(folder / LOG_FILE)[:done] if processes.is_main_process else [])[0]
    if processes.is_main_process:
        write_log(folder / LOG_FILE, history)

    interval = trainer.config.runtime.save_every_seconds
    save_at = time.monotonic() + interval
    with (
        Progress(phase.name, phase.steps, unit="steps", done=done)
        if processes.is_main_process
        else nullcontext() as progress
    ):
        for step in range(done, phase.steps):
            started = time.monotonic()
            for weights, rate in zip(phase.optimizer.param_groups, rates, strict=True):
                weights["lr"] = rate * learning_rate_scale(step, phase.steps)
            metrics = phase.step(step)
            history.append({"step": step + 1, **metrics, "seconds": time.monotonic() - started})
            if progress is not None:
                append_to_log(folder / LOG_FILE, history[-1])
                shown = [f"{name.replace('_', ' ')} {metrics[name]:.2f}" for name in _SHOWN if name in metrics]
                progress.advance(note=", ".join(shown))
            if len(history) == min(phase.steps, _EMPTY_STEPS) and not any("fast_share" in each for each in history):
                reasons = ", ".join(processes.total(trainer.skipped))
                raise GproError(f"No curriculum row could be asked ({reasons}). Check --model and --curriculum.")
            if trainer.config.paths and has_collapsed(history):
                raise Diverged(
                    f"routing has collapsed: for {_COLLAPSED_STEPS} steps nearly every token took the fast path. "
                    "Lower reward.cost_weight or the learning rates, or raise ppo.route_entropy_weight"
                )
            after_step(history[-1])

            wishes = processes.gather((stop.is_set(), time.monotonic() >= save_at))
            stopping, overdue = map(any, zip(*wishes, strict=True))
            if (finished := step + 1 == phase.steps) or stopping or overdue:
                started = time.monotonic()
                save_state(state, phase.weights, None if finished else phase.optimizer, step + 1, processes)
                save_at = time.monotonic() + (interval and max(interval, (time.monotonic() - started) / _SAVING_SHARE))
            if stopping:
                processes.gather(None)  # Nobody leaves before the state is on disk.
                raise Interrupted


def has_collapsed(history: Sequence[Record]) -> bool:
    recent = history[-_COLLAPSED_STEPS:]
    return len(recent) == _COLLAPSED_STEPS and all(step.get("fast_share", 0) >= _COLLAPSED_SHARE for step in recent)
