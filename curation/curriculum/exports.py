"""A curriculum's rows as other trainers read them.

Each export is a Parquet file a split, with the images as the student saw them.
"""

import io
import json
import math
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import count
from string import ascii_uppercase
from typing import Any

import pyarrow as pa
from PIL import Image

from ...core.errors import UsageError
from ...core.records import Grader, Message, Picture, Question
from ...core.settings import AskSettings
from ...data.graders import function_of
from ...data.images.pixels import image_to_send
from ...grading import grade
from ...prompts.templates import builtin_template, student_message

Row = dict[str, Any]

_TEXTS = pa.list_(pa.string())
_CHAT = pa.list_(pa.struct([("role", pa.string()), ("content", pa.string())]))
_FILES = pa.list_(pa.struct([("bytes", pa.binary())]))
_FOR_GRADING = [("question", pa.string()), ("choices", _TEXTS), ("also_accepted", _TEXTS), ("grader", pa.string())]
# Tells the datasets library to decode this column as images.
DECODED_IMAGES = {
    "huggingface": json.dumps({"info": {"features": {"images": {"_type": "List", "feature": {"_type": "Image"}}}}})
}
_MEDIA_TAG = re.compile(r"<(image|video|audio)>")
_TOKEN_SIDE = 28  # Qwen2.5-VL's, in pixels. Qwen3-VL needs fewer tokens for an image.
_TEMPLATE_TOKENS = 256  # For the chat template, and an instruction that the trainer adds.

_VERL_USAGE = """# Training with verl

Set `EXPORT` to this folder's full path, and add these settings to `python -m verl.trainer.main_ppo`:

```sh
data.train_files="$EXPORT/train.parquet" \\
data.val_files="$EXPORT/{validation}.parquet" \\
data.max_prompt_length={prompt} \\
data.max_response_length={response} \\
reward.custom_reward_function.path="$EXPORT/reward.py" \\
reward.custom_reward_function.name=compute_score
```

verl's own prompt limit of 512 tokens is too short for most images.
This one fits every row with Qwen2.5-VL or Qwen3-VL.
Older versions of verl have `custom_reward_function` without `reward.` before it.
`reward.py` needs only Python 3.11 or later.
"""
_EASYR1_USAGE = """# Training with EasyR1

Set `EXPORT` to this folder's full path, which must hold no `@`, and add these settings to
`python -m verl.trainer.main`:

```sh
data.train_files="$EXPORT/train.parquet" \\
data.val_files="$EXPORT/{validation}.parquet" \\
data.prompt_key=problem \\
data.answer_key=answer \\
data.image_key=images \\
data.max_prompt_length={prompt} \\
data.max_response_length={response} \\
worker.reward.reward_function="$EXPORT/reward.py:compute_score"
```

The prompt limit fits every row with Qwen2.5-VL or Qwen3-VL, unless `data.min_pixels` enlarges the images.
`reward.py` needs only Python 3.11 or later.
"""


@dataclass(frozen=True)
class Export:
    """`row` gets the question, how it was asked, and the row's own columns with `split` and `index`."""

    schema: pa.Schema
    row: Callable[[Question, AskSettings, Row], Row]
    reward: str  # The function of `export_rewards.py` that grades it.
    usage: str = ""  # Its README.md, with places for the validation split and the token limits.


def check_exportable(formats: Collection[str], graders: Collection[Grader]) -> None:
    if "easyr1" not in formats:
        return
    limit = "EasyR1 shows a reward only the response and the gold"
    if len(graders) > 1:
        raise UsageError(f"{limit}, so all rows need the same --grader. Use --format verl or trl.")
    for grader in graders:
        if grader.is_function and function_of(grader).wants - {"extracted"}:
            raise UsageError(f"{limit}, and {grader.name} takes the question or options. Use --format verl or trl.")


def most_prompt_tokens(question: Question, ask: AskSettings, images: Sequence[Row]) -> int:
    """An upper bound that needs no tokenizer, since no token is shorter than a byte."""
    tokens = _TEMPLATE_TOKENS + len(student_message(ask.prompt, question).text.encode())
    for image in images:
        with Image.open(io.BytesIO(image["bytes"])) as header:
            tokens += 2 + math.prod(math.ceil(side / _TOKEN_SIDE) for side in header.size)
    return tokens


def _text(message: Message, marker: Callable[[], str]) -> str:
    """One marker for each image, and no tag in the data's own text that a trainer would take for another."""
    return "".join(marker() if isinstance(p, Picture) else _MEDIA_TAG.sub(r"[\1]", p) for p in message.parts())


def _images(question: Question, ask: AskSettings) -> list[Row]:
    return [{"bytes": image_to_send(picture, ask.image_fit)[1]} for picture in question.pictures]


def _for_grading(question: Question) -> Row:
    return {
        "question": question.text,
        "choices": question.choices,
        "also_accepted": question.answers[1:],
        "grader": question.grader.key,
    }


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
    letters = "" if question.grader.is_function else ascii_uppercase[: len(question.choices)]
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
        _VERL_USAGE,
    ),
    "easyr1": Export(
        pa.schema([("problem", pa.string()), ("answer", pa.string()), ("images", _FILES)]),
        _easyr1_row,
        "easyr1_reward",
        _EASYR1_USAGE,
    ),
}
