"""The ways in which other trainers and benchmarks lay out a row. To add one, write a function and list it in LAYOUTS.

A function gets the fields that have a column of their own, and all the cells by folded column name. It returns the
fields of each question in the row, or nothing if the row is not of its layout after all.
"""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from string import ascii_lowercase, ascii_uppercase
from typing import Any

from ...core.errors import RowError
from ...core.records import IMAGE_MARKER
from ..options import split_options
from .cells import as_choices, as_images, as_list, as_note, as_text, is_filled
from .conversations import exchanges_in
from .golds import accepted_answers, stated_answer, working_in
from .rows import picks_an_option

Fields = dict[str, Any]
Cells = Mapping[str, Any]

NUMBERED_COLUMN = re.compile(r"image[ _-]?(\d+)")
NUMBERED_MARKER = re.compile(r"<image[ _-]?(\d+)>")
_OPTION_PREFIXES = ("", "option_", "option ", "option", "choice_", "choice ")
# LLaVA's and verl's stock requests for a form of answer, which would contradict the student's prompt.
_STOCK_INSTRUCTION = re.compile(
    r"Answer with the option's letter from the given choices directly\."
    r"|Answer the question using a single word or phrase\."
    r"|You FIRST think about the reasoning process as an internal monologue.{0,200}?\\boxed\{\}\."
)


@dataclass(frozen=True)
class RowLayout:
    """It is tried on rows that have a column named as in `sign`, and no cell for the first field in `supplies`."""

    name: str
    sign: re.Pattern[str]
    supplies: tuple[str, ...]
    read: Callable[[Fields, Cells], list[Fields]]
    fits: Callable[[Cells], bool] = lambda cells: True  # For a column whose name alone does not show the layout.


def _option_columns(fields: Fields, cells: Cells) -> list[Fields]:
    prefix = next(prefix for prefix in _OPTION_PREFIXES if f"{prefix}b" in cells)
    names = takewhile(cells.__contains__, (prefix + letter for letter in ascii_lowercase))
    texts = zip(ascii_uppercase, (as_text(cells[name], "choices") for name in names), strict=False)
    options = {letter: text for letter, text in texts if text}
    gold, choices = _gold(fields["answer"]), tuple(options.values())
    is_index = gold.isdecimal() and int(gold[:3]) <= len(choices) and not any(map(str.isdecimal, choices))
    if len(choices) < 2 or not (is_index or picks_an_option(gold, choices)):  # Then they hold something else.
        return []
    letters = dict(zip(options, ascii_uppercase, strict=False))
    if any(old != new for old, new in letters.items()) and re.fullmatch(r"[A-Z(), ]+", gold) and gold not in choices:
        if not set(re.findall("[A-Z]", gold)) <= set(letters):
            raise RowError("answer is not an option", f"the column of {gold} is empty")
        fields = fields | {"answer": re.sub("[A-Z]", lambda old: letters[old[0]], gold)}  # The gap has closed.
    return [fields | {"choices": choices}]


def _numbered_images(fields: Fields, cells: Cells) -> list[Fields]:
    columns = ((NUMBERED_COLUMN.fullmatch(name), cell) for name, cell in cells.items())
    images = {int(column[1]): cell for column, cell in columns if column and is_filled(cell)}
    texts = [as_text(fields["question"], "question"), *as_choices(fields["choices"])]
    hint = as_note(fields["hint"]) or ""
    named = [int(number) for text in texts for number in NUMBERED_MARKER.findall(text)]
    if absent := {*named, *map(int, NUMBERED_MARKER.findall(hint))} - set(images):
        raise RowError("missing image", f"the text names image {min(absent)}, whose cell is empty")
    # A marker places one image once. Otherwise the images go first, in order, and the text says which is meant.
    in_place = sorted(named) == sorted(images)
    order = named if in_place else sorted(images)

    def mention(marker: re.Match[str]) -> str:
        return f"image {order.index(int(marker[1])) + 1}"

    question, *choices = (NUMBERED_MARKER.sub(IMAGE_MARKER if in_place else mention, text) for text in texts)
    shown = [image for number in order for image in as_images(images[number])]
    return [
        fields | {"question": question, "choices": choices, "image": shown, "hint": NUMBERED_MARKER.sub(mention, hint)}
    ]


def _verl(fields: Fields, cells: Cells) -> list[Fields]:
    reward, extra = _mapping(cells["reward_model"]), _mapping(cells.get("extra_info"))
    fields = fields | {"category": fields["category"] or cells.get("data_source")}
    if not is_filled(fields["answer"]):
        fields["answer"] = reward.get("ground_truth")
    if {"sample_id", "question", "choices"} <= extra.keys():  # Our own export, whose prompt has an instruction added.
        return [fields | {name: extra.get(name) for name in ("question", "choices", "also_accepted")}]
    return _prompt(fields, cells) or [_posed(fields, as_text(cells.get("prompt"), "question"))]


def _has_turns(cells: Cells) -> bool:
    prompt = cells.get("prompt")
    return isinstance(prompt, list) or (isinstance(prompt, str) and bool(re.match(r"\s*\[\s*\{", prompt)))


def _prompt(fields: Fields, cells: Cells) -> list[Fields]:
    return _questions_in(cells["prompt"], fields) if _has_turns(cells) else []


def _conversations(fields: Fields, cells: Cells) -> list[Fields]:
    return _questions_in(cells.get("conversations") or cells.get("conversation"), fields)


def _messages(fields: Fields, cells: Cells) -> list[Fields]:
    return _questions_in(cells["messages"], fields)


def _problem(fields: Fields, cells: Cells) -> list[Fields]:
    text = as_text(cells["problem"], "question")
    return [_posed(_with_gold(fields, ""), text)] if text else []


def _questions_in(conversation: Any, fields: Fields) -> list[Fields]:
    if not is_filled(conversation):
        return []
    *earlier, last = exchanges_in(conversation, as_images(fields["image"]))
    # The row's own answer, options and notes are about its last question.
    shared = dict.fromkeys(fields) | {name: fields[name] for name in ("id", "category", "description")}
    return [
        _posed(_with_gold(own, exchange.reply) | {"image": exchange.images}, exchange.question)
        for own, exchange in [*((shared, exchange) for exchange in earlier), (fields, last)]
    ]


def _with_gold(fields: Fields, reply: str) -> Fields:
    """The gold is in the answer's column, or else in the assistant's reply, or else in the solution."""
    if is_filled(fields["answer"]):
        return fields | {"solution": fields["solution"] or working_in(reply)}
    if reply:  # In a list, so that a reply that is itself a list stays one answer.
        return fields | {"answer": [reply]}
    return fields | {"answer": fields["solution"], "solution": None}


def _posed(fields: Fields, text: str) -> Fields:
    """From text that was a trainer's whole prompt, with image markers and options."""
    count, text = len(as_images(fields["image"])), _STOCK_INSTRUCTION.sub("", text).strip()
    if text.count(IMAGE_MARKER) > count:
        raise RowError("missing image", f"{text.count(IMAGE_MARKER)} {IMAGE_MARKER} markers, but {count} images")
    pieces = text.split(IMAGE_MARKER)
    if len(pieces) <= count or not any(map(str.strip, pieces[:-1])) or not any(map(str.strip, pieces[1:])):
        text = "".join(pieces).strip()  # The images go first.
    if not is_filled(fields["choices"]):
        question, choices = split_options(text, _gold(fields["answer"]))
        if question and choices and "\n" not in choices[-1]:  # A further line may be no part of the last option.
            return fields | {"question": question, "choices": choices}
    return fields | {"question": text}


def _gold(cell: Any) -> str:
    return stated_answer(next(iter(accepted_answers(cell)), ""))


def _mapping(cell: Any) -> dict[str, Any]:
    if isinstance(cell, str):
        with suppress(RowError):
            cell = next(iter(as_list(f"[{cell}]", "cell")), None)
    return cell if isinstance(cell, dict) else {}


_WHOLE_ROW = ("question", "answer", "image")
# In the order in which they are applied. One row may have several.
LAYOUTS = (
    RowLayout("verl", re.compile("reward_model"), _WHOLE_ROW, _verl),
    RowLayout("LLaVA conversations", re.compile("conversations?"), _WHOLE_ROW, _conversations),
    RowLayout("chat messages", re.compile("messages"), _WHOLE_ROW, _messages),
    RowLayout("TRL prompts", re.compile("prompt"), _WHOLE_ROW, _prompt, _has_turns),
    RowLayout("EasyR1 problems", re.compile("problem"), ("question", "answer"), _problem),
    RowLayout("option columns", re.compile(f"(?:{'|'.join(_OPTION_PREFIXES)})b"), ("choices",), _option_columns),
    RowLayout("numbered images", NUMBERED_COLUMN, ("image",), _numbered_images),
)
