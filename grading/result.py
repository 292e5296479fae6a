"""What the grader returns, and what its readers hand back to it."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Protocol


class Outcome(StrEnum):
    CORRECT = "correct"
    WRONG = "wrong"
    NO_ANSWER = "no_answer"
    UNGRADED = "ungraded"  # The grader failed. The response is neither right nor wrong.


@dataclass(frozen=True, slots=True)
class Grade:
    """A verdict, and the text that was taken to be the response's answer. True when correct."""

    outcome: Outcome
    extracted: str | None = None

    @property
    def correct(self) -> bool:
        return self.outcome is Outcome.CORRECT

    def __bool__(self) -> bool:
        return self.correct


@dataclass(frozen=True, slots=True)
class Reading:
    """The answer that one passage gives, and whether it is the gold. A hedge is never correct."""

    text: str
    correct: bool


class Reader(Protocol):
    """Reads passages for one gold answer. The gold's kind decides what counts as an answer."""

    def read(self, passage: str, *, stated: bool) -> Reading | None:
        """None if the passage gives no answer. `stated`: it was boxed, tagged or announced as the answer."""
