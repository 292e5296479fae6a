"""A curriculum's rows as other trainers read them.

Each export is a Parquet file a split, with the images as the student saw them.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from string import ascii_uppercase
from typing import Any

import pyarrow as pa

from ..core.records import Message, Picture, Question
from ..core.settings import AskSettings
from ..data.images import image_to_send
from ..grading import grade
from ..prompts.templates import builtin_template, student_message

Row = dict[str, Any]

_TEXTS = pa.list_(pa.string())
_CHAT = pa.list_(pa.struct([("role", pa.string()), ("content", pa.string())]))
_FILES = pa.list_(pa.struct([("bytes", pa.binary())]))
_FOR_GRADING = [("question", pa.string()), ("choices", _TEXTS), ("also_accepted", _TEXTS)]
# Tells the datasets library to decode this column as images.
DECODED_IMAGES = {
    "huggingface": json.dumps({"info": {"features": {"images": {"_type": "List", "feature": {"_type": "Image"}}}}})
}
_MEDIA_TAG = re.compile(r"<(image|video)>")


@dataclass(frozen=True)
class Export:
    """`row` gets the question, how it was asked, and the row's own columns with `split` and `index`."""

    schema: pa.Schema
    row: Callable[[Question, AskSettings, Row], Row]
    reward: str  # The function of `export_rewards.py` that grades it.


def _text(message: Message, marker: Callable[[], str]) -> str:
    """One marker for each image, and no tag in the data's own text that a trainer would take for another."""
    return "".join(marker() if isinstance(p, Picture) else _MEDIA_TAG.sub(r"[\1]", p) for p in message.parts())


def _images(question: Question, ask: AskSettings) -> list[Row]:
    return [{"bytes": image_to_send(picture, ask.image_fit)[1]} for picture in question.pictures]


def _for_grading(question: Question) -> Row:
    return {"question": question.text, "choices": question.choices, "also_accepted": question.answers[1:]}


def _trl_row(question: Question, ask: AskSettings, about: Row) -> Row:
    """TRL puts the images first by itself, so the text can only mention those that stood inside it."""
    message, numbers = student_message(ask.prompt, question), count(1)
    inside = any(isinstance(part, Picture) for part in message.parts()[len(message.pictures) :])
    text = _text(message, lambda: f"[image {next(numbers)}]" if inside else "")
    row = {"prompt": [{"role": "user", "content": text}], "images": _images(question, ask)}
    return about | _for_grading(question) | row | {"answer": question.answers[0]}


def _verl_row(question: Question, ask: AskSettings, about: Row) -> Row:
    return {
        "data_source": about["source"],
        "prompt": [{"role": "user", "content": _text(student_message(ask.prompt, question), lambda: "<image>")}],
        "images": _images(question, ask),
        "ability": about["kind"],
        "reward_model": {"style": "rule", "ground_truth": question.answers[0]},
        "extra_info": about | _for_grading(question),
    }


def _easyr1_row(question: Question, ask: AskSettings, about: Row) -> Row:
    """EasyR1 adds an instruction of its own, and shows its reward only the gold: for options, that is the letter."""
    letters = ascii_uppercase[: len(question.choices)]
    right = (each for each in letters if grade(f"\\boxed{{{each}}}", question.answers, choices=question.choices))
    return {
        "problem": _text(student_message(builtin_template("plain"), question), lambda: "<image>"),
        "answer": next(right, question.answers[0]),
        "images": _images(question, ask),
    }


EXPORTS = {
    "trl": Export(
        pa.schema(
            [
                ("prompt", _CHAT),
                ("images", pa.list_(pa.struct([("bytes", pa.binary()), ("path", pa.string())]))),
                *((name, pa.string()) for name in ("answer", "sample_id", "source", "kind")),
                *_FOR_GRADING,
            ],
            DECODED_IMAGES,
        ),
        _trl_row,
        "trl_reward",
    ),
    "verl": Export(
        pa.schema(
            [
                ("data_source", pa.string()),
                ("prompt", _CHAT),
                ("images", _FILES),
                ("ability", pa.string()),
                ("reward_model", pa.struct([("style", pa.string()), ("ground_truth", pa.string())])),
                (
                    "extra_info",
                    pa.struct(
                        [("index", pa.int64()), ("split", pa.string()), ("sample_id", pa.string()), *_FOR_GRADING]
                    ),
                ),
            ]
        ),
        _verl_row,
        "verl_reward",
    ),
    "easyr1": Export(
        pa.schema([("problem", pa.string()), ("answer", pa.string()), ("images", _FILES)]), _easyr1_row, "easyr1_reward"
    ),
}
