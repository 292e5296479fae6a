"""PPO. An action is a token together with its routes; the two kinds of ratio are clipped separately."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor, nn

from ...core.hashing import derive_seed
from ...core.iterables import batched
from ...models.backbone.prefill import Context
from ...models.scoring import Scorer, Scores
from ..trainer import Metrics, Trainer, adamw, steps_for
from .advantages import advantages_by_group, advantages_by_value, rank_group, value_head, values_of
from .rollouts import Rollout, replay, roll_out, summarise

log = logging.getLogger(__name__)


_FLAT_STEPS, _FLAT_SHARE = 10, 0.9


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


@dataclass
class _MicroBatch:
    rollouts: Sequence[Rollout]
    advantages: Tensor  # [tokens]
    returns: Tensor | None  # [tokens], what the value head should have said
    reference: Scores
    old: Scores | None


class PPO:
    name = "PPO"

    def __init__(self, trainer: Trainer) -> None:
        """The weights at this moment, the warm start's, become the KL reference."""
        self._trainer = trainer
        self._config = config = trainer.config.ppo
        self._batch_size = config.batch_size or 1
        self.steps = ppo_steps(trainer)
        self._reference = trainer.frozen_copy()
        self._value_head = nn.Sequential()
        if config.advantages == "gae":
            self._value_head = value_head(trainer.acting.hidden_size, trainer.config.seed).to(trainer.acting.device)
        self.weights = trainer.weights() | dict(self._value_head.named_parameters("value"))
        named = list(trainer.gpr.named_parameters())
        self.optimizer = adamw(
            ([weight for name, weight in named if ".controller." not in name], config.learning_rate),
            ([weight for name, weight in named if ".controller." in name], config.controller_learning_rate),
            (trainer.decoder_weights.values(), config.decoder_learning_rate),
            (self._value_head.parameters(), config.value_learning_rate),
        )
        self._flat_shares: list[float] = []

    def step(self, step: int) -> Metrics:
        trainer, config = self._trainer, self._config
        groups = self._collect(step)
        summary = self._summarise(list(groups.values()))
        if not summary:
            return {}
        # By a question's place in the whole batch, so that the updates do not depend on the number of processes.
        count = min(config.minibatches, self._batch_size)
        minibatches = [
            self._prepare([g for place, g in groups.items() if place * count // self._batch_size == n], first=n == 0)
            for n in range(count)
        ]
        updates = [update for _ in range(config.passes) for each in minibatches if (update := self._update(each))]
        if trainer.acting.in_training:
            trainer.reader.forget_prompts()
        self._watch_flat_groups(summary["flat_group_share"])
        return summary | {name: fmean(update[name] for update in updates) for name in updates[0]}

    def _collect(self, step: int) -> dict[int, list[Rollout]]:
        """This process's groups of rollouts, by their question's place in the batch."""
        trainer, size = self._trainer, self._config.rollouts
        seed = derive_seed(trainer.config.seed, "ppo")
        rows = trainer.own_rows(step, len(trainer.examples), self._batch_size, seed)
        jobs = [(trainer.examples[row].question, derive_seed(seed, step, p, n)) for p, row in rows for n in range(size)]
        rollouts = roll_out(trainer, jobs, temperature=self._config.temperature, sample_routes=True)
        groups = ([rollout for rollout in group if rollout] for group in batched(rollouts, size))
        return {place: group for (place, _), group in zip(rows, groups, strict=True) if group}

    def _summarise(self, groups: Sequence[list[Rollout]]) -> Metrics:
        rollouts = [rollout for group in groups for rollout in group]
        return summarise(
            self._trainer,
            rollouts,
            cost_reward=sum(rollout.reward.cost for rollout in rollouts),
            calibration_reward=sum(rollout.reward.calibration for rollout in rollouts),
            flat_group_share=sum(len(group) for group in groups if len({r.reward.task for r in group}) == 1),
        )

    @torch.no_grad()
    def _prepare(self, groups: Sequence[list[Rollout]], first: bool) -> list[_MicroBatch]:
        """Old log-probabilities come from the training pass itself, as in bfloat16 the decode loop's differ
        slightly. The first minibatch needs no pass for them: its update sees the same weights."""
        trainer, config = self._trainer, self._config
        is_gae, device, prepared = config.advantages == "gae", trainer.acting.device, []
        # By length, to spare padding; but only among as many as share a prompt, if prompts must be run, or as were
        # decoded together, whose prompts fit in memory.
        together = config.rollouts if trainer.acting.in_training else trainer.config.runtime.decode_batch_size
        chunks = batched((rollout for group in groups for rollout in rank_group(group)), together or 1)
        ordered = (rollout for chunk in chunks for rollout in sorted(chunk, key=lambda each: len(each.tokens)))
        for rollouts in trainer.micro_batches(ordered):
            contexts = trainer.contexts(rollouts)
            reference = self._replay(self._reference, contexts, rollouts)
            old = self._replay(trainer.scorer, contexts, rollouts) if is_gae or not first else None
            if is_gae and old is not None:
                advantages, targets = advantages_by_value(rollouts, values_of(self._value_head, old).cpu(), config)
                returns = targets.to(device)
            else:
                advantages, returns = advantages_by_group(rollouts), None
            prepared.append(
                _MicroBatch(rollouts, advantages.to(device), returns, reference.detached(), old and old.detached())
            )
        return prepared

    def _update(self, minibatch: Sequence[_MicroBatch]) -> Metrics:
        trainer, config = self._trainer, self._config
        if not (tokens := sum(trainer.processes.gather(sum(len(batch.advantages) for batch in minibatch)))):
            return {}
        metrics: Counter[str] = Counter()

        def loss_of(batch: _MicroBatch) -> Tensor:
            new = self._replay(trainer.training_scorer, trainer.contexts(batch.rollouts), batch.rollouts)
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
                "route_clip_fraction": is_clipped(new.route_log_probs, old.route_log_probs, config.clip)
                .float()
                .mean(-1),
            }
            if batch.returns is not None:
                per_token["value_loss"] = (values_of(self._value_head, new) - batch.returns).square()
            mean = {name: values.sum() / tokens for name, values in per_token.items()}
            metrics.update(dict(zip(mean, torch.stack(list(mean.values())).tolist(), strict=True)))
            return (
                mean["token_loss"]
                + mean["route_loss"]
                + config.kl_weight * (mean["token_kl"] + mean["route_kl"])
                - config.route_entropy_weight * mean["route_entropy"]
                + config.value_weight * mean.get("value_loss", 0)
            )

        norm = trainer.update(self.optimizer, minibatch, loss_of)
        return {**trainer.processes.total(metrics), "gradient_norm": norm}

    def _replay(self, scorer: Scorer, contexts: Sequence[Context], rollouts: Sequence[Rollout]) -> Scores:
        responses, traces = [each.tokens for each in rollouts], [each.trace for each in rollouts]
        return replay(scorer, contexts, responses, traces, self._config.temperature)

    def _watch_flat_groups(self, share: float) -> None:
        self._flat_shares.append(share)
        if len(self._flat_shares) % _FLAT_STEPS == 0 and fmean(self._flat_shares[-_FLAT_STEPS:]) > _FLAT_SHARE:
            log.warning(
                "For %d steps, over %.0f%% of the questions had rollouts that were all right or all wrong, which "
                "teach nothing about accuracy. Raise ppo.rollouts, or use rows that the model sometimes solves.",
                _FLAT_STEPS,
                100 * _FLAT_SHARE,
            )


def ppo_steps(trainer: Trainer) -> int:
    config = trainer.config.ppo
    return (
        steps_for(config.epochs, len(trainer.examples), config.batch_size or 1)
        if config.steps is None
        else config.steps
    )
