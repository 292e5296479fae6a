"""Finding benchmark items among training rows: much the same picture, and the same question about it."""

import difflib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from .options import stem_of

# Of a perceptual hash's 256 bits. See docs/sources.md for how re-saved and different images spread.
MAX_DISTANCE = 24
_SIMILAR_WORDING = 0.9
_SHORTEST_CONTAINED = 20
_MARKUP = re.compile(r"<image ?\d*>|^hint:.*$|^question:|\\(?:text|math)[a-z]*", re.MULTILINE)


class BenchmarkItem(NamedTuple):
    benchmark: str
    item: str
    wording: str
    phashes: list[str]


def wording_of(question: str) -> str:
    """The letters and digits of the question proper: sources differ in hints, options, spacing and LaTeX."""
    text = _MARKUP.sub("", unicodedata.normalize("NFKC", stem_of(question)).casefold())
    return "".join(filter(str.isalnum, text))


def same_question(row: str, item: str) -> bool:
    """An item with no wording has its question inside the picture, so there the picture decides."""
    if row == item or not item:
        return True
    shorter, longer = sorted((row, item), key=len)
    if len(shorter) >= _SHORTEST_CONTAINED and shorter in longer:
        return True
    # One diagram often serves several problems that differ only in their numbers.
    return re.findall(r"\d+", row) == re.findall(r"\d+", item) and (
        difflib.SequenceMatcher(None, row, item, autojunk=False).ratio() >= _SIMILAR_WORDING
    )


def items_by_picture(phashes: Iterable[str], items: Sequence[BenchmarkItem]) -> dict[str, list[BenchmarkItem]]:
    """For each of these hashes that is near any item's picture, those items."""
    showing: dict[str, list[BenchmarkItem]] = defaultdict(list)
    for item in items:
        for phash in item.phashes:
            showing[phash].append(item)
    ours = list(phashes)
    words = np.ascontiguousarray(hash_words(ours).T)  # [4, images]
    near: dict[str, list[BenchmarkItem]] = defaultdict(list)
    for theirs, (first, *rest) in zip(showing, hash_words(list(showing)), strict=True):
        # A quarter of the bits rules out nearly every image, for a quarter of the work.
        distance = np.bitwise_count(words[0] ^ first)
        candidates = np.flatnonzero(distance <= MAX_DISTANCE * 2 // 3)
        remainder = np.bitwise_count(words[1:, candidates] ^ np.array(rest)[:, None]).sum(0)
        for place in candidates[distance[candidates] + remainder <= MAX_DISTANCE]:
            near[ours[place]] += showing[theirs]
    return dict(near)


def hash_words(phashes: Sequence[str]) -> np.ndarray:
    return np.frombuffer(bytes.fromhex("".join(phashes)), np.uint64).reshape(-1, 4)
