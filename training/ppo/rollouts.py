"""Sampling responses to learn from, and replaying them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ...core.iterables import batched
from ...core.records import Question
from ...data.graders import grade_response
from ...grading import Outcome
from ...models.backbone.prefill import Context
from ...models.generation import Completion, Decoder, Request, Row, Sampling, Trace, finished_rows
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


class Job(NamedTuple):
    """A question's rollouts, by their seeds. The `further` ones are sampled only if the `first` disagree."""

    question: Question
    first: Sequence[int]
    further: Sequence[int] = ()


def roll_out(
    trainer: Trainer, jobs: Sequence[Job], *, temperature: float, slow_paths: bool = True, sample_routes: bool = True
) -> list[list[Rollout]]:
    """Each job's rollouts, in the order of their seeds, without those that cannot be asked or graded.

    A job's further rollouts join the running batch, so they need no new prompt and wait for no other question.
    """
    # Sized by the settings and not by what memory is free, so that a resumed run batches, and rounds, as before.
    runtime, policy = trainer.config.runtime, Policy(trainer.reader, trainer.gpr if slow_paths else None, sample_routes)
    rows = min(runtime.decode_batch_size or 1, sum(len(job.first) + len(job.further) for job in jobs))
    decoder = Decoder(policy, rows, 1e9 * (runtime.decode_cache_gb or 0))
    unread = batched(range(len(jobs)), min(_QUESTIONS_AT_ONCE, decoder.limit.most))
    asked: dict[Row, int] = {}  # Each row's job.
    found: list[dict[int, Rollout | None]] = [{} for _ in jobs]

    def submit(place: int, context: Context, seeds: Sequence[int]) -> None:
        for seed in seeds:
            asked[decoder.submit(Request(context, seed, trainer.ask.max_new_tokens, Sampling(temperature)))] = place

    def submit_more() -> bool:
        if not (places := next(unread, None)):
            return False
        contexts = trainer.read(jobs[place].question for place in places)
        for place in places:
            if context := contexts.get(jobs[place].question):
                submit(place, context, jobs[place].first)
        return True

    for row in finished_rows(decoder, submit_more):
        job, group = jobs[place := asked.pop(row)], found[place]
        group[row.request.seed] = _graded(trainer, job.question, row)
        if len(group) == len(job.first) and len({each.earns_reward for each in group.values() if each}) > 1:
            submit(place, row.request.context, job.further)
    return [
        list(filter(None, map(group.get, (*job.first, *job.further)))) for job, group in zip(jobs, found, strict=True)
    ]


def _graded(trainer: Trainer, question: Question, row: Row) -> Rollout | None:
    each = row.completion()
    verdict = grade_response(question, trainer.reader.tokenizer.text(each.tokens), truncated=each.truncated)
    if verdict.outcome is Outcome.UNGRADED:
        return None
    return Rollout(question, row.request.context.length, each.tokens, each.trace, verdict.correct, each.truncated)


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
