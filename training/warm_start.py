"""The warm start: paths and controllers learn together from right responses.

This is where the attribution labels act. A row's label sets the share of its tokens and layers that
should take each path.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.errors import GproError
from ..core.hashing import derive_seed
from ..core.records import Route
from ..data.curriculum_folder import Lesson
from ..models.contexts import Context, within_token_budget
from ..models.routing import RouteChoice, route_noise
from ..models.scoring import Scores, estimate_uncertainty, previous_step, score
from .config import RouteBudgets
from .losses import budget_penalty
from .schedule import batch_at, steps_for
from .session import Metrics, Session, route_share_metrics

log = logging.getLogger(__name__)

# Argmax routes are used at inference only if they keep this much of each slow path's trained share.
KEPT_SHARE = 0.5


@dataclass(frozen=True)
class _Example:
    lesson: Lesson
    context: Context
    target: list[int]
    seed: int


def route_budget(lesson: Lesson, budgets: RouteBudgets) -> list[float]:
    budget = list(getattr(budgets, lesson.kind))
    if not lesson.question.pictures:
        budget[Route.FAST] += budget[Route.PERCEPTION]
        budget[Route.PERCEPTION] = 0.0
    return budget


class WarmStart:
    name = "Warm start"

    def __init__(self, session: Session) -> None:
        self._session, self._config = session, session.config.warm_start
        self._targets: dict[int, list[int]] = {}
        for row, lesson in enumerate(session.lessons):
            candidates = map(session.reader.tokenizer.response, lesson.targets)
            if target := next((ids for ids in candidates if len(ids) <= session.ask.max_new_tokens), None):
                self._targets[row] = target
        self._rows = list(self._targets)
        if not self._rows:
            raise GproError(
                "No curriculum row has a right response within the token cap to warm-start from. "
                "Mine with more --rollouts, or label with a teacher, which writes solutions."
            )
        if left_out := len(session.lessons) - len(self._rows):
            log.info("%d rows have no right response within the token cap; only PPO trains on them.", left_out)
        self.steps = steps_for(self._config.epochs, len(self._rows), self._config.batch_size)
        self.optimizer = torch.optim.AdamW(
            session.gpr.parameters(), self._config.learning_rate, weight_decay=0, fused=True
        )

    def step(self, step: int) -> Metrics:
        examples = self._examples(step)
        if not examples:
            return {}
        tokens = sum(len(example.target) for example in examples)
        metrics, routes = {"loss": 0.0, "budget_penalty": 0.0}, []
        for batch in self._micro_batches(examples):
            scores = self._score(batch, sample_routes=True)
            budgets = [route_budget(example.lesson, self._config.budgets) for example in batch]
            penalties = budget_penalty(
                scores.route_distributions,
                [len(example.target) for example in batch],
                torch.tensor(budgets, device=scores.routes.device),
            )
            loss, penalty = -scores.log_probs.sum() / tokens, penalties.sum() / len(examples)
            (loss + self._config.budget_weight * penalty).backward()
            metrics["loss"] += loss.item()
            metrics["budget_penalty"] += penalty.item()
            routes.append(scores.routes)
        return metrics | route_share_metrics(routes) | {"gradient_norm": self._session.update(self.optimizer)}

    @torch.no_grad()
    def argmax_keeps_routes(self) -> bool:
        """Whether always taking the likeliest route still uses the slow paths about as they were trained."""
        batches = [batch for step in range(4) for batch in self._micro_batches(self._examples(step))]
        if not batches:
            return False
        sampled, likeliest = (
            route_share_metrics([self._score(batch, sample_routes).routes for batch in batches])
            for sample_routes in (True, False)
        )
        return all(likeliest[name] >= KEPT_SHARE * share for name, share in sampled.items())

    def _examples(self, step: int) -> list[_Example]:
        session, seed = self._session, derive_seed(self._session.config.seed, "warm start")
        rows = [self._rows[place] for place in batch_at(step, len(self._rows), self._config.batch_size, seed)]
        return [
            _Example(session.lessons[row], context, self._targets[row], derive_seed(seed, step, row))
            for row, context in session.read(rows)
        ]

    def _micro_batches(self, examples: Sequence[_Example]) -> list[list[_Example]]:
        budget = self._session.config.runtime.micro_batch_tokens
        return list(within_token_budget(examples, lambda example: len(example.target), budget))

    def _score(self, batch: Sequence[_Example], sample_routes: bool) -> Scores:
        backbone, gpr = self._session.reader.backbone, self._session.gpr
        contexts, targets = [example.context for example in batch], [example.target for example in batch]
        lengths = [len(target) for target in targets]
        noise: Tensor | None = None
        if sample_routes:
            noise = torch.cat([route_noise(e.seed, len(e.target), len(gpr.layers)) for e in batch])
            noise = noise.to(backbone.device)
        uncertainty = estimate_uncertainty(backbone, gpr, contexts, targets, noise)
        choice = RouteChoice(previous_step(uncertainty, lengths), noise, straight_through=True)
        return score(backbone, gpr, contexts, targets, choice)
