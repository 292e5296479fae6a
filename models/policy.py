"""A model that can answer: a backbone, with or without GPR modules."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from .backbone import Backbone
from .contexts import PromptReader
from .gpr import GPRModules


@dataclass(frozen=True)
class Policy:
    """With `sample_routes` off, each controller takes its likeliest route. With `route_shares` [layers, 3],
    routes are drawn from those instead: the control that shows whether the controllers matter."""

    reader: PromptReader
    gpr: GPRModules | None = None
    sample_routes: bool = True
    route_shares: Tensor | None = None

    @property
    def backbone(self) -> Backbone:
        return self.reader.backbone


def tempered(logits: Tensor, temperature: float) -> Tensor:
    """The logits that tokens are both sampled from and scored by. Greedy (0) is scored at 1."""
    return logits if temperature in (0, 1) else logits / temperature


def token_log_probs(logits: Tensor, temperature: float) -> Tensor:
    return F.log_softmax(tempered(logits, temperature), -1)


def uncertainty_of(log_probs: Tensor) -> Tensor:
    """1 - exp(-entropy), in [0, 1). Entropy over log(vocabulary) is too close to 0 to carry a signal."""
    return -log_probs.exp().mul_(log_probs).sum(-1).expm1()
