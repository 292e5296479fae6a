"""The warm start: paths and controllers learn together from right responses.

This is where the attribution labels act. A row's label sets the share of its tokens and layers that
should take each path.
"""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor

from ..core.errors import GproError
from ..core.hashing import derive_seed
from ..core.records import Question, Route
from ..data.curriculum_folder import Example
from ..models.gpr.modules import RouteChoice, route_noise
from ..models.scoring import Scores, previous_step
from .config import TrainConfig
from .trainer import Metrics, Trainer, adamw, route_counts, route_shares, steps_for

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Target:
    question: Question
    prompt_length: int
    tokens: list[int]
    budget: list[float]
    seed: int


def route_budgets(examples: Sequence[Example], config: TrainConfig) -> list[list[float]]:
    """Each row's route shares. Without labels all rows get the same mix; a closed path's share goes to the fast one."""
    budgets = [list(getattr(config.warm_start.budgets, example.kind)) for example in examples]
    if "labels" in config.without:
        mix = [fmean(shares) for shares in zip(*budgets, strict=True)]
        budgets = [list(mix) for _ in examples]
    for example, budget in zip(examples, budgets, strict=True):
        for route in (Route.PERCEPTION, Route.REASONING):
            if route.name.lower() in config.without or (route is Route.PERCEPTION and not example.question.pictures):
                budget[Route.FAST], budget[route] = budget[Route.FAST] + budget[route], 0.0
    return budgets


def budget_penalty(distributions: Tensor, lengths: Sequence[int], budgets: Tensor) -> Tensor:
    """[rows] KL from each row's budget [rows, 3] to its route shares, averaged over its tokens and layers.

    Only the average is held, so the controllers are free to choose which tokens and layers go slow.
    """
    shares = torch.stack([row.mean((0, 1)) for row in distributions.exp().split(list(lengths))])
    return (torch.xlogy(budgets, budgets) - budgets * shares.clamp(min=1e-8).log()).sum(-1)


class WarmStart:
    name = "Warm start"

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._config = trainer, trainer.config.warm_start
        self._batch_size = self._config.batch_size or 1
        self.targets: list[tuple[Example, list[int]]] = []
        for example in trainer.examples:
            candidates = map(trainer.reader.tokenizer.response, example.targets)
            if target := next((ids for ids in candidates if len(ids) <= trainer.ask.max_new_tokens), None):
                self.targets.append((example, target))
        if self._config.epochs and not self.targets:
            raise GproError(
                "No curriculum row has a right response within the token cap to warm-start from. "
                "Mine with more --rollouts, or label with a teacher, which writes solutions."
            )
        if self._config.epochs and (left_out := len(trainer.examples) - len(self.targets)):
            log.info("%d rows have no right response within the token cap; only PPO trains on them.", left_out)
        self._budgets = route_budgets([example for example, _ in self.targets], trainer.config)
        self.steps = steps_for(self._config.epochs or 0, len(self.targets), self._batch_size)
        self.weights = trainer.weights()
        self.optimizer = adamw(
            (trainer.gpr.parameters(), self._config.learning_rate),
            (trainer.decoder_weights.values(), self._config.decoder_learning_rate),
        )

    def step(self, step: int) -> Metrics:
        trainer, targets = self._trainer, self._targets(step)
        whole = trainer.processes.total({"rows": len(targets), "tokens": sum(len(each.tokens) for each in targets)})
        if not whole["rows"]:
            return {}
        sums: Counter[str] = Counter()

        def loss_of(batch: Sequence[_Target]) -> Tensor:
            scores = self._score(batch)
            budgets = torch.tensor([each.budget for each in batch], device=scores.routes.device)
            penalties = budget_penalty(scores.route_distributions, [len(each.tokens) for each in batch], budgets)
            loss, penalty = -scores.log_probs.sum() / whole["tokens"], penalties.sum() / whole["rows"]
            sums.update({"loss": loss.item(), "budget_penalty": penalty.item(), **route_counts([scores.routes])})
            return loss + self._config.budget_weight * penalty

        norm = trainer.update(self.optimizer, list(trainer.micro_batches(targets)), loss_of)
        totals = trainer.processes.total(sums)
        return (
            {name: totals[name] for name in ("loss", "budget_penalty")} | route_shares(totals) | {"gradient_norm": norm}
        )

    def _targets(self, step: int) -> list[_Target]:
        trainer, seed = self._trainer, derive_seed(self._trainer.config.seed, "warm start")
        targets = []
        for place, row in trainer.own_rows(step, len(self.targets), self._batch_size, seed):
            example, target = self.targets[row]
            for question, context in trainer.read([example.question], prefill=False).items():
                targets.append(
                    _Target(question, context.length, target, self._budgets[row], derive_seed(seed, step, place))
                )
        return sorted(targets, key=lambda each: len(each.tokens))

    def _score(self, batch: Sequence[_Target]) -> Scores:
        scorer = self._trainer.training_scorer
        contexts, targets = self._trainer.contexts(batch), [each.tokens for each in batch]
        noise = torch.cat([route_noise(each.seed, len(each.tokens), len(scorer.gpr.layers)) for each in batch])
        noise = noise.to(scorer.backbone.device)
        uncertainty = self._trainer.scorer.estimate_uncertainty(contexts, targets, noise)
        lengths = [len(target) for target in targets]
        return scorer.score(
            contexts, targets, RouteChoice(previous_step(uncertainty, lengths), noise, straight_through=True)
        )
