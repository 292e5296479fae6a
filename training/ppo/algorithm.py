"""PPO. An action is a token together with its routes; the two kinds of ratio are clipped separately."""

import itertools
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor, nn

from ...core.hashing import derive_seed
from ...core.iterables import batched
from ...data.curriculum_folder import Example
from ...models.scoring import Scores
from ..trainer import Loss, Metrics, Trainer, adamw, route_shares
from ..warm_start import Target, score_targets
from .advantages import RankedRollout, advantages_by_group, advantages_by_value, rank_group, value_head, values_of
from .rewards import group_rewards
from .rollouts import Job, Rollout, replay, roll_out, routes_taken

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


@dataclass(frozen=True)
class _Group:
    """One question's rollouts. `place` is the question's in the whole batch, over all processes."""

    place: int
    example: Example
    rollouts: list[RankedRollout]

    @property
    def right(self) -> int:
        return sum(rollout.earns_reward for rollout in self.rollouts)

    @property
    def is_flat(self) -> bool:
        return self.right in (0, len(self.rollouts))

    @property
    def teaches(self) -> bool:
        """Its rollouts differ in being right, or are all right and differ in length."""
        return not self.is_flat or (self.right > 0 and len({len(rollout.tokens) for rollout in self.rollouts}) > 1)


@dataclass
class _Experience:
    """A rollout, with what its loss needs for each of its tokens."""

    rollout: Rollout
    advantages: Tensor
    returns: Tensor | None  # What the value head should have said.
    reference: Scores | None
    old: Scores | None

    def __post_init__(self) -> None:
        rollout = self.rollout
        self.question, self.prompt_length, self.tokens = rollout.question, rollout.prompt_length, rollout.tokens


@dataclass(frozen=True)
class _Minibatch:
    experiences: list[_Experience]
    targets: list[Target]  # Of the questions whose rollouts were all wrong.


class PPO:
    name = "PPO"
    trains_base = True
    trains_vision = False  # Each step would have to encode its images again, twice.

    def __init__(self, trainer: Trainer) -> None:
        """The weights at this moment, the warm start's, become the KL reference."""
        self._trainer = trainer
        self._config = config = trainer.config.ppo
        self._batch_size, self._seed = config.batch_size or 1, derive_seed(trainer.config.seed, "ppo")
        self._screening = min(config.screening_rollouts or config.rollouts, config.rollouts)
        self._sampler = trainer.sampler(trainer.examples, self._batch_size, self._seed)
        self.steps = ppo_steps(trainer)
        trainer.train_base(True)
        self._reference = trainer.frozen_copy() if config.kl_weight else None
        self._value_head = nn.Sequential()
        if config.advantages == "gae":
            self._value_head = value_head(trainer.acting.hidden_size, trainer.config.seed).to(trainer.acting.device)
        self.weights = trainer.weights() | dict(self._value_head.named_parameters("value"))
        gpr = trainer.weights(base=False).items()
        self.optimizer = adamw(
            ([weight for name, weight in gpr if ".controller." not in name], config.learning_rate),
            ([weight for name, weight in gpr if ".controller." in name], config.controller_learning_rate),
            (trainer.decoder_weights.values(), config.decoder_learning_rate),
            (self._value_head.parameters(), config.value_learning_rate),
        )
        self._flat_shares: list[float] = []

    def step(self, step: int) -> Metrics:
        groups = self._collect(step)
        if not (summary := self._summarise(groups)):
            return {}
        # By a question's place in the whole batch, so that the updates do not depend on the number of processes.
        count = min(self._config.minibatches or 1, self._batch_size)
        minibatches = [
            self._prepare([each for each in groups if each.place * count // self._batch_size == n], step, first=n == 0)
            for n in range(count)
        ]
        updates = [update for _ in range(self._config.passes) for each in minibatches if (update := self._update(each))]
        self._watch_flat_groups(summary["flat_group_share"])
        names = dict.fromkeys(name for update in updates for name in update)
        return summary | {name: fmean(update.get(name, 0) for update in updates) for name in names}

    def _collect(self, step: int) -> list[_Group]:
        """This process's groups. Only a question whose first rollouts disagree gets the rest."""
        trainer, config = self._trainer, self._config
        rows = trainer.own_rows(self._sampler, step)
        examples = {place: trainer.examples[row] for place, row in rows}
        jobs = []
        for place, example in examples.items():
            seeds = [derive_seed(self._seed, step, place, number) for number in range(config.rollouts)]
            jobs.append(Job(example.question, seeds[: self._screening], seeds[self._screening :]))
        found = roll_out(trainer, jobs, temperature=config.temperature)
        cap, prices = trainer.ask.max_new_tokens, trainer.config.reward
        return [
            _Group(place, examples[place], rank_group(group, group_rewards(group, cap, prices)))
            for place, group in zip(examples, found, strict=True)
            if group
        ]

    def _summarise(self, groups: Sequence[_Group]) -> Metrics:
        """Each question counts once, however many rollouts it got."""
        sums: Counter[str] = Counter()
        for group in groups:
            task, cost, calibration, length, total = map(fmean, zip(*(r.reward for r in group.rollouts), strict=True))
            terms = {"cost_reward": cost, "calibration_reward": calibration, "length_reward": length}
            tokens = fmean(len(rollout.tokens) for rollout in group.rollouts)
            sums.update(
                {"accuracy": task, "reward": total, "length": tokens, "flat_group_share": group.is_flat} | terms
            )
        rollouts, add_up = [rollout for group in groups for rollout in group.rollouts], self._trainer.processes.total
        counts = add_up({"groups": len(groups), "rollouts": len(rollouts)} | routes_taken(rollouts))
        means = {name: value / counts["groups"] for name, value in add_up(sums).items()}
        return means and {"rollouts": counts["rollouts"], **means, **route_shares(counts)}

    @torch.no_grad()
    def _prepare(self, groups: Sequence[_Group], step: int, first: bool) -> _Minibatch:
        """Old log-probabilities come from the training pass itself, as in bfloat16 the decode loop's differ
        slightly. The first minibatch needs no pass for them: its update sees the same weights."""
        trainer, config = self._trainer, self._config
        is_gae, device = config.advantages == "gae", trainer.acting.device
        experiences: list[_Experience] = []
        learned = [group.rollouts for group in groups if group.teaches or not config.screening_rollouts]
        # By length, to spare padding; but only among those that share a prompt, if prompts must be run, or among as
        # many as were decoded together, whose prompts fit in memory.
        if not trainer.trains_base:
            learned = list(batched(itertools.chain(*learned), trainer.config.runtime.decode_batch_size or 1))
        ordered = (rollout for chunk in learned for rollout in sorted(chunk, key=lambda each: len(each.tokens)))
        for rollouts in trainer.micro_batches(ordered):
            scorers = (self._reference, trainer.scorer if is_gae or not first else None)
            contexts = trainer.contexts(rollouts) if any(scorers) else []
            reference, old = (replay(s, contexts, rollouts, config.temperature) if s else None for s in scorers)
            lengths, unset = [len(each.tokens) for each in rollouts], [None] * len(rollouts)
            returns: Sequence[Tensor | None] = unset
            if is_gae and old is not None:
                advantages, targets = advantages_by_value(rollouts, values_of(self._value_head, old).cpu(), config)
                returns = targets.to(device).split(lengths)
            else:
                advantages = advantages_by_group(rollouts)
            references, olds = (each.by_response(lengths) if each else unset for each in (reference, old))
            columns = rollouts, advantages.to(device).split(lengths), returns, references, olds
            experiences += itertools.starmap(_Experience, zip(*columns, strict=True))
        return _Minibatch(experiences, self._targets(groups, step))

    def _targets(self, groups: Sequence[_Group], step: int) -> list[Target]:
        """Where every rollout is wrong, the row's target stands in for the right one that was not found."""
        return [
            Target(
                each.example.question, each.rollouts[0].prompt_length, tokens, derive_seed(self._seed, step, each.place)
            )
            for each in groups
            if self._config.supervised_weight
            and not each.right
            and (tokens := self._trainer.target_tokens(each.example))
        ]

    def _update(self, minibatch: _Minibatch) -> Metrics:
        trainer, config = self._trainer, self._config
        own = sum(len(each.tokens) for each in minibatch.experiences) + sum(len(t.tokens) for t in minibatch.targets)
        if not (tokens := sum(trainer.processes.gather(own))):
            return {}
        weights = {
            **dict.fromkeys(("token_loss", "route_loss"), 1.0),
            **dict.fromkeys(("token_kl", "route_kl"), config.kl_weight or 0),
            "route_entropy": -config.route_entropy_weight,
            "value_loss": config.value_weight,
            "supervised_loss": config.supervised_weight or 0,
        }

        def weighed(per_token: dict[str, Tensor]) -> tuple[Tensor, Metrics]:
            mean = {name: values.sum() / tokens for name, values in per_token.items()}
            loss = torch.stack([weights[name] * value for name, value in mean.items() if name in weights]).sum()
            return loss, dict(zip(mean, torch.stack(list(mean.values())).tolist(), strict=True))

        return trainer.update(
            self.optimizer,
            Loss(minibatch.targets, lambda batch: weighed(self._supervised_terms(batch))),
            Loss(minibatch.experiences, lambda batch: weighed(self._policy_terms(batch))),
        )

    def _supervised_terms(self, batch: Sequence[Target]) -> dict[str, Tensor]:
        scores = score_targets(self._trainer, batch, slow_paths=not self._trainer.trains_base)
        return {"supervised_loss": -scores.log_probs}

    def _policy_terms(self, batch: Sequence[_Experience]) -> dict[str, Tensor]:
        """Losses and metrics, each [tokens]."""
        trainer, clip, rollouts = self._trainer, self._config.clip, [each.rollout for each in batch]
        new = replay(trainer.training_scorer(batch), trainer.contexts(batch), rollouts, self._config.temperature)
        for each, scores in zip(batch, new.by_response([len(each.tokens) for each in batch]), strict=True):
            each.old = each.old or scores
        old = Scores.packed([each.old for each in batch if each.old])
        advantages = torch.cat([each.advantages for each in batch])
        terms = {
            "token_loss": clipped_policy_loss(new.log_probs, old.log_probs, advantages, clip),
            "clip_fraction": is_clipped(new.log_probs, old.log_probs, clip),
        }
        if trainer.gpr is not None:
            routes = new.route_log_probs, old.route_log_probs
            # Summed over layers, like the log-probability of the whole action.
            terms["route_loss"] = clipped_policy_loss(*routes, advantages[:, None], clip).sum(-1)
            terms["route_clip_fraction"] = is_clipped(*routes, clip).float().mean(-1)
            terms["route_entropy"] = entropy(new.route_distributions).mean(-1)
        if references := [each.reference for each in batch if each.reference]:
            reference = Scores.packed(references)
            terms["token_kl"] = sampled_kl(new.log_probs, reference.log_probs)
            terms["route_kl"] = exact_kl(new.route_distributions, reference.route_distributions).sum(-1)
        if returns := [each.returns for each in batch if each.returns is not None]:
            terms["value_loss"] = (values_of(self._value_head, new) - torch.cat(returns)).square()
        return terms

    def _watch_flat_groups(self, share: float) -> None:
        self._flat_shares.append(share)
        if len(self._flat_shares) % _FLAT_STEPS == 0 and fmean(self._flat_shares[-_FLAT_STEPS:]) > _FLAT_SHARE:
            log.warning(
                "For %d steps, over %.0f%% of the questions had rollouts that were all right or all wrong, which "
                "teach PPO nothing about accuracy. Use rows that the model sometimes solves.",
                _FLAT_STEPS,
                100 * _FLAT_SHARE,
            )


def ppo_steps(trainer: Trainer) -> int:
    return trainer.config.ppo.steps_for(len(trainer.examples))
