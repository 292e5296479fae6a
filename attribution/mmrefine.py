"""Real failures whose cause is published: MMRefine, by Gio Paik, Geewook Kim and Jinbae Im (arXiv:2506.04688).

Its questions are MathVision's test items. They are shown to teachers, and never become rows of a workspace.
"""

import hashlib
from collections.abc import Iterator
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from ..core.errors import GproError
from ..core.hashing import content_key
from ..core.records import DIAGNOSES, Cause, Picture, Question
from ..data.readers.files import arrow_records, parquet_records
from ..data.readers.hub import load_splits
from .failures import Failure

HUB_ID = "naver-ai/mmrefine"
CREDIT = "MMRefine's cases and causes are by Gio Paik, Geewook Kim and Jinbae Im (arXiv:2506.04688)."
_COLUMNS = {"question", "answer", "image", "initial_solution", "solution_label", "error_type"}


def mmrefine_failures(path: Path | None) -> list[tuple[Cause, Failure]]:
    """Its wrong responses to questions with an image, from the hub or from a copy.

    Every error type but visual perception counts as reasoning. The causes take turns, so the first few are a fair test.
    """
    by_cause: dict[Cause, dict[str, Failure]] = {cause: {} for cause in DIAGNOSES}
    for record in _records(path):
        if missing := _COLUMNS - record.keys():
            raise GproError(f"{path or HUB_ID} is not MMRefine: it lacks {', '.join(sorted(missing))}.")
        image = record["image"]["bytes"] if isinstance(record["image"], dict) else None
        if image and record["solution_label"] == "incorrect" and record["error_type"]:
            cause = Cause.PERCEPTION if "perception" in record["error_type"].lower() else Cause.REASONING
            failure = _failure(record, image)
            by_cause[cause][failure.question.sample_id] = failure
    if not all(by_cause.values()):
        raise GproError(f"{path or HUB_ID} holds no wrong responses with images for one of the two causes.")
    shuffled = ([(cause, each[name]) for name in sorted(each)] for cause, each in by_cause.items())
    return list(filter(None, chain.from_iterable(zip_longest(*shuffled))))


def _failure(record: dict[str, Any], image: bytes) -> Failure:
    response = record["initial_solution"]
    # Several responses answer each question, and each needs a sample id of its own.
    picture = Picture(content_key(hashlib.sha256(image).hexdigest(), response), lambda: image)
    return Failure(Question(record["question"], (str(record["answer"]),), pictures=(picture,)), response)


def _records(path: Path | None) -> Iterator[dict[str, Any]]:
    if path is None:
        for table in load_splits(HUB_ID, None)["test"].with_format("arrow").iter(256):
            yield from arrow_records(table)
        return
    files = sorted(path.rglob("*.parquet")) if path.is_dir() else [path]
    if not files or not files[0].is_file():
        raise GproError(f"There is no Parquet file at {path}. Give MMRefine_test.parquet, or a folder that holds it.")
    for file in files:
        yield from parquet_records(file)
