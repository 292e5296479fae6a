"""What `itertools` lacks."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(items)
    while batch := list(itertools.islice(remaining, size)):
        yield batch


def distinct_by(items: Sequence[T], key: Callable[[T], Hashable]) -> tuple[list[T], list[int]]:
    """One item for each key, and every item's place among those."""
    distinct = {key(item): item for item in items}
    places = {name: place for place, name in enumerate(distinct)}
    return list(distinct.values()), [places[key(item)] for item in items]
