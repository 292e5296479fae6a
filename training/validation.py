"""Keeping the weights that do best on the curriculum's validation rows, the warm start's among them."""

import logging
import shutil
from collections.abc import Sequence
from pathlib import Path

from ..core.files import atomic_write
from ..core.hashing import derive_seed
from ..data.curriculum_folder import Lesson
from .logs import VALIDATION_FILE, Record, read_log, write_log
from .rollouts import roll_out, summarise
from .session import Session

log = logging.getLogger(__name__)


def validation_steps(steps: int, validations: int) -> set[int]:
    """Evenly spaced up to the last, and never so close that validating would cost more than training."""
    count = min(validations, max(1, steps // 10))
    return {0, steps, *(round(steps * part / count) for part in range(count))}


class Keeper:
    """Weights are written before the record that makes them the best, so a kill between the two loses nothing.

    With no rows to judge by, the latest weights are kept.
    """

    def __init__(self, session: Session, lessons: Sequence[Lesson], folder: Path, sample_routes: bool) -> None:
        self._session, self._lessons, self._folder, self._sample_routes = session, lessons, folder, sample_routes
        self._records = session.team.gather(read_log(folder / VALIDATION_FILE) if session.team.leads else [])[0]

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
        if self._session.team.leads:
            if record is self.best:
                shutil.rmtree(self.best_weights, ignore_errors=True)
                with atomic_write(self.best_weights) as draft:
                    draft.mkdir()
                    self._session.learner.export(draft)
            write_log(self._folder / VALIDATION_FILE, self._records)
            for beaten in set(self._folder.glob("kept-*")) - {self.best_weights}:
                shutil.rmtree(beaten)
        return record

    def _measure(self) -> Record:
        """Greedy, and routed as the checkpoint will be."""
        session = self._session
        jobs = [(each.question, derive_seed(each.question.input_id)) for each in session.team.share(self._lessons)]
        rollouts = [r for r in roll_out(session, jobs, temperature=0, sample_routes=self._sample_routes) if r]
        return {"rows" if name == "rollouts" else name: value for name, value in summarise(session, rollouts).items()}
