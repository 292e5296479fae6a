"""Sampling responses to learn from, and replaying them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ...core.iterables import batched
from ...core.records import Question
from ...grading import Outcome, grade
from ...models.backbone.prefill import Context
from ...models.generation import Trace, decode
from ...models.gpr.modules import RouteChoice
from ...models.policy import Policy
from ...models.scoring import Scorer, Scores, previous_step
from ..trainer import Metrics, Trainer, route_counts, route_shares
from .rewards import Reward, reward


@dataclass(frozen=True)
class Rollout:
    question: Question
    prompt_length: int
    tokens: list[int]
    trace: Trace
    reward: Reward


def roll_out(
    trainer: Trainer, jobs: Sequence[tuple[Question, int]], *, temperature: float, sample_routes: bool
) -> list[Rollout | None]:
    """A graded response for each question and seed, or None where it cannot be asked or graded."""
    cap, rollouts = trainer.ask.max_new_tokens, dict[int, Rollout]()
    policy = Policy(trainer.reader, trainer.gpr, sample_routes)
    for batch in batched(enumerate(jobs), trainer.config.runtime.decode_batch_size or 1):
        contexts = trainer.read(question for _, (question, _) in batch)
        if not (usable := [(place, question, seed) for place, (question, seed) in batch if question in contexts]):
            continue
        rows, seeds = [contexts[question] for _, question, _ in usable], [seed for _, _, seed in usable]
        completions = decode(policy, rows, seeds, temperature=temperature, max_new_tokens=cap)
        for (place, question, _), context, completion in zip(usable, rows, completions, strict=True):
            trace = completion.trace
            assert trace is not None
            verdict = grade(
                trainer.reader.tokenizer.text(completion.tokens),
                question.answers,
                choices=question.choices,
                question=question.text,
                truncated=completion.truncated,
            )
            if verdict.outcome is Outcome.UNGRADED:
                continue
            earned = reward(verdict.correct, trace.routes, trace.uncertainty, cap, trainer.config.reward)
            rollouts[place] = Rollout(question, context.length, completion.tokens, trace, earned)
    return [rollouts.get(place) for place in range(len(jobs))]


def summarise(trainer: Trainer, rollouts: Sequence[Rollout], **more_sums: float) -> Metrics:
    """Means over all processes' rollouts, their route shares and their number; or nothing, if there are none."""
    sums = more_sums | {
        "accuracy": sum(rollout.reward.task for rollout in rollouts),
        "reward": sum(rollout.reward.total for rollout in rollouts),
        "length": sum(len(rollout.tokens) for rollout in rollouts),
    }
    counts = route_counts(rollout.trace.routes for rollout in rollouts)
    totals = trainer.processes.total(sums | counts | {"rollouts": len(rollouts)})
    if not (count := totals["rollouts"]):
        return {}
    return {"rollouts": count, **{name: totals[name] / count for name in sums}, **route_shares(totals)}


def replay(
    scorer: Scorer,
    contexts: Sequence[Context],
    responses: Sequence[list[int]],
    traces: Sequence[Trace],
    temperature: float,
) -> Scores:
    """Score responses' tokens and routes in the very states that they were chosen in."""
    uncertainty, device = torch.cat([trace.uncertainty for trace in traces]), scorer.backbone.device
    choice = RouteChoice(
        uncertainty=previous_step(uncertainty, [len(response) for response in responses]).to(device),
        replay=torch.cat([trace.routes for trace in traces]).to(device),
    )
    return scorer.score(contexts, responses, choice, temperature)
