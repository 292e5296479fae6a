"""The records that pass between stages."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum, StrEnum
from functools import cached_property
from typing import NamedTuple

from .hashing import content_key

IMAGE_MARKER = "<image>"


class Cause(StrEnum):
    PERCEPTION = "perception"
    REASONING = "reasoning"
    NOT_A_FAILURE = "not_a_failure"
    BAD_QUESTION = "bad_question"
    UNCLEAR = "unclear"


class Kind(StrEnum):
    """Why a row is in a curriculum."""

    PERCEPTION = "perception"
    REASONING = "reasoning"
    UNLABELLED = "unlabelled"  # A failure that has no cause yet.
    SOLVED = "solved"


class Route(IntEnum):
    FAST = 0
    PERCEPTION = 1
    REASONING = 2


def leading_route(routes: str) -> Route:
    """One route to stand for a token's, given as a digit a layer: fast, unless a third of the layers went slow."""
    if 3 * routes.count(str(Route.FAST)) > 2 * len(routes):
        return Route.FAST
    return max(Route.PERCEPTION, Route.REASONING, key=lambda route: routes.count(str(route)))


class Fact(NamedTuple):
    """A look-up in the image that a row's answer depends on."""

    question: str
    answer: str


@dataclass(frozen=True)
class Picture:
    """An image known by its pixels' digest. `read` fetches the file's bytes, and only when they are needed."""

    digest: str
    read: Callable[[], bytes] = field(compare=False, repr=False)


@dataclass(frozen=True)
class Message:
    """One turn, ready for a model, with the turns of the conversation that came `earlier`."""

    text: str
    pictures: tuple[Picture, ...] = ()
    role: str = "user"
    earlier: tuple["Message", ...] = ()

    @property
    def turns(self) -> tuple["Message", ...]:
        return (*self.earlier, self)

    @property
    def all_pictures(self) -> list[Picture]:
        return [picture for turn in self.turns for picture in turn.pictures]

    def parts(self) -> list[str | Picture]:
        """Text and pictures in order: at their markers if each picture has one, else pictures first."""
        texts = self.text.split(IMAGE_MARKER)
        if len(texts) != len(self.pictures) + 1:
            return [*self.pictures, self.text]
        parts: list[str | Picture] = [texts[0]]
        for picture, text in zip(self.pictures, texts[1:], strict=True):
            parts += [picture, text]
        return [part for part in parts if part != ""]


def input_id_of(text: str, choices: Sequence[str], image_digests: Sequence[str]) -> str:
    """Identifies what a model is shown. It leaves out the gold, so correcting one keeps the responses."""
    return content_key(text, choices, image_digests)


def sample_id_of(input_id: str, answers: Sequence[str]) -> str:
    return content_key(input_id, answers)


@dataclass(frozen=True)
class Grader:
    """The built-in grader, a named rule, or a function of the user's, whose `name` is like `rules.py:is_right`.

    Only `key` may be written to a curriculum. A function that is known by its key alone has no `file`, and cannot run.
    """

    name: str = ""
    digest: str = ""  # Of `source`.
    file: str = field(default="", compare=False)
    source: str = field(default="", compare=False, repr=False)

    @classmethod
    def of_key(cls, key: str) -> "Grader":
        return cls(*key.rsplit("@", 1))

    @property
    def key(self) -> str:
        return f"{self.name}@{self.digest}" if self.is_function else self.name

    @property
    def is_function(self) -> bool:
        return bool(self.digest)

    @property
    def function(self) -> str:
        return self.name.rpartition(":")[2]

    @property
    def option(self) -> str:
        """As `--grader` takes it."""
        return f"{self.file}:{self.function}" if self.is_function else self.name


BUILT_IN = Grader()


@dataclass(frozen=True)
class Question:
    """What a model is shown, the answers that count as right (the gold first), and what compares a response to them."""

    text: str
    answers: tuple[str, ...]
    choices: tuple[str, ...] = ()
    pictures: tuple[Picture, ...] = ()
    grader: Grader = BUILT_IN

    @cached_property
    def input_id(self) -> str:
        return input_id_of(self.text, self.choices, [picture.digest for picture in self.pictures])

    @cached_property
    def sample_id(self) -> str:
        return sample_id_of(self.input_id, self.answers)


@dataclass(frozen=True)
class Reply:
    """One response of a model.

    A GPR model's has `route_counts`, summed over tokens and layers, by Route. It may also have each token's text
    in `pieces`, and its routes in `routes`: a digit for each GPR layer.
    """

    text: str
    finish_reason: str
    tokens: int | None
    route_counts: tuple[int, ...] | None = None
    reasoning: str | None = None
    pieces: tuple[str, ...] | None = None
    routes: tuple[str, ...] | None = None

    @property
    def truncated(self) -> bool:
        return self.finish_reason == "length"


# The other labels say that the row is no failure of the model, or that its cause is not known.
DIAGNOSES = (Cause.PERCEPTION, Cause.REASONING)


def diagnosed(causes: Mapping[str, int]) -> int:
    """How many failures a share of perception or of reasoning is taken over."""
    return sum(causes.get(cause, 0) for cause in DIAGNOSES)
