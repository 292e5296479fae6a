"""Sampling responses to learn from, and replaying them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ..core.hashing import derive_seed
from ..grading import grade
from ..models.backbone import Backbone
from ..models.contexts import Context
from ..models.decoding import Trace, decode
from ..models.gpr import GPRModules
from ..models.policy import Policy
from ..models.routing import RouteChoice
from ..models.scoring import Scores, previous_step, score
from .rewards import Reward, reward
from .session import Session


@dataclass(frozen=True)
class Rollout:
    context: Context
    tokens: list[int]
    trace: Trace
    reward: Reward


def collect_rollouts(session: Session, rows: Sequence[int], seed: int) -> list[list[Rollout]]:
    """A group of graded rollouts for each row that can be asked."""
    config, cap = session.config, session.ask.max_new_tokens
    jobs = [job for job in session.read(rows) for _ in range(config.ppo.rollouts)]
    rollouts = []
    for start in range(0, len(jobs), config.runtime.decode_batch_size):
        batch = jobs[start : start + config.runtime.decode_batch_size]
        completions = decode(
            Policy(session.reader, session.gpr, sample_routes=True),
            [context for _, context in batch],
            [derive_seed(seed, place) for place in range(start, start + len(batch))],
            temperature=config.ppo.temperature,
            max_new_tokens=cap,
        )
        for (row, context), completion in zip(batch, completions, strict=True):
            question, trace = session.lessons[row].question, completion.trace
            assert trace is not None
            verdict = grade(
                session.reader.tokenizer.text(completion.tokens),
                question.answers,
                choices=question.choices,
                question=question.text,
                truncated=completion.truncated,
            )
            earned = reward(verdict.correct, trace.routes, trace.uncertainty, cap, config.reward)
            rollouts.append(Rollout(context, completion.tokens, trace, earned))
    return [rollouts[start : start + config.ppo.rollouts] for start in range(0, len(jobs), config.ppo.rollouts)]


def replay(backbone: Backbone, gpr: GPRModules, rollouts: Sequence[Rollout], temperature: float) -> Scores:
    """Score the rollouts' tokens and routes in the very states that they were chosen in."""
    responses = [rollout.tokens for rollout in rollouts]
    uncertainty = torch.cat([rollout.trace.uncertainty for rollout in rollouts])
    choice = RouteChoice(
        uncertainty=previous_step(uncertainty, [len(response) for response in responses]).to(backbone.device),
        replay=torch.cat([rollout.trace.routes for rollout in rollouts]).to(backbone.device),
    )
    return score(backbone, gpr, [rollout.context for rollout in rollouts], responses, choice, temperature)
