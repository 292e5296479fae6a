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
from ..models.checkpoint import read_checkpoint_description
from ..models.devices import is_out_of_memory
from ..models.loader import ModelLoader
from .distributed import ProcessGroup, join_process_group
from .forecast import announce
from .logs import LOG_FILE, Record, Track, append_to_log, read_log, tracking, write_log
from .plan import TrainPlan
from .ppo.algorithm import PPO, ppo_steps
from .saving import STATE_FILE, publish_checkpoint, restore_state, save_state
from .schedule import learning_rate_scale, validation_steps
from .trainer import Diverged, Metrics, Trainer
from .validation import Validator
from .warm_start import WarmStart, warm_start_phases

log = logging.getLogger(__name__)


_SHOWN = ("loss", "accuracy", "length", "fast_share")
_COLLAPSED_STEPS, _COLLAPSED_SHARE = 5, 0.998
_EMPTY_STEPS = 20
# However short the interval asked for, saving takes at most this share of the time.
_SAVING_SHARE = 0.1


def fit(plan: TrainPlan, loader: ModelLoader | None) -> None:
    examples = read_examples(plan.curriculum, plan.manifest.files["train"], plan.functions)
    validation = read_examples(plan.curriculum, plan.manifest.files.get("validation", []), plan.functions)
    with (
        join_process_group(shards=plan.config.tune == "full") as processes,
        _claimed(processes, plan.ppo_folder, "This training run"),
    ):
        if processes.gather(plan.checkpoint.is_dir())[0]:
            return
        # A checkpoint's GPR modules go on learning, even if it answers without them.
        has_gpr = plan.model.base is not None and bool(read_checkpoint_description(Path(plan.model.location)).paths)
        start = plan.model.with_slow_paths(has_gpr)
        policy = (loader or ModelLoader()).load(start, to_change=plan.config.tune == "full")
        try:
            trainer = Trainer(policy, examples, plan.ask, plan.config, processes, plan.manifest.order == "shuffled")
            with tracking(trainer.config, plan.ppo_folder) as track:
                checked = validation if plan.config.ppo.validations else []
                asked_to_stop = _train(trainer, checked, policy.sample_routes, plan, track)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise GproError(
                "Out of memory. Free the device, or lower micro_batch_tokens or decode_batch_size under [runtime] in "
                "--config; the run resumes."
            ) from error
        if any(processes.gather(asked_to_stop)):  # Too late to stop this run, but whatever follows it must not start.
            raise Interrupted


def _train(trainer: Trainer, validation: Sequence[Example], sample_routes: bool, plan: TrainPlan, track: Track) -> bool:
    """Returns whether it was asked to stop after its last step."""
    phases = warm_start_phases(trainer)
    if not ppo_steps(trainer) and not any(phase.steps for phase in phases):
        raise GproError(
            "There is nothing to train: the warm start has no target within the token cap, or no epochs, and PPO has "
            "no steps. Give --steps, or build the curriculum again."
        )
    if trainer.processes.is_main_process:
        log.info("The curriculum is %s.", plan.curriculum)
        announce(trainer, phases)
    trainer.encode_images(example.question for example in (*validation, *trainer.examples))
    if not validation and trainer.config.ppo.validations:
        log.warning("The curriculum has no validation rows, so the last weights are kept unchecked.")

    with stop_requests() as stop:
        validator = Validator(trainer, validation, plan.ppo_folder)
        validator.check_start(plan.model.slow_paths, sample_routes)
        warm_log = _run_warm_start(trainer, phases, plan.warm_start_folder, stop, track)
        after = len(warm_log)
        stopped_early = _run_ppo(trainer, validator, plan, stop, lambda name, r, step: track(name, r, after + step))

    for reason, count in trainer.skipped_rows().items():
        log.warning("%d rows were left out of training: %s.", count, reason)
    if trainer.processes.is_main_process:
        logs = {"warm_start": warm_log, "ppo": read_log(plan.ppo_folder / LOG_FILE), "validation": validator.curve()}
        publish_checkpoint(plan, trainer, validator, logs, stopped_early)
        (plan.ppo_folder / STATE_FILE).unlink(missing_ok=True)  # Nothing resumes from these, and they can be large.
        validator.discard()
    return stop.is_set()


def _run_warm_start(
    trainer: Trainer, phases: Sequence[WarmStart], folder: Path, stop: threading.Event, track: Track
) -> list[Record]:
    """Returns the phases' logs as one."""
    records: list[Record] = []

    def after_step(record: Record) -> bool:
        track("warm_start", record, len(records) + int(record["step"]))
        return False

    with _claimed(trainer.processes, folder, "This warm start"):
        for phase in phases:
            try:
                history = run_phase(phase, trainer, folder / ("gpr" if phase.trains_gpr else "base"), stop, after_step)
            except Diverged as error:
                raise GproError(f"The warm start stopped, because {error}.") from error
            records += [record | {"step": len(records) + record["step"]} for record in history]
    return records


def _run_ppo(
    trainer: Trainer, validator: Validator, plan: TrainPlan, stop: threading.Event, track: Track
) -> str | None:
    """Returns what went wrong, if that made it stop early."""
    ppo = PPO(trainer)
    validated = validation_steps(ppo.steps, trainer.config.ppo.validations)

    def validate(step: int) -> None:
        if record := validator.check(step):
            track("validation", record, step)

    def after_step(record: Record) -> bool:
        track("ppo", record, step := int(record["step"]))
        if step not in validated:
            return False
        validate(step)
        if stalled := step < ppo.steps and validator.has_stalled(step):
            log.info("Validation has stopped improving, so PPO ends after step %d.", step)
        return stalled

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
    trains_base: bool
    trains_vision: bool

    @property
    def weights(self) -> Mapping[str, nn.Parameter]: ...

    @property
    def optimizer(self) -> torch.optim.Optimizer: ...

    def step(self, step: int) -> Metrics:
        """Train on the batch that belongs to this step."""


def run_phase(
    phase: Phase, trainer: Trainer, folder: Path, stop: threading.Event, after_step: Callable[[Record], bool]
) -> list[Record]:
    """Bring the weights to the end of the phase, from wherever `folder` shows it to be, and return its log.

    `after_step` returns whether the phase should end there.
    """
    trainer.train_base(phase.trains_base, vision=phase.trains_vision)
    processes, state = trainer.processes, folder / STATE_FILE
    rates, done = [weights["lr"] for weights in phase.optimizer.param_groups], 0
    if processes.gather(state.is_file())[0]:
        done = restore_state(state, phase.weights, phase.optimizer)
        trainer.publish()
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
            if len(history) == min(phase.steps, _EMPTY_STEPS) and all(
                each.keys() == {"step", "seconds"} for each in history
            ):
                reasons = ", ".join(trainer.skipped_rows())
                raise GproError(f"No curriculum row could be asked ({reasons}). Check --model and --curriculum.")
            if trainer.config.tune == "gpr" and has_collapsed(history):  # Then nothing is left that could learn.
                raise Diverged(
                    f"routing has collapsed: for {_COLLAPSED_STEPS} steps nearly every token took the fast path. "
                    "Lower reward.cost_weight or the learning rates, or raise ppo.route_entropy_weight"
                )
            if after_step(history[-1]):
                break

            wishes = processes.gather((stop.is_set(), time.monotonic() >= save_at))
            stopping, overdue = map(any, zip(*wishes, strict=True))
            if (finished := step + 1 == phase.steps) or stopping or overdue:
                started = time.monotonic()
                save_state(state, phase.weights, None if finished else phase.optimizer, step + 1, processes)
                save_at = time.monotonic() + (interval and max(interval, (time.monotonic() - started) / _SAVING_SHARE))
            if stopping:
                processes.gather(None)  # Nobody leaves before the state is on disk.
                raise Interrupted
    phase.optimizer.state.clear()  # It is twice the size of the weights.
    return history


def has_collapsed(history: Sequence[Record]) -> bool:
    recent = history[-_COLLAPSED_STEPS:]
    return len(recent) == _COLLAPSED_STEPS and all(step.get("fast_share", 0) >= _COLLAPSED_SHARE for step in recent)
