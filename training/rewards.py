"""The paper's three rewards (equations 4 to 6), and advantages from them.

As raw sums over tokens, a long right answer could score below a short wrong one. So the cost is averaged
over layers and divided by the token cap, and calibration is averaged over the response.
"""

from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from .config import RewardConfig


class Reward(NamedTuple):
    task: float
    cost: float
    calibration: float
    total: float


def reward(correct: bool, routes: Tensor, uncertainty: Tensor, token_cap: int, config: RewardConfig) -> Reward:
    """One response's reward, from its `routes` [tokens, layers] and `uncertainty` [tokens]."""
    prices = torch.tensor([0.0, config.perception_cost, config.reasoning_cost])
    cost = -float(prices[routes].mean(-1).sum()) / token_cap
    calibration = -float((uncertainty if correct else 1 - uncertainty).mean())
    total = correct + config.cost_weight * cost + config.calibration_weight * calibration
    return Reward(float(correct), cost, calibration, total)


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
