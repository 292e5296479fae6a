"""Writing a curriculum folder."""

import json
import math
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ..core.errors import GproError, RowError
from ..core.files import atomic_write
from ..core.iterables import batched
from ..core.progress import Progress
from ..core.records import Kind, Question
from ..data.curriculum_folder import MANIFEST_FILE, ROWS_PER_GROUP, SCHEMA, Manifest, read_manifest
from .targets import Target

ROWS_PER_SHARD = 4096
# Tells the datasets library to decode this column as images.
_FEATURES = {"info": {"features": {"images": {"_type": "List", "feature": {"_type": "Image"}}}}}


@dataclass(frozen=True)
class Entry:
    question: Question
    source: str
    category: str | None
    kind: Kind
    pass_rate: float | None
    teacher: str | None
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
        }

    def images(self) -> list[dict[str, bytes]]:
        try:
            return [{"bytes": picture.read()} for picture in self.question.pictures]
        except RowError as error:
            raise GproError(
                f"An image of {self.source} cannot be read. Run `gpro-data ingest --data` with the data's "
                f"present place, then build again ({error})"
            ) from error


def shard_names(split: str, rows: int) -> list[str]:
    count = math.ceil(rows / ROWS_PER_SHARD)
    return [f"data/{split}-{number:05d}-of-{count:05d}.parquet" for number in range(count)]


def write_curriculum(folder: Path, manifest: Manifest, splits: Mapping[str, Sequence[Entry]]) -> None:
    """An earlier curriculum in `folder` is replaced, but only once the new one is whole."""
    _check_replaceable(folder)
    schema = SCHEMA.with_metadata({"huggingface": json.dumps(_FEATURES)})
    with atomic_write(folder) as draft, Progress("Writing", sum(map(len, splits.values()))) as progress:
        (draft / "data").mkdir(parents=True)
        for split, entries in splits.items():
            for name, shard in zip(manifest.files[split], batched(entries, ROWS_PER_SHARD), strict=True):
                with pq.ParquetWriter(draft / name, schema, compression="zstd") as writer:
                    for group in batched(shard, ROWS_PER_GROUP):
                        rows = [entry.columns() | {"images": entry.images()} for entry in group]
                        writer.write_table(pa.Table.from_pylist(rows, schema))
                        progress.advance(len(group))
        (draft / MANIFEST_FILE).write_text(manifest.model_dump_json(indent=2) + "\n", encoding="utf-8")
        if folder.exists():
            _check_replaceable(folder)
            shutil.rmtree(folder)


def _check_replaceable(folder: Path) -> None:
    ours = {MANIFEST_FILE}
    if (folder / MANIFEST_FILE).is_file():
        ours.update(name for names in read_manifest(folder).files.values() for name in names)
    others = (
        path for path in folder.rglob("*") if not path.is_dir() and path.relative_to(folder).as_posix() not in ours
    )
    if folder.is_file() or next(others, None):
        raise GproError(f"{folder} holds files that are not a curriculum's. Give --out a new or empty folder.")
    if folder == Path.cwd():
        raise GproError("A curriculum needs a folder of its own. Give --out a new one.")
