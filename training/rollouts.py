"""Sampling responses to learn from, and replaying them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ..core.iterables import batched
from ..core.records import Question
from ..grading import Outcome, grade
from ..models.contexts import Context
from ..models.decoding import Trace, decode
from ..models.policy import Policy
from ..models.routing import RouteChoice
from ..models.scoring import Scorer, Scores, previous_step
from .rewards import Reward, reward
from .session import Metrics, Session, route_counts, route_shares


@dataclass(frozen=True)
class Rollout:
    question: Question
    prompt_length: int
    tokens: list[int]
    trace: Trace
    reward: Reward


def roll_out(
    session: Session, jobs: Sequence[tuple[Question, int]], *, temperature: float, sample_routes: bool
) -> list[Rollout | None]:
    """A graded response for each question and seed, or None where it cannot be asked or graded."""
    cap, rollouts = session.ask.max_new_tokens, dict[int, Rollout]()
    policy = Policy(session.reader, session.learner.gpr, sample_routes)
    for batch in batched(enumerate(jobs), session.config.runtime.decode_batch_size or 1):
        contexts = session.read(question for _, (question, _) in batch)
        if not (usable := [(place, question, seed) for place, (question, seed) in batch if question in contexts]):
            continue
        rows, seeds = [contexts[question] for _, question, _ in usable], [seed for _, _, seed in usable]
        completions = decode(policy, rows, seeds, temperature=temperature, max_new_tokens=cap)
        for (place, question, _), context, completion in zip(usable, rows, completions, strict=True):
            trace = completion.trace
            assert trace is not None
            verdict = grade(
                session.reader.tokenizer.text(completion.tokens),
                question.answers,
                choices=question.choices,
                question=question.text,
                truncated=completion.truncated,
            )
            if verdict.outcome is Outcome.UNGRADED:
                continue
            earned = reward(verdict.correct, trace.routes, trace.uncertainty, cap, session.config.reward)
            rollouts[place] = Rollout(question, context.length, completion.tokens, trace, earned)
    return [rollouts.get(place) for place in range(len(jobs))]


def summarise(session: Session, rollouts: Sequence[Rollout], **more_sums: float) -> Metrics:
    """The whole team's means over its rollouts, their route shares and their number; or nothing, if it has none."""
    sums = more_sums | {
        "accuracy": sum(rollout.reward.task for rollout in rollouts),
        "reward": sum(rollout.reward.total for rollout in rollouts),
        "length": sum(len(rollout.tokens) for rollout in rollouts),
    }
    counts = route_counts(rollout.trace.routes for rollout in rollouts)
    totals = session.team.total(sums | counts | {"rollouts": len(rollouts)})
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
