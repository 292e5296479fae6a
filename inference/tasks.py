"""The unit of work that every back end does: answer greedily, and if that fails, sample some more."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import NoReturn, Protocol

from ..core.errors import RowError
from ..core.hashing import derive_seed
from ..core.records import Picture, Question, Reply
from ..data.graders import grade_response, grades_key
from ..grading import Grade, Outcome
from ..store.runs import Run
from ..store.spool import Row

GREEDY = 0


@dataclass(frozen=True)
class Task:
    """`rollouts` are the sampled attempts still wanted, should the greedy one fail."""

    question: Question
    rollouts: tuple[int, ...] = ()
    greedy_failed_before: bool = False
    skipped_before: bool = False

    def skipped(self, reason: str, detail: str) -> "Skip":
        """For a task that could not be started."""
        return Skip(
            self.question, reason, detail, min(self.rollouts, default=GREEDY) if self.greedy_failed_before else GREEDY
        )


@dataclass(frozen=True)
class Answer:
    """A reply delivered ahead of its grade, to get it onto disk sooner. Its `Attempt` follows."""

    question: Question
    rollout: int
    reply: Reply
    temperature_refused: bool = field(default=False, kw_only=True)
    # Its part of the time that cached image features saved. It counts, or the model that is timed second would win.
    saved_seconds: float = field(default=0.0, kw_only=True)


@dataclass(frozen=True)
class Attempt(Answer):
    grade: Grade

    @classmethod
    def graded(cls, question: Question, rollout: int, reply: Reply) -> "Attempt":
        return cls(question, rollout, reply, grade_response(question, reply.text, truncated=reply.truncated))

    @property
    def cut_off(self) -> bool:
        """It ran out of tokens before answering, which says nothing of why it might be wrong."""
        return self.reply.truncated and self.grade.outcome is Outcome.NO_ANSWER

    @property
    def failed(self) -> bool:
        return self.grade.outcome in (Outcome.WRONG, Outcome.NO_ANSWER) and not self.cut_off

    def grade_row(self, run_id: str, sample_id: str) -> Row:
        return {
            "run_id": run_id,
            "sample_id": sample_id,
            "rollout": self.rollout,
            "outcome": self.grade.outcome,
            "extracted": self.grade.extracted,
            "cut_off": self.cut_off,
            "grader": grades_key(self.question.grader),
        }


@dataclass(frozen=True)
class Skip:
    """A question that could not be asked. Never a wrong answer."""

    question: Question
    reason: str
    detail: str
    rollout: int = GREEDY  # The attempt that could not be had.
    is_temporary: bool = False  # The trouble was the server's, and not the row's.


# Called with results as soon as they exist, and with how many more tasks to show as done.
Deliver = Callable[[Sequence[Answer | Skip], int], None]


class Backend(Protocol):
    def work(self, run: Run, tasks: Iterable[Task], deliver: Deliver) -> None: ...


def attempt_seed(run: Run, question: Question, rollout: int) -> int:
    return derive_seed(run.seed, question.input_id, rollout)


def with_images(tasks: Iterable[Task]) -> list[Task]:
    """For another process, which need not see the data's disk. An image that cannot be read here fails there."""

    @cache
    def carried(picture: Picture) -> Picture:
        try:
            return Picture(picture.digest, partial(bytes, picture.read()))
        except RowError as error:
            return Picture(picture.digest, partial(_fail, error.reason, error.detail))

    return [replace(task, question=_with_pictures(task.question, carried)) for task in tasks]


def without_images(results: Iterable[Answer | Skip]) -> list[Answer | Skip]:
    """For the way back. Pictures are compared by digest, so each question still equals its task's."""
    return [
        replace(result, question=_with_pictures(result.question, lambda picture: Picture(picture.digest, bytes)))
        for result in results
    ]


def _with_pictures(question: Question, change: Callable[[Picture], Picture]) -> Question:
    return replace(question, pictures=tuple(map(change, question.pictures)))


def _fail(reason: str, detail: str) -> NoReturn:
    raise RowError(reason, detail)
