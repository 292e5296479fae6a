"""Finding images that are one picture, saved twice.

A perceptual hash only proposes pairs: two tables that differ in one digit can have the same hash, and joining all
such pairs would chain a whole template into one group. The pixels decide.
"""

from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image

from ..leaks import MAX_DISTANCE, hash_words

_SORTINGS = 32
_WINDOW = 8
_CANDIDATES = 3
# Of 255, in any pixel of two thumbnails. See docs/own-data.md for how copies and different images spread.
_MAX_DIFFERENCE = 28
_THUMBNAIL_SIDE = 96


def near_images(phashes: Sequence[str], first_new: int) -> dict[int, list[tuple[int, int]]]:
    """For each hash from `first_new` on that has near ones, the nearest few as distance and place.

    Comparing all pairs of 500,000 images would take an hour. So the hashes are sorted by several samples of their
    bytes, and each is compared with its neighbours: a near pair soon meets in one of the orders.
    """
    words, rng = hash_words(phashes), np.random.default_rng(0)
    count = len(words)
    # A candidate is distance * count + place, so that sorting puts the nearest first.
    nothing = (2 * MAX_DISTANCE + 1) * count
    nearest = np.full((count, _CANDIDATES), nothing)
    for _ in range(_SORTINGS):
        sample = np.ascontiguousarray(words.view(np.uint8)[:, rng.permutation(32)[:8]])
        order = sample.view(">u8")[:, 0].argsort(kind="stable")
        ordered = words[order]
        for gap in range(1, _WINDOW + 1):
            distances = np.bitwise_count(ordered[gap:] ^ ordered[:-gap]).sum(1, dtype=np.int64)
            for ours, theirs in ((order[gap:], order[:-gap]), (order[:-gap], order[gap:])):
                offered = distances * count + theirs
                better = offered < nearest[ours, -1]
                rows, offered = ours[better], offered[better]
                unseen = (nearest[rows] != offered[:, None]).all(1)
                rows = rows[unseen]
                nearest[rows, -1] = offered[unseen]
                nearest[rows] = np.sort(nearest[rows])
    near = {}
    for place in np.flatnonzero(nearest[first_new:, 0] < nothing) + first_new:
        # The hash of a nearly blank drawing is unsteady, so the very nearest may be twice as far as the others.
        first, *others = (divmod(each, count) for each in nearest[place].tolist())
        near[int(place)] = [first, *(each for each in others if each[0] <= MAX_DISTANCE)]
    return near


def copies_among(
    place: int, candidates: Sequence[tuple[int, int]], load: Callable[[int], Image.Image | None]
) -> list[int]:
    """The candidates that show the same picture. Where a file has gone, the nearest hash must do."""
    image, copies = load(place), []
    for rank, (distance, other) in enumerate(candidates):
        if image is None or (theirs := load(other)) is None:
            copies += [other] * (rank == 0 and distance <= MAX_DISTANCE)
        elif same_picture(image, theirs):
            copies.append(other)
    return copies


def same_picture(first: Image.Image, second: Image.Image) -> bool:
    """Compression leaves small differences everywhere, and another digit or bar a large one in one place."""
    # Resizing shifts edges a little, which only a coarser thumbnail forgives.
    side = _THUMBNAIL_SIDE if first.size == second.size else _THUMBNAIL_SIDE // 2
    width, height = (max(1, min(side, min(sides) // 3)) for sides in zip(first.size, second.size, strict=True))
    ours, theirs = (np.asarray(image.convert("L").resize((width, height)), np.int16) for image in (first, second))
    return bool(np.abs(ours - theirs).max() <= _MAX_DIFFERENCE)
