"""Writing a curriculum folder."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ...core.console import Progress
from ...core.errors import GproError
from ...core.files import atomic_remove, atomic_write
from ...core.iterables import batched
from ...core.records import Grader, Kind, Question
from ...core.settings import AskSettings
from ...data.curriculum_folder import (
    CARD_FILE,
    MANIFEST_FILE,
    ROWS_PER_GROUP,
    SCHEMA,
    HeldResponse,
    Manifest,
    read_manifest,
)
from ...data.images.pixels import image_to_share
from ...models.checkpoint import public_name
from ...prompts.templates import render
from .exports import DECODED_IMAGES, EXPORTS, Export, Row, most_prompt_tokens
from .reward_file import reward_file
from .targets import LookUp, Target

ROWS_PER_SHARD = 4096


@dataclass(frozen=True)
class Entry:
    question: Question
    source: str
    category: str | None
    kind: Kind
    pass_rate: float | None
    teacher: str | None
    teacher_key: str | None
    phashes: list[str]
    targets: Sequence[Target] = ()
    look_ups: Sequence[LookUp] = ()
    held: HeldResponse | None = None

    @property
    def origin(self) -> str:
        return "held" if self.held else self.targets[0].origin if self.targets else "none"

    def columns(self) -> dict[str, Any]:
        """All but the images."""
        key = self.question.grader.key
        return ({"grader": key} if key else {}) | {
            "sample_id": self.question.sample_id,
            "source": self.source,
            "category": self.category,
            "question": self.question.text,
            "choices": self.question.choices,
            "answer": self.question.answers[0],
            "also_accepted": self.question.answers[1:],
            "kind": self.kind.value,
            "pass_rate": self.pass_rate,
            "targets": [target._asdict() for target in self.targets],
            "look_ups": [look_up._asdict() for look_up in self.look_ups],
            "held": self.held and self.held._asdict(),
            "image_digests": [picture.digest for picture in self.question.pictures],
            "image_phashes": self.phashes,
        }

    def row(self) -> Row:
        return self.columns() | {"images": [{"bytes": image_to_share(picture)} for picture in self.question.pictures]}


def graders_of(splits: Mapping[str, Sequence[Entry]]) -> list[Grader]:
    return sorted({entry.question.grader for entries in splits.values() for entry in entries}, key=lambda g: g.key)


def shard_names(split: str, rows: int) -> list[str]:
    count = math.ceil(rows / ROWS_PER_SHARD)
    return [f"data/{split}-{number:05d}-of-{count:05d}.parquet" for number in range(count)]


def export_names(format: str, splits: Iterable[str]) -> list[str]:
    names = [*(f"{split}.parquet" for split in splits), "reward.py", *(["README.md"] if EXPORTS[format].usage else [])]
    return [f"exports/{format}/{name}" for name in names]


def write_curriculum(folder: Path, manifest: Manifest, splits: Mapping[str, Sequence[Entry]]) -> None:
    """An earlier curriculum in `folder` is replaced, but only once the new one is whole."""
    _check_replaceable(folder)
    total = sum(map(len, splits.values())) * (1 + len(manifest.exports))
    with atomic_write(folder) as draft, Progress("Writing", total) as progress:
        for split, entries in splits.items():
            for name, shard in zip(manifest.files[split], batched(entries, ROWS_PER_SHARD), strict=True):
                _write_rows(draft / name, SCHEMA.with_metadata(DECODED_IMAGES), map(Entry.row, shard), progress)
        for format in manifest.exports:
            _write_export(draft / "exports" / format, EXPORTS[format], manifest.ask, splits, progress)
        (draft / CARD_FILE).write_bytes(_card(manifest))
        (draft / MANIFEST_FILE).write_text(manifest.model_dump_json(indent=2) + "\n", encoding="utf-8")
        if folder.exists():
            _check_replaceable(folder)
            atomic_remove(folder)


def _write_export(
    folder: Path, export: Export, ask: AskSettings, splits: Mapping[str, Sequence[Entry]], progress: Progress
) -> None:
    longest = 0

    def rows(split: str) -> Iterator[Row]:
        nonlocal longest
        for index, entry in enumerate(splits[split]):
            row = export.row(entry.question, ask, entry.columns() | {"split": split, "index": index})
            longest = max(longest, most_prompt_tokens(entry.question, ask, row["images"]))
            yield row

    for split in splits:
        _write_rows(folder / f"{split}.parquet", export.schema, rows(split), progress)
    (folder / "reward.py").write_bytes(reward_file(export.reward, graders_of(splits)).encode())
    if export.usage:
        validation = "validation" if "validation" in splits else "train"  # Both trainers insist on a file.
        usage = export.usage.format(validation=validation, prompt=longest, response=ask.max_new_tokens)
        (folder / "README.md").write_bytes(usage.encode())


def _card(manifest: Manifest) -> bytes:
    template = files(__package__).joinpath("data_card.jinja").read_text(encoding="utf-8")
    return f"{render(template, manifest=manifest, model=public_name(manifest.model))}\n".encode()


def _write_rows(path: Path, schema: pa.Schema, rows: Iterable[Row], progress: Progress) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with pq.ParquetWriter(path, schema, compression="zstd") as writer:
        for group in batched(rows, ROWS_PER_GROUP):
            writer.write_table(pa.Table.from_pylist(group, schema))
            progress.advance(len(group))


def _check_replaceable(folder: Path) -> None:
    ours = set()
    if (folder / MANIFEST_FILE).is_file():
        manifest = read_manifest(folder)
        ours = {MANIFEST_FILE}.union(*manifest.files.values(), *manifest.exports.values())
        if (folder / CARD_FILE).is_file() and (folder / CARD_FILE).read_bytes() == _card(manifest):
            ours.add(CARD_FILE)  # An edited one is the user's.
    paths = (path for path in folder.rglob("*") if not path.is_dir() and path.parent.name != "__pycache__")
    if folder.is_file() or any(path.relative_to(folder).as_posix() not in ours for path in paths):
        raise GproError(f"{folder} holds added or edited files, which would be lost. Give --out a new folder.")
    if folder == Path.cwd():
        raise GproError("A curriculum needs a folder of its own. Give --out a new one.")
