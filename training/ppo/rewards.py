"""The paper's three rewards (equations 4 to 6).

As raw sums over tokens, a long right answer could score below a short wrong one. So the cost is averaged
over layers and divided by the token cap, and calibration is averaged over the response.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..config import RewardConfig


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
