"""How much better than expected each of PPO's actions turned out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from statistics import fmean

import torch
from torch import Tensor, nn

from ...models.gpr.modules import normalise, zero_linear
from ...models.scoring import Scores
from ..config import PPOConfig
from ..trainer import seeded
from .rewards import Reward
from .rollouts import Rollout

_VALUE_WIDTH = 128


@dataclass(frozen=True)
class RankedRollout(Rollout):
    """A rollout, set against the others of its question."""

    reward: Reward
    advantage: float
    bounds: tuple[float, float]  # Of its advantage.


def generalised_advantages(total: float, values: Tensor, discount: float, smoothing: float) -> Tensor:
    """[tokens] GAE for one response, which earns `total` at its last token, from the value of each token's state."""
    errors = torch.cat([discount * values[1:], values.new_tensor([total])]) - values
    backwards = accumulate(reversed(errors.tolist()), lambda later, error: error + discount * smoothing * later)
    return values.new_tensor(list(backwards)[::-1])


def rank_group(group: Sequence[Rollout], rewards: Sequence[Reward]) -> list[RankedRollout]:
    """A rollout's advantage is its reward minus the group's mean.

    It is not divided by the deviation, which would blow tiny differences up to full strength. Beside a wrong answer,
    a right one is never discouraged, however long. A group with no right answer gets no advantage, or the shortest
    surrender would win.
    """
    mean, right = fmean(reward.total for reward in rewards), sum(rollout.earns_reward for rollout in group)
    ranked = []
    for rollout, reward in zip(group, rewards, strict=True):
        if rollout.earns_reward:
            low, high = (-math.inf if right == len(group) else 0.0), math.inf
        else:
            low, high = (-math.inf if right else 0.0), 0.0
        advantage = min(max(reward.total - mean, low), high)
        ranked.append(RankedRollout(**vars(rollout), reward=reward, advantage=advantage, bounds=(low, high)))
    return ranked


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
    advantages = torch.cat([row.clamp(*rollout.bounds) for rollout, row in zip(rollouts, rows, strict=True)])
    return advantages, torch.cat(rows) + values


def value_head(hidden_size: int, seed: int) -> nn.Sequential:
    """It reads the final hidden state without shaping it, and is no part of a checkpoint."""
    with seeded(seed):
        return nn.Sequential(nn.Linear(hidden_size, _VALUE_WIDTH), nn.GELU(), zero_linear(_VALUE_WIDTH, 1))


def values_of(head: nn.Sequential, scores: Scores) -> Tensor:
    assert scores.states is not None
    values: Tensor = head(normalise(scores.states))
    return values[:, 0]
