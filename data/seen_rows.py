"""What a checkpoint was trained or validated on, as hashes, so that evaluation can leave those rows out."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Self

from ..core.hashing import content_key
from ..core.records import Question
from ..core.settings import StrictModel, read_description
from .curriculum_folder import Example
from .leaks import MAX_DISTANCE, wording_of

SEEN_FILE = "seen.json"


def _wording_key(question: Question) -> str:
    return content_key(wording_of(question.text))


class SeenRows(StrictModel):
    images: list[str] = []  # Digests of pixels.
    questions: list[tuple[str, tuple[str, ...]]] = []  # A hash of the wording, and the images' perceptual hashes.

    @classmethod
    def of_checkpoint(cls, folder: Path) -> Self:
        return read_description(folder / SEEN_FILE, cls, 1) if (folder / SEEN_FILE).is_file() else cls()

    def adding(self, examples: Iterable[Example]) -> "SeenRows":
        images, questions = set(self.images), set(self.questions)
        for example in examples:
            images.update(picture.digest for picture in example.question.pictures)
            questions.add((_wording_key(example.question), example.phashes))
        return SeenRows(images=sorted(images), questions=sorted(questions))

    @cached_property
    def _index(self) -> tuple[set[str], dict[str, list[tuple[str, ...]]]]:
        by_wording = defaultdict(list)
        for wording, phashes in self.questions:
            by_wording[wording].append(phashes)
        return set(self.images), by_wording

    def covers(self, question: Question, phashes: Sequence[str]) -> bool:
        """It shows an image that was seen, or asks a seen question about a re-saved copy of one."""
        images, by_wording = self._index
        if any(picture.digest in images for picture in question.pictures):
            return True
        return any(
            (not seen and not phashes)
            or any((int(ours, 16) ^ int(theirs, 16)).bit_count() <= MAX_DISTANCE for ours in phashes for theirs in seen)
            for seen in by_wording.get(_wording_key(question), ())
        )
