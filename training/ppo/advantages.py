"""How much better than expected each of PPO's actions turned out."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor, nn

from ...models.gpr.modules import normalise, zero_linear
from ...models.scoring import Scores
from ..config import PPOConfig
from .rollouts import Rollout

_VALUE_WIDTH = 128


@dataclass(frozen=True)
class RankedRollout(Rollout):
    """A rollout, set against the others of its question."""

    advantage: float
    group_has_right: bool


def group_advantages(totals: Tensor, correct: Tensor) -> Tensor:
    """[questions, rollouts] rewards less their question's mean.

    Not divided by the deviation, which would blow tiny cost differences up to full strength. A group
    with no right answer gets none: there, the shortest surrender would win.
    """
    return (totals - totals.mean(-1, keepdim=True)) * correct.any(-1, keepdim=True)


def generalised_advantages(total: float, values: Tensor, discount: float, smoothing: float) -> Tensor:
    """[tokens] GAE for one response, which earns `total` at its last token, from the value of each token's state."""
    errors = torch.cat([discount * values[1:], values.new_tensor([total])]) - values
    backwards = accumulate(reversed(errors.tolist()), lambda later, error: error + discount * smoothing * later)
    return values.new_tensor(list(backwards)[::-1])


def rank_group(group: Sequence[Rollout]) -> list[RankedRollout]:
    totals = torch.tensor([[rollout.reward.total for rollout in group]])
    correct = torch.tensor([[rollout.reward.task > 0 for rollout in group]])
    return [
        RankedRollout(**vars(rollout), advantage=advantage, group_has_right=bool(correct.any()))
        for rollout, advantage in zip(group, group_advantages(totals, correct)[0].tolist(), strict=True)
    ]


def advantages_by_group(rollouts: Sequence[RankedRollout]) -> Tensor:
    """[tokens]: every token of a rollout gets the rollout's."""
    lengths = torch.tensor([len(rollout.tokens) for rollout in rollouts])
    return torch.tensor([rollout.advantage for rollout in rollouts]).repeat_interleave(lengths)


def advantages_by_value(rollouts: Sequence[RankedRollout], values: Tensor, config: PPOConfig) -> tuple[Tensor, Tensor]:
    """[tokens] each: the advantages by GAE, and what the value head should have said."""
    rows = [
        generalised_advantages(rollout.reward.total, row, config.discount, config.gae_lambda)
        for rollout, row in zip(rollouts, values.split([len(each.tokens) for each in rollouts]), strict=True)
    ]
    advantages = torch.cat([row * rollout.group_has_right for rollout, row in zip(rollouts, rows, strict=True)])
    return advantages, torch.cat(rows) + values


def value_head(hidden_size: int, seed: int) -> nn.Sequential:
    """It reads the final hidden state without shaping it, and is no part of a checkpoint."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return nn.Sequential(nn.Linear(hidden_size, _VALUE_WIDTH), nn.GELU(), zero_linear(_VALUE_WIDTH, 1))


def values_of(head: nn.Sequential, scores: Scores) -> Tensor:
    assert scores.states is not None
    values: Tensor = head(normalise(scores.states))
    return values[:, 0]
