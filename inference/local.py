"""Answering with a model in this process."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..core.errors import RowError
from ..core.iterables import batched
from ..core.records import Reply, Route
from ..models.catalog import ModelSpec
from ..models.contexts import Context
from ..models.decoding import Completion, decode
from ..models.loading import ModelLoader
from ..models.policy import Policy
from ..prompts.templates import student_message
from ..store.runs import Run
from .tasks import GREEDY, Attempt, Deliver, Skip, Task, attempt_seed

ROWS_PER_BATCH = 32
SEQUENCES_PER_BATCH = 128


class _Job(NamedTuple):
    task: Task
    context: Context
    rollout: int


class LocalBackend:
    def __init__(self, spec: ModelSpec, loader: ModelLoader | None = None) -> None:
        self._policy: Policy = (loader or ModelLoader()).load(spec)

    def work(self, run: Run, tasks: Iterable[Task], deliver: Deliver) -> None:
        for batch in batched(tasks, ROWS_PER_BATCH):
            messages = [student_message(run.ask.prompt, task.question) for task in batch]
            jobs, skips = [], []
            for task, context in zip(batch, self._policy.reader.read(messages, run.ask), strict=True):
                if isinstance(context, RowError):
                    skips.append(Skip(task.question, context.reason, context.detail))
                else:
                    jobs.append(_Job(task, context, GREEDY))
            fresh = [job for job in jobs if not job.task.greedy_failed_before]
            attempts = self._answer(run, fresh, temperature=0)
            deliver([*skips, *attempts], 0)

            failed = [job for job in jobs if job.task.greedy_failed_before]
            failed += [job for job, attempt in zip(fresh, attempts, strict=True) if attempt.failed]
            sampled = (job._replace(rollout=rollout) for job in failed for rollout in job.task.rollouts)
            for part in batched(sampled, SEQUENCES_PER_BATCH):
                deliver(self._answer(run, part, run.temperature), 0)
            deliver([], len(batch))

    def _answer(self, run: Run, jobs: Sequence[_Job], temperature: float) -> list[Attempt]:
        if not jobs:
            return []
        completions = decode(
            self._policy,
            [job.context for job in jobs],
            [attempt_seed(run, job.task.question, job.rollout) for job in jobs],
            temperature=temperature,
            max_new_tokens=run.ask.max_new_tokens,
        )
        return [
            Attempt.graded(job.task.question, job.rollout, self._reply(completion))
            for job, completion in zip(jobs, completions, strict=True)
        ]

    def _reply(self, completion: Completion) -> Reply:
        trace = completion.trace
        return Reply(
            text=self._policy.reader.tokenizer.text(completion.tokens),
            finish_reason="length" if completion.truncated else "stop",
            tokens=len(completion.tokens),
            route_counts=tuple(trace.routes.flatten().bincount(minlength=len(Route)).tolist()) if trace else None,
        )
