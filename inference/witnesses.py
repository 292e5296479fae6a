"""Telling whether a server's model is the one that gave some stored replies, by asking it for them again.

Equal text cannot be demanded. A greedy reply can take another turn in another batch, the more likely the longer it
is, and some hosted models always sample. So replies are compared by how they open and by what they conclude, and
only differences beyond such noise, and beyond those of the server with itself, speak for another model.
"""

import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from ..core.errors import GproError, RowError
from .client import ChatClient
from .workers import work_through

C = TypeVar("C", bound=ChatClient)

_OPENING = 120  # Characters.


class Said(NamedTuple):
    """A reply, and the answer, cause or mark that is read from it."""

    text: str
    conclusion: object


@dataclass(frozen=True)
class Witness(Generic[C]):
    """A stored reply, and how to ask for it again."""

    said: Said
    ask: Callable[[C], Awaitable[Said]]


class _Aspect(NamedTuple):
    of: Callable[[Said], object]
    noise: Callable[[int], float]  # How often it is allowed to differ by rounding, in a reply of so many characters.


_ASPECTS = (
    _Aspect(lambda said: said.text[:_OPENING], lambda length: 0.03 + 0.15 * min(1, length / _OPENING)),
    _Aspect(lambda said: said.conclusion, lambda length: 0.03 + 0.25 * min(1, length / 1000)),
)


def answers_alike(connect: Callable[[], C], witnesses: Sequence[Witness[C]], *, in_doubt: bool) -> bool:
    """A third of the witnesses settles a clear case. `in_doubt` asks all, and forgives almost nothing."""
    first: dict[int, Said] = {}
    second: dict[int, Said] = {}
    stored = {place: witness.said for place, witness in enumerate(witnesses)}
    for count in [len(witnesses)] if in_doubt else [max(8, len(witnesses) // 3), len(witnesses)]:
        _ask(connect, witnesses[:count], first)
        noises = [sum(aspect.noise(len(stored[place].text)) for place in first) for aspect in _ASPECTS]
        changes = _differences(stored, first)
        if all(changed <= noise / (3 if in_doubt else 1) for changed, noise in zip(changes, noises, strict=True)):
            return True
        if in_doubt:
            return False
        _ask(connect, witnesses[:count], second)
        for changed, unsteady, noise in zip(changes, _differences(first, second), noises, strict=True):
            excess = changed - unsteady
            if excess == len(first) or excess > noise + 3 * math.sqrt(noise + unsteady):
                return False
    return True


def _differences(these: dict[int, Said], those: dict[int, Said]) -> list[int]:
    both = these.keys() & those.keys()
    return [sum(aspect.of(these[place]) != aspect.of(those[place]) for place in both) for aspect in _ASPECTS]


def _ask(connect: Callable[[], C], witnesses: Sequence[Witness[C]], replies: dict[int, Said]) -> None:
    """Fill in the `replies` that are missing."""
    client, errors = connect(), []

    async def ask(place: int) -> None:
        try:
            replies[place] = await witnesses[place].ask(client)
        except RowError as error:
            errors.append(error)

    work_through(client, [place for place in range(len(witnesses)) if place not in replies], ask)
    if len(errors) > len(replies):
        raise GproError(
            "Cannot tell if this is the model that gave the stored replies, as it now fails the same requests. "
            f"Check the server, then run again ({errors[0]})"
        )
