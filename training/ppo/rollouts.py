"""Sampling responses to learn from, and replaying them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from ...core.iterables import batched
from ...core.records import Question
from ...data.graders import grade_response
from ...grading import Outcome
from ...models.backbone.prefill import Context
from ...models.generation import Completion, Trace, decode
from ...models.gpr.modules import RouteChoice
from ...models.policy import Policy
from ...models.scoring import Scorer, Scores, previous_step
from ..trainer import Trainer, route_counts


@dataclass(frozen=True)
class Rollout:
    question: Question
    prompt_length: int
    tokens: list[int]
    trace: Trace | None  # None with the slow paths off.
    correct: bool
    truncated: bool

    @property
    def earns_reward(self) -> bool:
        """A response that gives the answer and then runs into the cap has not learned to stop."""
        return self.correct and not self.truncated


def roll_out(
    trainer: Trainer,
    jobs: Sequence[tuple[Question, int]],
    *,
    temperature: float,
    slow_paths: bool = True,
    sample_routes: bool = True,
) -> list[Rollout | None]:
    """A graded response for each question and seed, or None where it cannot be asked or graded."""
    cap, rollouts = trainer.ask.max_new_tokens, dict[int, Rollout]()
    policy = Policy(trainer.reader, trainer.gpr if slow_paths else None, sample_routes)
    for batch in batched(enumerate(jobs), trainer.config.runtime.decode_batch_size or 1):
        contexts = trainer.read(question for _, (question, _) in batch)
        if not (usable := [(place, question, seed) for place, (question, seed) in batch if question in contexts]):
            continue
        rows, seeds = [contexts[question] for _, question, _ in usable], [seed for _, _, seed in usable]
        completions = decode(policy, rows, seeds, temperature=temperature, max_new_tokens=cap)
        for (place, question, _), context, each in zip(usable, rows, completions, strict=True):
            verdict = grade_response(question, trainer.reader.tokenizer.text(each.tokens), truncated=each.truncated)
            if verdict.outcome is not Outcome.UNGRADED:
                rollouts[place] = Rollout(
                    question, context.length, each.tokens, each.trace, verdict.correct, each.truncated
                )
    return [rollouts.get(place) for place in range(len(jobs))]


def routes_taken(rollouts: Iterable[Rollout]) -> dict[str, float]:
    return route_counts(rollout.trace.routes for rollout in rollouts if rollout.trace)


def replay(
    scorer: Scorer, contexts: Sequence[Context], rollouts: Sequence[Rollout | Completion], temperature: float
) -> Scores:
    """Score responses' tokens and routes in the very states that they were chosen in."""
    responses, choice, device = [each.tokens for each in rollouts], None, scorer.backbone.device
    if traces := [each.trace for each in rollouts if each.trace]:
        uncertainty = torch.cat([trace.uncertainty for trace in traces])
        choice = RouteChoice(
            uncertainty=previous_step(uncertainty, [len(response) for response in responses]).to(device),
            replay=torch.cat([trace.routes for trace in traces]).to(device),
        )
    return scorer.score(contexts, responses, choice, temperature)
