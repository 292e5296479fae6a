"""What the warm start, PPO and validation all work with."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from ..core.errors import RowError
from ..core.records import Question, Route
from ..core.settings import AskSettings
from ..data.curriculum_folder import Lesson
from ..models.contexts import Context, PromptReader
from ..models.scoring import Scorer
from ..prompts.templates import student_message
from .config import TrainConfig
from .learner import Learner
from .schedule import batch_at
from .sizing import PROMPT_DISCOUNT
from .team import Team

log = logging.getLogger(__name__)

Metrics = dict[str, float]


class Response(Protocol):
    """It names its question and holds no context: a step's prompts would not all fit in memory."""

    @property
    def question(self) -> Question: ...
    @property
    def prompt_length(self) -> int: ...
    @property
    def tokens(self) -> list[int]: ...


R = TypeVar("R", bound=Response)


@dataclass
class Session:
    """`config` has every setting filled in."""

    learner: Learner
    reader: PromptReader
    team: Team
    lessons: Sequence[Lesson]
    shuffle: bool
    ask: AskSettings
    config: TrainConfig
    skipped: Counter[str] = field(default_factory=Counter)

    @property
    def acting(self) -> Scorer:
        return Scorer(self.learner.acting, self.learner.gpr)

    @property
    def learning(self) -> Scorer:
        return Scorer(self.learner.learning, self.learner.gpr, bool(self.config.runtime.gradient_checkpointing))

    def own_rows(self, step: int, rows: int, batch_size: int, seed: int) -> Sequence[tuple[int, int]]:
        """This process's part of a step's batch: each row's place in the batch, and its number."""
        return self.team.share(list(enumerate(batch_at(step, rows, batch_size, seed if self.shuffle else None))))

    def read(self, questions: Iterable[Question], *, prefill: bool = True) -> dict[Question, Context]:
        """The questions that can be asked, each with its context. The rest are counted, never cut short."""
        distinct = list(dict.fromkeys(questions))
        messages = [student_message(self.ask.prompt, question) for question in distinct]
        usable = {}
        for question, context in zip(distinct, self.reader.read(messages, self.ask, prefill=prefill), strict=True):
            if isinstance(context, RowError):
                if not self.skipped[context.reason]:
                    log.warning("Skipping sample %s, and any like it: %s.", question.sample_id, context)
                self.skipped[context.reason] += 1
            else:
                usable[question] = context
        return usable

    def contexts(self, responses: Sequence[Response]) -> list[Context]:
        """For scoring, where a decoder in training runs over the prompts itself."""
        read = self.read((each.question for each in responses), prefill=not self.learner.acting.in_training)
        return [read[each.question] for each in responses]

    def micro_batches(self, responses: Iterable[R]) -> Iterator[list[R]]:
        """In the order given."""
        batch: list[R] = []
        for response in responses:
            if batch and self._tokens([*batch, response]) > (self.config.runtime.micro_batch_tokens or 0):
                yield batch
                batch = []
            batch.append(response)
        if batch:
            yield batch

    def _tokens(self, batch: Sequence[Response]) -> int:
        prompt, response = max(each.prompt_length for each in batch), max(len(each.tokens) for each in batch)
        prompts_run = len({each.question for each in batch}) if self.learner.acting.in_training else 0
        return len(batch) * (response + prompt // PROMPT_DISCOUNT) + prompts_run * prompt


def route_counts(routes: Iterable[Tensor]) -> dict[str, float]:
    counts = sum(
        (each.flatten().bincount(minlength=len(Route)).cpu() for each in routes), torch.zeros(len(Route)).long()
    )
    return {route.name: int(counts[route]) for route in Route}


def route_shares(counts: Mapping[str, float]) -> Metrics:
    total = max(1, sum(counts[route.name] for route in Route))
    return {f"{route.name.lower()}_share": counts[route.name] / total for route in Route}
