"""From a record with the user's own column names and cell types to its rows."""

import difflib
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from ...core.errors import GproError, RowError, UsageError
from ...core.records import IMAGE_MARKER, Fact
from ..options import without_labels, without_listed_options
from .cells import as_choices, as_images, as_list, as_note, as_text, fold, is_filled
from .golds import accepted_answers, stated_answer, without_sentence, working_in
from .layouts import LAYOUTS, NUMBERED_COLUMN, NUMBERED_MARKER, Cells, Fields, RowLayout
from .rows import DataRow

REQUIRED = ("question", "answer", "image")
FIELDS = (*REQUIRED, "id", "choices", "hint", "also_accepted", "category", "solution", "description", "facts")
# The first name whose cell is filled wins. Hub data sets often keep a dead path in `image`.
_USUAL_NAMES = {
    "image": ("decoded_image", "image", "images", "image_path"),
    "choices": ("choices", "options"),
    "answer": ("answer", "answers"),
}
_IMAGE_COLUMN = re.compile("image|img|picture|photo|figure")
_IMAGE_FILE = re.compile(r"(?i)\A(?:data:image/|iVBORw0KGg|/9j/)|\.(?:png|jpe?g|webp|gif|bmp|tiff?|avif)\Z")
_LEADING_MARKERS = re.compile(rf"(?:{IMAGE_MARKER}\s*)*")


class Columns:
    """Which column holds each field. An empty name means that the data has no such column.

    With `keep_sentences`, a gold that is a sentence is not cut to its short answer.
    """

    def __init__(self, renamed: Mapping[str, str], *, keep_sentences: bool = False) -> None:
        for field in renamed:
            if field not in FIELDS:
                raise UsageError(f"--column has no field {field!r}. The fields are {', '.join(FIELDS)}.")
        self._renamed, self._keep_sentences = dict(renamed), keep_sentences
        self._names = {
            field: (fold(renamed[field]),) if field in renamed else _USUAL_NAMES.get(field, (field,))
            for field in FIELDS
            if renamed.get(field) != ""
        }
        self._plan = lru_cache(maxsize=256)(self._plan_for)

    def found_in(self, header: Iterable[object]) -> int:
        """How many fields these cells name; the header is the line that names the most."""
        _, names, layouts = self._plan_for(tuple(header))
        return len({*names, *(layout.supplies[0] for layout in layouts)})

    def holds_images(self, name: object) -> bool:
        numbered = "image" not in self._renamed and NUMBERED_COLUMN.fullmatch(fold(name))
        return bool(numbered) or fold(name) in self._names.get("image", ())

    def fit(self, header: Iterable[object]) -> bool:
        try:
            self.check(header, "")
        except GproError:
            return False
        return True

    def check(self, header: Iterable[object], where: str) -> None:
        shown = [str(name) for name in header if name not in (None, "")]
        folded, present, layouts = self._plan_for(tuple(shown))
        if isinstance(header, Mapping):  # A record, whose cells say more than their names.
            layouts = [layout for layout in layouts if layout.fits({fold(name): cell for name, cell in header.items()})]
        # A layout brings its other fields only where it also brings its first.
        supplied = {field for layout in layouts if layout.supplies[0] not in present for field in layout.supplies}
        for field, names in self._names.items():
            if any(folded.count(name) > 1 for name in names):
                raise GproError(f"{where} has two columns for the {field}. Rename one of them.")
            if field not in present and (field in self._renamed or (field in REQUIRED and field not in supplied)):
                close = difflib.get_close_matches(self._renamed.get(field, field), shown, n=1)
                text_only = ", or --column image= if there are no images" if field == "image" else ""
                raise GproError(
                    f"{where} has no column {self._renamed.get(field, field)!r}; it has "
                    f"{', '.join(shown[:20])[:300] or 'none'}. "
                    f"Give --column {field}={close[0] if close else 'COLUMN'}{text_only}."
                )

    def row(self, record: Mapping[str, Any]) -> DataRow:
        """From the fields' own columns alone."""
        return self._finished(self._fields(record)[0], ())

    def rows(self, record: Mapping[str, Any]) -> list[DataRow | RowError]:
        """Each question of a record in any layout, or why it cannot be read."""
        fields, cells, layouts = self._fields(record)
        questions, recognised = [fields], []
        try:
            for layout in layouts:
                if len(questions) > 1 or is_filled(questions[0][layout.supplies[0]]):
                    continue
                if found := layout.read(questions[0], cells):
                    questions = found
                    recognised.append(layout.name)
        except RowError as error:
            return [error]
        return [self._whole(question, cells, tuple(recognised)) for question in questions]

    def _plan_for(self, header: tuple[object, ...]) -> tuple[list[str], dict[str, list[str]], list[RowLayout]]:
        """The folded names, those of them that each field may be in, and the layouts worth trying."""
        folded = list(map(fold, header))
        names = {field: [name for name in usual if name in folded] for field, usual in self._names.items()}
        layouts = [
            layout
            for layout in LAYOUTS
            if layout.supplies[0] not in self._renamed and any(map(layout.sign.fullmatch, folded))
        ]
        return folded, {field: found for field, found in names.items() if found}, layouts

    def _fields(self, record: Mapping[str, Any]) -> tuple[Fields, Cells, list[RowLayout]]:
        folded, names, layouts = self._plan(tuple(record))
        cells, fields = dict(zip(folded, record.values(), strict=True)), dict.fromkeys(FIELDS)
        for field, (first, *others) in names.items():
            fields[field] = cells[first]
            if others and not is_filled(cells[first]):
                fields[field] = next(filter(is_filled, map(cells.get, others)), cells[first])
        return fields, cells, layouts

    def _whole(self, fields: Fields, cells: Cells, layouts: tuple[str, ...]) -> DataRow | RowError:
        try:
            row = self._finished(fields, layouts, always_hint="index" in cells and "b" in cells)
            if "image" in self._names:
                self._check_images(row, cells)
            elif row.images:
                raise RowError("unreadable image", "the row holds images, so do not give an empty --column image=")
        except RowError as error:
            return error
        return row

    def _finished(self, fields: Fields, layouts: tuple[str, ...], *, always_hint: bool = False) -> DataRow:
        question, listed = as_text(fields["question"], "question"), as_choices(fields["choices"])
        choices = without_labels(listed)
        question = without_listed_options(question, choices)
        written = accepted_answers(fields["answer"]) if "answer" in self._names else []
        answers = [self._gold(answer, question, listed, choices) for answer in written]
        answers += [as_text(answer, "answer") for answer in as_list(fields["also_accepted"], "answer")]
        # In benchmarks with options, the hint is the question's context. Elsewhere it may give the answer away.
        if (choices or always_hint or "hint" in self._renamed) and question and (hint := as_note(fields["hint"])):
            question = _LEADING_MARKERS.sub(lambda markers: f"{markers[0]}Hint: {hint}\n", question, count=1)
        working = working_in(written[0]) if written and written[0] != answers[0] else None
        return DataRow(
            question=question,
            answers=tuple(dict.fromkeys(filter(None, answers))),
            images=as_images(fields["image"]),
            choices=choices,
            id=as_note(fields["id"]),
            category=as_note(fields["category"]),
            solution=as_note(fields["solution"]) or working,
            description=as_note(fields["description"]),
            facts=tuple(map(_fact, as_list(fields["facts"], "facts"))),
            layouts=layouts,
        )

    def _gold(self, answer: str, question: str, listed: tuple[str, ...], choices: tuple[str, ...]) -> str:
        if answer.isalnum() and answer.isascii():
            return answer
        if answer not in listed:
            answer = stated_answer(answer)
        if answer in listed:
            return choices[listed.index(answer)]
        return answer if self._keep_sentences else without_sentence(answer, question, choices)

    def _check_images(self, row: DataRow, cells: Cells) -> None:
        """A row that names an image is never asked without it."""
        text = "\n".join((row.question, *row.choices))
        named = set(NUMBERED_MARKER.findall(text))
        if row.images:
            if len(named) > len(row.images) and any(map(NUMBERED_COLUMN.fullmatch, cells)):
                raise RowError("missing image", f"the text names {len(named)} images; leave out --column image")
            return
        if named or IMAGE_MARKER in text:
            raise RowError("missing image", "the text has an image marker, but the row has no image")
        has_column = any(map(self.holds_images, cells))
        for name, cell in cells.items():
            if (not has_column or _IMAGE_COLUMN.search(name)) and name not in FIELDS and _is_an_image(cell):
                raise RowError("missing image", f"the column {name} seems to hold it; give --column image={name}")


def _is_an_image(cell: Any) -> bool:
    if isinstance(cell, list | dict):
        return any(map(_is_an_image, cell.values() if isinstance(cell, dict) else cell))
    return isinstance(cell, bytes) or (isinstance(cell, str) and bool(_IMAGE_FILE.search(cell)))


def _fact(value: Any) -> Fact:
    if isinstance(value, dict):
        fact = Fact(as_text(value.get("question"), "facts"), as_text(value.get("answer"), "facts"))
        if all(fact):
            return fact
    raise RowError("unreadable facts", 'each must be {"question": ..., "answer": ...}')
