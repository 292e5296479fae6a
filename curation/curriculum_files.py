"""Writing a curriculum folder."""

import math
import shutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ..core.errors import GproError, RowError
from ..core.files import atomic_write
from ..core.iterables import batched
from ..core.progress import Progress
from ..core.records import Kind, Question
from ..data.curriculum_folder import CARD_FILE, MANIFEST_FILE, ROWS_PER_GROUP, SCHEMA, Manifest, read_manifest
from ..models.bases import public_name
from ..prompts.templates import render
from .exports import DECODED_IMAGES, EXPORTS, Row
from .targets import Target

ROWS_PER_SHARD = 4096
# The two constants tell EasyR1 how to call it.
_REWARD_FILE = """from gpro_data.curation.export_rewards import {} as compute_score

REWARD_NAME = "gpro-data"
REWARD_TYPE = "batch"
"""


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
    targets: list[Target]

    def columns(self) -> dict[str, Any]:
        """All but the images."""
        return {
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
            "image_digests": [picture.digest for picture in self.question.pictures],
            "image_phashes": self.phashes,
        }

    def row(self) -> Row:
        return self.columns() | {"images": [{"bytes": picture.read()} for picture in self.question.pictures]}


def shard_names(split: str, rows: int) -> list[str]:
    count = math.ceil(rows / ROWS_PER_SHARD)
    return [f"data/{split}-{number:05d}-of-{count:05d}.parquet" for number in range(count)]


def export_names(format: str, splits: Iterable[str]) -> list[str]:
    return [f"exports/{format}/{name}" for name in (*(f"{split}.parquet" for split in splits), "reward.py")]


def write_curriculum(folder: Path, manifest: Manifest, splits: Mapping[str, Sequence[Entry]]) -> None:
    """An earlier curriculum in `folder` is replaced, but only once the new one is whole."""
    _check_replaceable(folder)
    total = sum(map(len, splits.values())) * (1 + len(manifest.exports))
    with atomic_write(folder) as draft, Progress("Writing", total) as progress:
        for split, entries in splits.items():
            for name, shard in zip(manifest.files[split], batched(entries, ROWS_PER_SHARD), strict=True):
                _write_rows(draft / name, SCHEMA.with_metadata(DECODED_IMAGES), map(Entry.row, shard), progress)
        for format, (*names, reward_file) in manifest.exports.items():
            export = EXPORTS[format]
            for name, (split, entries) in zip(names, splits.items(), strict=True):
                rows = (
                    export.row(entry.question, manifest.ask, entry.columns() | {"split": split, "index": index})
                    for index, entry in enumerate(entries)
                )
                _write_rows(draft / name, export.schema, rows, progress)
            (draft / reward_file).write_text(_REWARD_FILE.format(export.reward), encoding="utf-8")
        (draft / CARD_FILE).write_bytes(_card(manifest))
        (draft / MANIFEST_FILE).write_text(manifest.model_dump_json(indent=2) + "\n", encoding="utf-8")
        if folder.exists():
            _check_replaceable(folder)
            shutil.rmtree(folder)


def _card(manifest: Manifest) -> bytes:
    template = files(__package__).joinpath("data_card.jinja").read_text(encoding="utf-8")
    return f"{render(template, manifest=manifest, model=public_name(manifest.model))}\n".encode()


def _write_rows(path: Path, schema: pa.Schema, rows: Iterable[Row], progress: Progress) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with pq.ParquetWriter(path, schema, compression="zstd") as writer:
            for group in batched(rows, ROWS_PER_GROUP):
                writer.write_table(pa.Table.from_pylist(group, schema))
                progress.advance(len(group))
    except RowError as error:
        raise GproError(
            f"An image cannot be read. Run `gpro-data ingest --data` with the data's present place, then build "
            f"again ({error})"
        ) from error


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
