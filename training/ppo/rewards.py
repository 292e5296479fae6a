"""A rollout's reward: the paper's three terms (equations 4 to 6), and a price on the length of right answers.

Every term but the task's is a sum over tokens of something that is never positive, so padding cannot raise a reward.
Each is divided by its largest value, so that a long right answer still outranks a short wrong one.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..config import RewardConfig
from .rollouts import Rollout


class Reward(NamedTuple):
    task: float
    cost: float
    calibration: float
    length: float
    total: float


def group_rewards(group: Sequence[Rollout], token_cap: int, config: RewardConfig) -> list[Reward]:
    """For the rollouts of one question. Length is measured against the longest right one, whatever the cap."""
    longest = max((len(rollout.tokens) for rollout in group if rollout.earns_reward), default=1)
    prices, rewards = torch.tensor([0.0, config.perception_cost, config.reasoning_cost]), []
    for rollout in group:
        right, trace, cost, calibration = rollout.earns_reward, rollout.trace, 0.0, 0.0
        if trace is not None:
            cost = -float(prices[trace.routes].mean(-1).sum()) / token_cap
            calibration = -float((trace.uncertainty if right else 1 - trace.uncertainty).sum()) / token_cap
        length = -len(rollout.tokens) / longest if right else 0.0
        total = right + config.cost_weight * cost + config.calibration_weight * calibration
        rewards.append(Reward(float(right), cost, calibration, length, total + (config.length_weight or 0) * length))
    return rewards
