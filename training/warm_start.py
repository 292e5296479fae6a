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
from ..data.curriculum_folder import Lesson
from ..models.routing import RouteChoice, route_noise
from ..models.scoring import Scores, previous_step
from .config import TrainConfig
from .learner import adamw
from .losses import budget_penalty
from .schedule import steps_for
from .session import Metrics, Session, route_counts, route_shares

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Example:
    question: Question
    prompt_length: int
    tokens: list[int]
    budget: list[float]
    seed: int


def route_budgets(lessons: Sequence[Lesson], config: TrainConfig) -> list[list[float]]:
    """Each row's route shares. Without labels all rows get the same mix; a closed path's share goes to the fast one."""
    budgets = [list(getattr(config.warm_start.budgets, lesson.kind)) for lesson in lessons]
    if "labels" in config.without:
        mix = [fmean(shares) for shares in zip(*budgets, strict=True)]
        budgets = [list(mix) for _ in lessons]
    for lesson, budget in zip(lessons, budgets, strict=True):
        for route in (Route.PERCEPTION, Route.REASONING):
            if route.name.lower() in config.without or (route is Route.PERCEPTION and not lesson.question.pictures):
                budget[Route.FAST], budget[route] = budget[Route.FAST] + budget[route], 0.0
    return budgets


class WarmStart:
    name = "Warm start"

    def __init__(self, session: Session) -> None:
        self._session, self._config, learner = session, session.config.warm_start, session.learner
        self._batch_size = self._config.batch_size or 1
        self.targets: list[tuple[Lesson, list[int]]] = []
        for lesson in session.lessons:
            candidates = map(session.reader.tokenizer.response, lesson.targets)
            if target := next((ids for ids in candidates if len(ids) <= session.ask.max_new_tokens), None):
                self.targets.append((lesson, target))
        if self._config.epochs and not self.targets:
            raise GproError(
                "No curriculum row has a right response within the token cap to warm-start from. "
                "Mine with more --rollouts, or label with a teacher, which writes solutions."
            )
        if self._config.epochs and (left_out := len(session.lessons) - len(self.targets)):
            log.info("%d rows have no right response within the token cap; only PPO trains on them.", left_out)
        self._budgets = route_budgets([lesson for lesson, _ in self.targets], session.config)
        self.steps = steps_for(self._config.epochs or 0, len(self.targets), self._batch_size)
        self.weights = learner.weights()
        self.optimizer = adamw(
            (learner.gpr.parameters(), self._config.learning_rate),
            (learner.decoder_weights.values(), self._config.decoder_learning_rate),
        )

    def step(self, step: int) -> Metrics:
        session, examples = self._session, self._examples(step)
        whole = session.team.total({"rows": len(examples), "tokens": sum(len(each.tokens) for each in examples)})
        if not whole["rows"]:
            return {}
        sums: Counter[str] = Counter()

        def loss_of(batch: Sequence[_Example]) -> Tensor:
            scores = self._score(batch)
            budgets = torch.tensor([example.budget for example in batch], device=scores.routes.device)
            penalties = budget_penalty(scores.route_distributions, [len(example.tokens) for example in batch], budgets)
            loss, penalty = -scores.log_probs.sum() / whole["tokens"], penalties.sum() / whole["rows"]
            sums.update({"loss": loss.item(), "budget_penalty": penalty.item(), **route_counts([scores.routes])})
            return loss + self._config.budget_weight * penalty

        norm = session.learner.update(self.optimizer, list(session.micro_batches(examples)), loss_of)
        totals = session.team.total(sums)
        return (
            {name: totals[name] for name in ("loss", "budget_penalty")} | route_shares(totals) | {"gradient_norm": norm}
        )

    def _examples(self, step: int) -> list[_Example]:
        session, seed = self._session, derive_seed(self._session.config.seed, "warm start")
        examples = []
        for place, row in session.own_rows(step, len(self.targets), self._batch_size, seed):
            lesson, target = self.targets[row]
            for question, context in session.read([lesson.question], prefill=False).items():
                examples.append(
                    _Example(question, context.length, target, self._budgets[row], derive_seed(seed, step, place))
                )
        return sorted(examples, key=lambda example: len(example.tokens))

    def _score(self, batch: Sequence[_Example]) -> Scores:
        scorer = self._session.learning
        contexts, targets = self._session.contexts(batch), [example.tokens for example in batch]
        noise = torch.cat([route_noise(each.seed, len(each.tokens), len(scorer.gpr.layers)) for each in batch])
        noise = noise.to(scorer.backbone.device)
        uncertainty = self._session.acting.estimate_uncertainty(contexts, targets, noise)
        lengths = [len(target) for target in targets]
        return scorer.score(
            contexts, targets, RouteChoice(previous_step(uncertainty, lengths), noise, straight_through=True)
        )
