"""The warm start: supervised fine-tuning on right responses.

The base model's adapters or layers learn first, with the slow paths off, so that this model is good by itself and
can be exported. The GPR modules then learn on top of it. There, a row's label sets the share of its tokens and
layers that should take each path.

Along a held response, the model learns the distributions that it had before, and only the ending as a target.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.hashing import derive_seed
from ..core.records import Question, Route
from ..data.curriculum_folder import Example
from ..models.gpr.modules import RouteChoice, route_noise
from ..models.scoring import Reference, Scorer, Scores, previous_step
from .config import TrainConfig
from .schedule import steps_for
from .trainer import Loss, Metrics, Trainer, adamw, route_counts, route_shares

# Of a held token, against a target's. Bare answers all open with one token and working with many, so at equal weights
# greedy decoding drops the working on questions that should keep it.
HELD_WEIGHT = 2.0
# Where responses are held, the first token settles whether a question is worked at all. As one token among dozens, it
# is not learned.
OPENING_WEIGHT = 5.0


@dataclass(frozen=True)
class Target:
    """A response to learn, apart from its first `held` tokens. `seed` draws its routes."""

    question: Question
    prompt_length: int
    tokens: list[int]
    seed: int
    budget: Sequence[float] = ()
    held: int = 0


class Lesson(NamedTuple):
    example: Example
    tokens: list[int]
    held: int = 0


def score_targets(
    trainer: Trainer, batch: Sequence[Target], *, slow_paths: bool, before: Scorer | None = None
) -> Scores:
    """With gradients. Routes are sampled, and the loss reaches the controllers straight through them.

    Held tokens are scored against the model as it was `before`.
    """
    scorer, contexts = trainer.training_scorer(batch), trainer.contexts(batch)
    responses, reference = [each.tokens for each in batch], None
    if before is not None and (holding := [n for n, each in enumerate(batch) if each.held]):
        with torch.no_grad():
            rows = [batch[n] for n in holding]
            is_same = before.backbone is trainer.acting
            seen = [contexts[n] for n in holding] if is_same else trainer.contexts_seen_by(before.backbone, rows)
            states = before.states(seen, [each.tokens[: each.held] for each in rows])
        reference = Reference.at(_is_held(batch).to(states.device), states)
    if scorer.gpr is None or not slow_paths:
        return scorer.score(contexts, responses, reference=reference)
    noise = torch.cat([route_noise(each.seed, len(each.tokens), len(scorer.gpr.layers)) for each in batch])
    noise = noise.to(scorer.backbone.device)
    uncertainty = trainer.scorer.estimate_uncertainty(contexts, responses, noise)
    previous = previous_step(uncertainty, [len(response) for response in responses])
    return scorer.score(contexts, responses, RouteChoice(previous, noise, straight_through=True), reference=reference)


def _is_held(batch: Sequence[Target]) -> Tensor:
    return torch.cat([torch.arange(len(each.tokens)) < each.held for each in batch])


def token_weights(batch: Sequence[Target]) -> Tensor:
    """[tokens] for a curriculum that holds responses."""
    is_opening = torch.cat([torch.arange(len(each.tokens)) == 0 for each in batch])
    return torch.where(_is_held(batch), HELD_WEIGHT, 1) * torch.where(is_opening, OPENING_WEIGHT, 1)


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


def warm_start_phases(trainer: Trainer) -> list["WarmStart"]:
    """The base model's phase and then the GPR modules', each if it has weights to train."""
    look_ups = dict.fromkeys(look_up for example in trainer.examples for look_up in example.look_ups)
    rows = [lesson for example in (*trainer.examples, *look_ups) if (lesson := _lesson(trainer, example))]
    parts = [False] * bool(trainer.base_weights) + [True] * (trainer.gpr is not None)
    # Both phases hold the model as the run began. Held to the adapters, the slow paths would add to their drift.
    holds = any(row.held for row in rows)
    before = None if not holds else trainer.frozen_copy() if trainer.base_weights else trainer.scorer
    return [WarmStart(trainer, rows, trains_gpr, before) for trains_gpr in parts]


def _lesson(trainer: Trainer, example: Example) -> Lesson | None:
    if example.held is None or not trainer.config.holds_responses:
        return Lesson(example, tokens) if (tokens := trainer.target_tokens(example)) else None
    tokenizer, cap = trainer.reader.tokenizer, trainer.ask.max_new_tokens
    whole = tokenizer.response(example.held.text)
    if example.held.shortened is None or len(short := tokenizer.response(example.held.shortened)) > cap:
        return Lesson(example, tokens := whole[:-1][:cap], len(tokens))
    held = next((n for n, pair in enumerate(zip(whole, short, strict=False)) if pair[0] != pair[1]), len(short))
    # Only after a line break has the model settled whether another step follows, so it learns to stop there.
    if held == len(short) - 1 and tokenizer.pieces([whole[held]])[0].isspace() and len(short) < cap:
        return Lesson(example, [*whole[: held + 1], short[-1]], held + 1)
    return Lesson(example, short, held)


class WarmStart:
    def __init__(self, trainer: Trainer, rows: Sequence[Lesson], trains_gpr: bool, before: Scorer | None) -> None:
        self._trainer, self._config, self.rows, self.trains_gpr = trainer, trainer.config.warm_start, rows, trains_gpr
        self.trains_base = self.trains_vision = not trains_gpr
        config, self._batch_size = self._config, self._config.batch_size or 1
        self.part = "GPR modules" if trains_gpr else "layers" if trainer.config.tune == "full" else "adapters"
        self.name = f"Warm start of the {self.part}"
        self.learning_rate = config.learning_rate if trains_gpr else config.decoder_learning_rate
        self.steps = steps_for((config.gpr_epochs if trains_gpr else config.epochs) or 0, len(rows), self._batch_size)
        self.weights = trainer.weights(base=self.trains_base, gpr=trains_gpr)
        self.optimizer = adamw((self.weights.values(), self.learning_rate))
        examples, self._seed = [row.example for row in rows], derive_seed(trainer.config.seed, "warm start")
        self._before = before
        self._budgets = route_budgets(examples, trainer.config)
        self._sampler = trainer.sampler(examples, self._batch_size, self._seed)

    def step(self, step: int) -> Metrics:
        trainer, targets = self._trainer, self._targets(step)
        whole = trainer.processes.total({"rows": len(targets), "tokens": sum(len(each.tokens) for each in targets)})
        if not whole["rows"]:
            return {}

        def loss_of(batch: Sequence[Target]) -> tuple[Tensor, Metrics]:
            scores = score_targets(trainer, batch, slow_paths=self.trains_gpr, before=self._before)
            weights = token_weights(batch).to(scores.log_probs.device) if self._before else 1
            loss = -(weights * scores.log_probs).sum() / whole["tokens"]
            if not self.trains_gpr:
                return loss, {"loss": loss.item()}
            budgets = torch.tensor([each.budget for each in batch], device=scores.routes.device)
            penalties = budget_penalty(scores.route_distributions, [len(each.tokens) for each in batch], budgets)
            penalty = penalties.sum() / whole["rows"]
            measured = {"loss": loss.item(), "budget_penalty": penalty.item(), **route_counts([scores.routes])}
            return loss + self._config.budget_weight * penalty, measured

        metrics = trainer.update(self.optimizer, Loss(targets, loss_of))
        routes = {route.name: metrics.pop(route.name, 0) for route in Route}
        return metrics | route_shares(routes)

    def _targets(self, step: int) -> list[Target]:
        trainer, seed = self._trainer, self._seed
        targets = []
        for place, row in trainer.own_rows(self._sampler, step):
            example, tokens, held = self.rows[row]
            for question, context in trainer.read([example.question], prefill=False).items():
                targets.append(
                    Target(question, context.length, tokens, derive_seed(seed, step, place), self._budgets[row], held)
                )
        # By length, to spare padding, unless that would part the questions about an image that must be run.
        return targets if self.trains_base else sorted(targets, key=lambda each: len(each.tokens))
