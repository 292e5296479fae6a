"""Scoring every stage of training on the curriculum's validation rows, and keeping the best weights."""

import logging
import shutil
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import torch
from pydantic import TypeAdapter

from ..core.files import atomic_write
from ..core.hashing import derive_seed
from ..core.settings import StrictModel
from ..core.statistics import Difference, difference
from ..data.curriculum_folder import Example
from ..models.checkpoint import StageScore, TrainOutcome
from .logs import Record
from .ppo.rollouts import Job, Rollout, replay, roll_out, routes_taken
from .schedule import EQUAL_LENGTH
from .trainer import Trainer, route_counts, route_shares

log = logging.getLogger(__name__)

START = -1  # The step of the starting model. The warm start is step 0, and PPO's steps follow.
# Two stages are equal if their accuracies are this close.
EQUAL_ACCURACY = 0.01
# A stage that is shorter by this much is also equal if it trails within the noise. Length is measured precisely,
# and accuracy on a few hundred rows is not.
CLEARLY_SHORTER = 0.1
# On few rows the noise is wide enough to hide a real loss, so it excuses no more than this.
MOST_ACCURACY_FOR_BREVITY = 0.03
# On fewer rows, the best score is mostly luck.
ROWS_TO_CHOOSE = 30
# Argmax routes are used at inference only if they keep this much of each slow path's sampled share.
KEPT_SHARE = 0.5
_ROUTE_CHECK_ROWS = 16


class Candidate(StrictModel):
    """The weights after a step, used in one way. `correct` is by the row's number, and lacks rows that were skipped."""

    step: int
    slow_paths: bool
    sample_routes: bool
    correct: dict[int, bool]
    length: float
    route_shares: dict[str, float]

    @property
    def accuracy(self) -> float:
        return fmean(self.correct.values()) if self.correct else 0

    def minus(self, other: "Candidate", groups: Sequence[str]) -> Difference | None:
        shared = (row for row in self.correct if row in other.correct)
        return difference([(groups[row], self.correct[row] - other.correct[row]) for row in shared])

    def record(self) -> Record:
        scores = {"rows": len(self.correct), "accuracy": self.accuracy, "length": self.length, **self.route_shares}
        return {"step": self.step, **(scores if self.correct else {})}


_CANDIDATES = TypeAdapter(list[Candidate])


def choose(candidates: Sequence[Candidate], groups: Sequence[str]) -> Candidate:
    """The most accurate; among equals the shorter, and then the later. Only brevity excuses a score below the first's.

    With too few rows to choose by, a later one is taken unless it is clearly worse.
    """
    start = kept = candidates[0]

    def is_beaten(one: Candidate, other: Candidate) -> bool:
        allowance = 0 if other is start else EQUAL_ACCURACY
        if one.length < (1 - CLEARLY_SHORTER) * other.length and (change := one.minus(other, groups)):
            allowance = min(max(EQUAL_ACCURACY, change.standard_error / 100), MOST_ACCURACY_FOR_BREVITY)
        return one.accuracy < other.accuracy - allowance

    for place, candidate in enumerate(candidates[1:], 1):
        if len(candidate.correct) < ROWS_TO_CHOOSE:
            changes = (candidate.minus(other, groups) for other in (kept, start))
            wins = all(change is None or change.high >= 0 for change in changes)
        else:
            is_contender = not any(is_beaten(candidate, other) for other in candidates[:place])
            is_longer = candidate.length > (1 + EQUAL_LENGTH) * kept.length
            wins = is_contender and (not is_longer or is_beaten(kept, candidate))
        kept = candidate if wins else kept
    return kept


def validations_without_improvement(candidates: Sequence[Candidate]) -> int:
    """Since the last that was more accurate than all before it, or as accurate and shorter."""
    best, top = candidates[0], candidates[0].accuracy
    for candidate in candidates[1:]:
        is_shorter = candidate.length < (1 - EQUAL_LENGTH) * best.length
        if candidate.accuracy > top or (is_shorter and candidate.accuracy >= top - EQUAL_ACCURACY):
            best, top = candidate, max(top, candidate.accuracy)
    return len({candidate.step for candidate in candidates if candidate.step > best.step})


@torch.no_grad()
def argmax_keeps_routes(trainer: Trainer) -> bool:
    """Whether always taking the likeliest route still uses the slow paths about as much as sampling them does."""
    examples = trainer.processes.share(trainer.examples[:_ROUTE_CHECK_ROWS])
    rollouts = [rollout for rollout in _greedy(trainer, examples, True, True) if rollout]
    likeliest = route_counts(
        replay(trainer.scorer, trainer.contexts(batch), batch, temperature=1).route_distributions.argmax(-1)
        for batch in trainer.micro_batches(rollouts)
    )
    sampled, kept = map(trainer.processes.total, (routes_taken(rollouts), likeliest))
    return all(kept[route] >= KEPT_SHARE * count for route, count in sampled.items())


def _greedy(trainer: Trainer, examples: Sequence[Example], slow_paths: bool, sampled: bool) -> list[Rollout | None]:
    jobs = [Job(example.question, [derive_seed(example.question.input_id)]) for example in examples]
    found = roll_out(trainer, jobs, temperature=0, slow_paths=slow_paths, sample_routes=sampled)
    return [next(iter(group), None) for group in found]


class Validator:
    """Weights are written before the record that makes them the best, so a kill between the two loses nothing."""

    def __init__(self, trainer: Trainer, examples: Sequence[Example], folder: Path) -> None:
        self._trainer, self.examples, self._folder = trainer, examples, folder
        self._groups = [
            each.question.pictures[0].digest if each.question.pictures else each.question.input_id for each in examples
        ]
        self._file = folder / "validation.json"
        stored = trainer.processes.is_main_process and self._file.is_file()
        self._candidates = trainer.processes.gather(
            _CANDIDATES.validate_json(self._file.read_bytes()) if stored else []
        )[0]

    @property
    def best(self) -> Candidate:
        return choose(self._candidates, self._groups)

    @property
    def best_weights(self) -> Path:
        return self._folder / f"kept-{self.best.step}"

    def check_start(self, slow_paths: bool, sample_routes: bool) -> None:
        if self.examples and not self._candidates:
            self._add([self._measure(START, slow_paths, sample_routes)])

    def check(self, step: int) -> Record | None:
        """Score the present weights, unless a run that was killed already has."""
        if any(candidate.step == step for candidate in self._candidates):
            return None
        trainer = self._trainer
        if trainer.gpr is None:
            new = [self._measure(step, False, False)]
        else:
            new = [on := self._measure(step, True, sample_routes := not argmax_keeps_routes(trainer))]
            # The later wins a tie. Slow paths cost time and cannot be exported, but `--tune gpr` has nothing else.
            if self.examples and trainer.base_weights:
                new = [on, self._measure(step, False, sample_routes)]
            elif self.examples and not self._candidates[0].slow_paths:
                new = [self._candidates[0].model_copy(update={"step": step, "sample_routes": sample_routes}), on]
        self._add(new)
        return new[-1].record()

    def has_stalled(self, step: int) -> bool:
        patience, trained = self._trainer.config.ppo.patience, [c for c in self._candidates if 0 <= c.step <= step]
        can_tell = len(trained[-1].correct) >= ROWS_TO_CHOOSE
        return bool(patience and can_tell and validations_without_improvement(trained) >= patience)

    def curve(self) -> list[Record]:
        """From the warm start on, with the slow paths as the trained weights do best."""
        trained = [candidate for candidate in self._candidates if candidate.step != START]
        slow_paths = choose(trained, self._groups).slow_paths or not self._trainer.base_weights
        return [candidate.record() for candidate in trained if candidate.slow_paths == slow_paths]

    def outcome(self, stopped_early: str | None) -> TrainOutcome:
        best, start = self.best, self._candidates[0]
        step = None if best.step == START else best.step
        if not best.correct:
            return TrainOutcome(ppo_step=step, stopped_early=stopped_early)
        note = None
        if step is None or not (best.slow_paths or self._trainer.base_weights):
            note = "Training did not improve on the starting model, so this checkpoint answers as that model does."
        elif len(best.correct) < ROWS_TO_CHOOSE:
            note = (
                f"{len(best.correct)} validation rows are too few to choose by, so the last stage that was not clearly "
                f"worse is kept. Mine {5 * ROWS_TO_CHOOSE} rows or more."
            )
        return TrainOutcome(
            ppo_step=step,
            validation={name: value for name, value in best.record().items() if name != "step"},
            stopped_early=stopped_early,
            stages=self._stages(),
            gain=best.minus(start, self._groups),
            note=note,
        )

    def discard(self) -> None:
        """Delete its files, once a checkpoint holds what they say."""
        self._file.unlink()
        shutil.rmtree(self.best_weights)

    def _stages(self) -> tuple[StageScore, ...]:
        """The start, the warm start and PPO's best step. Each is compared with the stage that it adds something to."""
        best, later = self.best, [candidate for candidate in self._candidates if candidate.step > 0]
        ppo_step = best.step if best.step > 0 or not later else choose(later, self._groups).step
        shown = {(c.step, c.slow_paths): c for c in self._candidates if c.step in (START, 0, ppo_step)}
        stages = []
        for (step, slow_paths), candidate in sorted(shown.items()):
            earlier = shown.get((0, slow_paths) if step > 0 else (0, False) if slow_paths else (START, False))
            against = None if step == START else earlier or self._candidates[0]
            stages.append(
                StageScore(
                    name=self._name(candidate),
                    accuracy=candidate.accuracy,
                    length=candidate.length,
                    kept=candidate is best,
                    against=self._name(against) if against else None,
                    change=candidate.minus(against, self._groups) if against else None,
                )
            )
        return tuple(stages)

    def _name(self, candidate: Candidate) -> str:
        if candidate.step == START:
            return "Starting model"
        stage = f"PPO step {candidate.step}" if candidate.step else "Warm start"
        return stage if self._trainer.gpr is None else f"{stage}, slow paths {'on' if candidate.slow_paths else 'off'}"

    def _measure(self, step: int, slow_paths: bool, sample_routes: bool) -> Candidate:
        trainer, processes = self._trainer, self._trainer.processes
        rows = processes.share(range(len(self.examples)))
        found = _greedy(trainer, [self.examples[row] for row in rows], slow_paths, sample_routes)
        own = {row: (each.correct, len(each.tokens)) for row, each in zip(rows, found, strict=True) if each}
        results = sorted(item for part in processes.gather(own) for item in part.items())
        candidate = Candidate(
            step=step,
            slow_paths=slow_paths,
            sample_routes=sample_routes,
            correct={row: correct for row, (correct, _) in results},
            length=fmean(length for _, (_, length) in results) if results else 0,
            route_shares=route_shares(processes.total(routes_taken(filter(None, found)))),
        )
        if results:
            scores = 100 * candidate.accuracy, candidate.length
            log.info("%s: %.1f%% right on the validation rows, in %.1f tokens.", self._name(candidate), *scores)
        return candidate

    def _add(self, new: Sequence[Candidate]) -> None:
        self._candidates += new
        if self._trainer.processes.is_main_process:
            if self.best.step == new[0].step:
                shutil.rmtree(self.best_weights, ignore_errors=True)
                with atomic_write(self.best_weights) as draft:
                    draft.mkdir()
                    self._trainer.export(draft)
            with atomic_write(self._file) as draft:
                draft.write_bytes(_CANDIDATES.dump_json(self._candidates))
            for beaten in set(self._folder.glob("kept-*")) - {self.best_weights}:
                shutil.rmtree(beaten)
