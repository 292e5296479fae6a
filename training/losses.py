"""Loss terms, as pure functions. Each returns one value an action or row, for the caller to average."""

from collections.abc import Sequence

import torch
from torch import Tensor


def clipped_policy_loss(log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """PPO's pessimistic surrogate, negated."""
    ratio = (log_probs - old_log_probs).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)


def is_clipped(log_probs: Tensor, old_log_probs: Tensor, clip: float) -> Tensor:
    return (log_probs - old_log_probs).expm1().abs() > clip


def sampled_kl(log_probs: Tensor, reference_log_probs: Tensor) -> Tensor:
    """The never-negative estimate r - 1 - log r of KL(policy || reference), from sampled actions."""
    log_ratio = (reference_log_probs - log_probs).clamp(max=10)  # One freak token must not overflow.
    return log_ratio.expm1() - log_ratio


def exact_kl(distributions: Tensor, reference_distributions: Tensor) -> Tensor:
    """KL(policy || reference) between log-probabilities [..., routes]."""
    return (distributions.exp() * (distributions - reference_distributions)).sum(-1)


def entropy(distributions: Tensor) -> Tensor:
    return -(distributions.exp() * distributions).sum(-1)


def budget_penalty(distributions: Tensor, lengths: Sequence[int], budgets: Tensor) -> Tensor:
    """[rows] KL from each row's budget [rows, 3] to its route shares, averaged over its tokens and layers.

    Only the average is held, so the controllers are free to choose which tokens and layers go slow.
    """
    shares = torch.stack([row.mean((0, 1)) for row in distributions.exp().split(list(lengths))])
    return (torch.xlogy(budgets, budgets) - budgets * shares.clamp(min=1e-8).log()).sum(-1)
