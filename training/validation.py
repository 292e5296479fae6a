"""Keeping the weights that do best on the curriculum's validation rows, the warm start's among them."""

import logging
import shutil
from collections.abc import Sequence
from pathlib import Path

import torch

from ..core.files import atomic_write
from ..core.hashing import derive_seed
from ..data.curriculum_folder import Example
from .logs import VALIDATION_FILE, Record, read_log, write_log
from .ppo.rollouts import replay, roll_out, summarise
from .trainer import Trainer, route_counts

log = logging.getLogger(__name__)

# Argmax routes are used at inference only if they keep this much of each slow path's trained share.
KEPT_SHARE = 0.5
_ROUTE_CHECK_ROWS = 16


@torch.no_grad()
def argmax_keeps_routes(trainer: Trainer) -> bool:
    """Whether always taking the likeliest route still uses the slow paths about as much as sampling them does."""
    questions = [example.question for example in trainer.processes.share(trainer.examples[:_ROUTE_CHECK_ROWS])]
    jobs = [(question, derive_seed(question.input_id)) for question in questions]
    rollouts = [rollout for rollout in roll_out(trainer, jobs, temperature=0, sample_routes=True) if rollout]
    likeliest = []
    for batch in trainer.micro_batches(rollouts):
        responses, traces = [each.tokens for each in batch], [each.trace for each in batch]
        scores = replay(trainer.scorer, trainer.contexts(batch), responses, traces, temperature=1)
        likeliest.append(scores.route_distributions.argmax(-1))
    sampled, kept = (
        trainer.processes.total(route_counts(r)) for r in ([each.trace.routes for each in rollouts], likeliest)
    )
    return all(kept[route] >= KEPT_SHARE * count for route, count in sampled.items())


def validation_steps(steps: int, validations: int) -> set[int]:
    """Evenly spaced up to the last, and never so close that validating would cost more than training."""
    count = min(validations, max(1, steps // 10))
    return {0, steps, *(round(steps * part / count) for part in range(count))}


class BestCheckpoint:
    """Weights are written before the record that makes them the best, so a kill between the two loses nothing.

    With no rows to judge by, the latest weights are kept.
    """

    def __init__(self, trainer: Trainer, examples: Sequence[Example], folder: Path) -> None:
        self._trainer, self._lessons, self._folder = trainer, examples, folder
        self._records = trainer.processes.gather(
            read_log(folder / VALIDATION_FILE) if trainer.processes.is_main_process else []
        )[0]

    @property
    def best(self) -> Record:
        """By accuracy, and among equals by reward, which prefers cheaper and better calibrated answers."""
        return max(self._records, key=lambda r: (r["accuracy"], r["reward"]) if "accuracy" in r else (-1, r["step"]))

    @property
    def best_weights(self) -> Path:
        return self._folder / f"kept-{self.best['step']}"

    def consider(self, step: int) -> Record | None:
        """The present weights' record, unless a run that was killed already made it."""
        if any(record["step"] == step for record in self._records):
            return None
        self._records.append(record := {"step": step, **self._measure()})
        if "accuracy" in record:
            log.info(
                "Validation after %s: %.1f%% right, %.0f tokens, %.0f%% fast.",
                f"PPO step {step}" if step else "the warm start",
                *(100 * record["accuracy"], record["length"], 100 * record["fast_share"]),
            )
        if self._trainer.processes.is_main_process:
            if record is self.best:
                shutil.rmtree(self.best_weights, ignore_errors=True)
                with atomic_write(self.best_weights) as draft:
                    draft.mkdir()
                    self._trainer.export(draft)
            write_log(self._folder / VALIDATION_FILE, self._records)
            for beaten in set(self._folder.glob("kept-*")) - {self.best_weights}:
                shutil.rmtree(beaten)
        return record

    def _measure(self) -> Record:
        """Greedy, and routed as the checkpoint will be."""
        trainer = self._trainer
        sample_routes = not argmax_keeps_routes(trainer)
        jobs = [(each.question, derive_seed(each.question.input_id)) for each in trainer.processes.share(self._lessons)]
        rollouts = [r for r in roll_out(trainer, jobs, temperature=0, sample_routes=sample_routes) if r]
        scores = {"rows" if name == "rollouts" else name: value for name, value in summarise(trainer, rollouts).items()}
        return scores | {"sample_routes": sample_routes}
