"""The questions that a model is evaluated on: a benchmark, a file, or rows of the workspace."""

import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from ..core.console import Progress
from ..core.errors import GproError, RowError, UsageError
from ..core.hashing import content_key
from ..core.layout import Layout, PathLike
from ..core.records import Picture, Question
from ..data.graders import read_grader
from ..data.images.inspection import perceptual_hash
from ..data.images.pixels import decode_image, pixel_digest
from ..data.readers.fields import Columns
from ..data.readers.files import READERS
from ..data.readers.locations import locate_image_root, locate_own_data, open_own_data
from ..data.readers.rows import checked
from ..store.database import Store
from ..store.sources import QuestionMaker, SourceRecord, known_sources
from .rules import Key, Rule, by_grader

T = TypeVar("T")
ReadImage = Callable[[], bytes]


@dataclass(frozen=True)
class Item:
    """Items of one `group` rise and fall together. If it has `variants`, they are one problem's."""

    id: str
    question: Question
    key: Key
    group: str
    phashes: tuple[str, ...] = ()
    category: str | None = None
    variants: int | None = None


@dataclass(frozen=True)
class EvalSet:
    """With no `rule`, a judge model scores it."""

    name: str
    items: list[Item]
    rule: Rule | None = by_grader
    notes: list[str] = field(default_factory=list)
    is_benchmark: bool = False


@dataclass(frozen=True)
class Draft:
    """An item whose images have not been opened yet."""

    id: str
    text: str
    key: Key
    images: tuple[ReadImage, ...]
    shown_choices: tuple[str, ...] = ()
    category: str | None = None
    problem: str | None = None  # What it is a variant of.


def fair_sample(items: Sequence[T], limit: int | None, name: Callable[[T], str]) -> list[T]:
    """A random sample that a larger limit extends. Items of one name come together."""
    if limit is None:
        return list(items)
    places = sorted(range(len(items)), key=lambda place: content_key(name(items[place])))
    return [items[place] for place in sorted(places[:limit])]


def open_drafts(drafts: Sequence[Draft], limit: int | None, label: str) -> list[Item | RowError]:
    variants = Counter(draft.problem for draft in drafts)

    def opened(draft: Draft) -> Item | RowError:
        try:
            images = [decode_image(read()) for read in draft.images]
        except RowError as error:
            return RowError(error.reason, f"item {draft.id}: {error.detail}")
        pictures = tuple(Picture(pixel_digest(image), read) for image, read in zip(images, draft.images, strict=True))
        question = Question(draft.text, draft.key.answers, draft.shown_choices, pictures)
        group = draft.problem or (pictures[0].digest if pictures else question.input_id)
        count = variants[draft.problem] if draft.problem else None
        return Item(draft.id, question, draft.key, group, tuple(map(perceptual_hash, images)), draft.category, count)

    chosen, items = fair_sample(drafts, limit, lambda draft: draft.problem or draft.id), []
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool, Progress(f"Reading {label}", len(chosen)) as progress:
        for item in pool.map(opened, chosen):
            items.append(item)
            progress.advance()
    return items


def own_eval_set(
    location: str,
    columns: Mapping[str, str],
    limit: int | None,
    layout: Layout,
    *,
    image_root: PathLike | None = None,
    grader: str | None = None,
) -> EvalSet:
    """Read as `mine` would read it, but never added to the workspace's rows."""
    if not (found := locate_own_data(location)):
        raise UsageError(f"No data at {location}. Give --data a hub id, or a file of type {', '.join(READERS)}.")
    known = (record for record in known_sources(layout).values() if record.location == found[1])
    remembered = next(known, SourceRecord(location, *found))
    root = remembered.image_root if image_root is None else locate_image_root(image_root)
    grader = remembered.grader if grader is None else grader
    chosen = read_grader(grader)
    source = open_own_data(*found, Columns({**remembered.columns, **columns}, keep_sentences=bool(grader)), root)
    path = Path(location).expanduser()
    drafts, rejected = [], []
    layouts: dict[str, None] = {}
    for position, row in map(partial(checked, own_grader=bool(grader)), source.rows()):
        if isinstance(row, RowError):
            rejected.append(row)
            continue
        layouts |= dict.fromkeys(row.layouts)
        key, images = Key(row.answers, row.choices), tuple(partial(source.read_image, image) for image in row.images)
        drafts.append(Draft(row.id or str(position), row.question, key, images, row.choices, row.category))
    opened = open_drafts(drafts, limit, path.name)
    rejected += [item for item in opened if isinstance(item, RowError)]
    counts = ", ".join(f"{count} {reason}" for reason, count in Counter(e.reason for e in rejected).items())
    items = [replace(item, question=replace(item.question, grader=chosen)) for item in opened if isinstance(item, Item)]
    if not items:
        why = f"{counts}; first {rejected[0].detail or rejected[0].reason}" if rejected else "it is empty"
        advice = " Give the images' folder with --image-root." if "missing image" in counts else ""
        raise GproError(f"No row of {location} can be asked ({why}).{advice}")
    notes = [f"Read as {', '.join(layouts)}."] if layouts else []
    name = f"{path.absolute().parent.name}/{path.name}" if path.exists() else location
    return EvalSet(name, items, notes=[*notes, f"Rows left out: {counts}."] if rejected else notes)


def workspace_eval_set(store: Store, name: str, sample_ids: Sequence[str] | None, limit: int | None) -> EvalSet:
    """The samples named, or else those that are held out."""
    condition, given = ("held_out", []) if sample_ids is None else ("list_contains(?, sample_id)", [sample_ids])
    rows = store.rows(f"FROM samples WHERE {condition} ORDER BY group_id, sample_id", given)
    make_question, items = QuestionMaker(store), []
    for row in fair_sample(rows, limit, lambda row: row["sample_id"]):
        question, phashes = make_question(row), tuple(image["phash"] for image in row["images"])
        key = Key(question.answers, question.choices)
        items.append(Item(row["id"] or row["sample_id"], question, key, row["group_id"], phashes, row["category"]))
    return EvalSet(name, items)
