"""PPO. An action is a token together with its routes; the two kinds of ratio are clipped separately."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor

from ..core.hashing import derive_seed
from ..models.contexts import within_token_budget
from ..models.gpr import GPRModules
from ..models.scoring import Scores
from .losses import clipped_policy_loss, entropy, exact_kl, is_clipped, sampled_kl
from .rewards import group_advantages
from .rollouts import Rollout, collect_rollouts, replay
from .schedule import batch_at, steps_for
from .session import Metrics, Session, route_share_metrics


@dataclass
class _MicroBatch:
    rollouts: list[Rollout]
    advantages: Tensor  # [tokens]
    reference: Scores
    old: Scores | None = None


class PPO:
    name = "PPO"

    def __init__(self, session: Session) -> None:
        """The modules' weights at this moment, the warm start's, become the KL reference."""
        self._session, self._config = session, session.config.ppo
        config = self._config
        self._reference = copy.deepcopy(session.gpr).requires_grad_(False)
        default_steps = steps_for(config.epochs, len(session.lessons), config.batch_size)
        self.steps = default_steps if config.steps is None else config.steps
        named = list(session.gpr.named_parameters())
        groups = [
            {"params": [p for name, p in named if ".controller." not in name], "lr": config.learning_rate},
            {
                "params": [p for name, p in named if ".controller." in name],
                "lr": config.controller_learning_rate,
            },
        ]
        self.optimizer = torch.optim.AdamW(groups, weight_decay=0, fused=True)

    def step(self, step: int) -> Metrics:
        session, config = self._session, self._config
        seed = derive_seed(session.config.seed, "ppo")
        rows = batch_at(step, len(session.lessons), config.batch_size, seed)
        groups = collect_rollouts(session, rows, derive_seed(seed, step))
        if not groups:
            return {}
        totals = torch.tensor([[rollout.reward.total for rollout in group] for group in groups])
        correct = torch.tensor([[rollout.reward.task > 0 for rollout in group] for group in groups])
        advantages = group_advantages(totals, correct).flatten().tolist()
        rollouts = [rollout for group in groups for rollout in group]

        weighted = list(zip(rollouts, advantages, strict=True))
        count = min(config.minibatches, len(weighted))
        minibatches = [self._prepare(weighted[number::count], first=number == 0) for number in range(count)]
        updates = [self._update(minibatch) for _ in range(config.passes) for minibatch in minibatches]
        return {
            "accuracy": float(correct.float().mean()),
            "reward": float(totals.mean()),
            "cost_reward": fmean(rollout.reward.cost for rollout in rollouts),
            "calibration_reward": fmean(rollout.reward.calibration for rollout in rollouts),
            "length": fmean(len(rollout.tokens) for rollout in rollouts),
            "flat_group_share": float((correct == correct[:, :1]).all(-1).float().mean()),
            **route_share_metrics([rollout.trace.routes for rollout in rollouts]),
            **{name: fmean(update[name] for update in updates) for name in updates[0]},
        }

    @torch.no_grad()
    def _prepare(self, weighted: Sequence[tuple[Rollout, float]], first: bool) -> list[_MicroBatch]:
        """Old log-probabilities come from the training pass itself, as in bfloat16 the decode loop's differ
        slightly. The first minibatch needs no pass for them: its update sees the same weights."""
        budget = self._session.config.runtime.micro_batch_tokens
        prepared = []
        for batch in within_token_budget(weighted, lambda pair: len(pair[0].tokens), budget):
            rollouts = [rollout for rollout, _ in batch]
            advantages = torch.cat([torch.full((len(rollout.tokens),), value) for rollout, value in batch])
            reference = self._replay(self._reference, rollouts)
            old = None if first else self._replay(self._session.gpr, rollouts)
            prepared.append(_MicroBatch(rollouts, advantages.to(reference.routes.device), reference, old))
        return prepared

    def _update(self, minibatch: Sequence[_MicroBatch]) -> Metrics:
        config = self._config
        tokens = sum(len(batch.advantages) for batch in minibatch)
        metrics: Metrics = defaultdict(float)
        for batch in minibatch:
            new = self._replay(self._session.gpr, batch.rollouts)
            old = batch.old = batch.old or new.detached()
            per_token = {
                "token_loss": clipped_policy_loss(new.log_probs, old.log_probs, batch.advantages, config.clip),
                # Summed over layers, like the log-probability of the whole action.
                "route_loss": clipped_policy_loss(
                    new.route_log_probs, old.route_log_probs, batch.advantages[:, None], config.clip
                ).sum(-1),
                "token_kl": sampled_kl(new.log_probs, batch.reference.log_probs),
                "route_kl": exact_kl(new.route_distributions, batch.reference.route_distributions).sum(-1),
                "route_entropy": entropy(new.route_distributions).mean(-1),
                "clip_fraction": is_clipped(new.log_probs, old.log_probs, config.clip),
            }
            mean = {name: values.sum() / tokens for name, values in per_token.items()}
            loss = mean["token_loss"] + mean["route_loss"] - config.route_entropy_weight * mean["route_entropy"]
            (loss + config.kl_weight * (mean["token_kl"] + mean["route_kl"])).backward()
            for name, value in mean.items():
                metrics[name] += value.item()
        return {**metrics, "gradient_norm": self._session.update(self.optimizer)}

    def _replay(self, gpr: GPRModules, rollouts: Sequence[Rollout]) -> Scores:
        return replay(self._session.reader.backbone, gpr, rollouts, self._config.temperature)
