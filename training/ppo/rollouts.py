"""Sampling responses to learn from, and replaying them."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch

from ...core.iterables import batched
from ...core.records import Question
from ...data.graders import grade_response
from ...grading import Outcome
from ...models.backbone.prefill import Context
from ...models.generation import Completion, Decoder, Request, Sampling, Trace, complete
from ...models.gpr.modules import RouteChoice
from ...models.policy import Policy
from ...models.scoring import Scorer, Scores, previous_step
from ..trainer import Trainer, route_counts

# Enough to read their prompts efficiently, and few enough that those which wait for a place take little memory.
_QUESTIONS_AT_ONCE = 8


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
    cap, rollouts = trainer.ask.max_new_tokens, list[Rollout | None]([None] * len(jobs))
    asked: list[tuple[int, int]] = []  # Each request's place among the jobs, and its prompt's length.

    def requests() -> Iterator[Request]:
        groups = (list(group) for _, group in itertools.groupby(range(len(jobs)), lambda place: jobs[place][0]))
        for chunk in batched(groups, min(_QUESTIONS_AT_ONCE, decoder.limit.most)):
            contexts = trainer.read(jobs[group[0]][0] for group in chunk)
            for place in itertools.chain(*chunk):
                question, seed = jobs[place]
                if question in contexts:
                    asked.append((place, contexts[question].length))
                    yield Request(contexts[question], seed, cap, Sampling(temperature))

    # Sized by the settings and not by what memory is free, so that a resumed run batches, and rounds, as before.
    runtime, policy = trainer.config.runtime, Policy(trainer.reader, trainer.gpr if slow_paths else None, sample_routes)
    decoder = Decoder(policy, min(runtime.decode_batch_size or 1, len(jobs)), 1e9 * (runtime.decode_cache_gb or 0))
    for number, each in complete(decoder, requests()):
        place, prompt_length = asked[number]
        question = jobs[place][0]
        verdict = grade_response(question, trainer.reader.tokenizer.text(each.tokens), truncated=each.truncated)
        if verdict.outcome is not Outcome.UNGRADED:
            rollouts[place] = Rollout(question, prompt_length, each.tokens, each.trace, verdict.correct, each.truncated)
    return rollouts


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
