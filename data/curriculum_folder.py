"""The curriculum folder: Parquet rows with their images inside, and a manifest. All that training needs."""

import bisect
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from ..core.errors import GproError, first_line
from ..core.layout import Layout
from ..core.model_places import noted_places
from ..core.records import Grader, Kind, Picture, Question
from ..core.settings import AskSettings, StrictModel, read_description

FORMAT_VERSION = 2
MANIFEST_FILE = "manifest.json"
CARD_FILE = "README.md"
# Small groups let the trainer fetch one row's images without reading many others.
ROWS_PER_GROUP = 32

Order = Literal["shuffled", "easy-first", "hard-first"]
TargetStyle = Literal["auto", "whole", "condensed", "answers"]

SCHEMA = pa.schema(
    [
        ("sample_id", pa.string()),
        ("source", pa.string()),
        ("category", pa.string()),
        ("question", pa.string()),
        ("choices", pa.list_(pa.string())),
        ("answer", pa.string()),
        ("also_accepted", pa.list_(pa.string())),
        ("grader", pa.string()),  # Its key. Null for the built-in grader.
        ("kind", pa.string()),
        ("pass_rate", pa.float64()),
        ("targets", pa.list_(pa.struct([("text", pa.string()), ("origin", pa.string())]))),
        ("look_ups", pa.list_(pa.struct([(name, pa.string()) for name in ("question", "answer", "target")]))),
        ("held", pa.struct([("text", pa.string()), ("shortened", pa.string())])),
        ("image_digests", pa.list_(pa.string())),
        ("image_phashes", pa.list_(pa.string())),
        ("images", pa.list_(pa.struct([("bytes", pa.binary()), ("path", pa.string())]))),
    ]
)


class Decontamination(StrictModel):
    """The benchmarks that a source's rows were checked against, and those that they should have been."""

    checked: list[str]
    not_checked: list[str]


class Manifest(StrictModel):
    format_version: int = FORMAT_VERSION
    id: str
    model: str  # A hub id, or a folder's name. Format 1 has the folder's path.
    model_key: str = ""  # For a folder, what its place is noted under.
    ask: AskSettings
    seed: int
    order: Order
    rows: int
    distinct_rows: int
    kinds: dict[str, int]
    sources: dict[str, int]
    teachers: dict[str, int]
    decontamination: dict[str, Decontamination]  # By source.
    notes: list[str]
    files: dict[str, list[str]]  # By split.
    validation_rows: int
    prompt_hash: str
    teacher_keys: dict[str, list[str]]  # Hashes of each teacher's model, prompt and settings.
    licences: dict[str, str]  # By source.
    selection: dict[str, float]
    targets: TargetStyle
    exports: dict[str, list[str]]  # Files, by format.
    # Format 1 has neither.
    target_origins: dict[str, int] = {}  # Training rows, by where their first target came from, or "held".
    look_ups: int = 0
    graders: list[str] = []  # The keys of those that are not the built-in one.
    audits: dict[str, str] = {}  # By teacher key, how each did on failures whose cause is known.
    doubts: list[str] = []  # A sentence on each teacher that has not earned trust.


class HeldResponse(NamedTuple):
    """The student's own response, right or wrong. The warm start keeps it answering so, and teaches where to stop."""

    text: str
    shortened: str | None  # None if it was cut off.


@dataclass(frozen=True)
class Example:
    """One curriculum row. `targets` are right responses for the warm start, the most preferred first."""

    question: Question
    kind: Kind
    targets: tuple[str, ...]
    phashes: tuple[str, ...] = ()
    look_ups: tuple["Example", ...] = ()  # Readings of its images, for the warm start.
    held: HeldResponse | None = None


def read_manifest(folder: Path, layout: Layout | None = None) -> Manifest:
    """If the mined model is a folder that this machine or workspace knows, `model` is its path."""
    if not (folder / MANIFEST_FILE).is_file():
        raise GproError(f"{folder} is not a curriculum. Make one with `gpro-data build-curriculum`.")
    manifest = read_description(folder / MANIFEST_FILE, Manifest, FORMAT_VERSION)
    if not manifest.model_key:
        return manifest
    workspaces = [Layout(folder.parent.parent), *([layout] if layout else [])]
    places = [place for each in workspaces for place in noted_places(each.root, manifest.model_key)]
    # A checkpoint moves with its workspace.
    moved = [str(each.checkpoints.folder / Path(place).name) for each in workspaces for place in places]
    found = next((place for place in (*places, *moved) if Path(place).is_dir()), places[0] if places else None)
    return manifest.model_copy(update={"model": found or manifest.model})


def read_examples(folder: Path, files: Sequence[str], functions: Mapping[str, Grader] | None = None) -> list[Example]:
    """The rows' text in order. Their images stay on disk until a model asks for them.

    A row whose grader is a function can be graded only if `functions` has that function under its key.
    """
    examples: list[Example] = []
    for name in files:
        try:
            shard = _Shard(folder / name)
            rows = shard.text_rows()
        except (OSError, pa.ArrowException) as error:
            raise GproError(f"Cannot read {folder / name}; copy it again ({first_line(error)})") from error
        for number, row in enumerate(rows):
            pictures = tuple(
                Picture(digest, partial(shard.image, number, place))
                for place, digest in enumerate(row["image_digests"])
            )
            answers = (row["answer"], *row["also_accepted"])
            key = row.get("grader") or ""
            grader = (functions or {}).get(key) or Grader.of_key(key)
            question = Question(row["question"], answers, tuple(row["choices"]), pictures, grader)
            targets = tuple(target["text"] for target in row["targets"])
            look_ups = tuple(
                Example(Question(each["question"], (each["answer"],), (), pictures), Kind.PERCEPTION, (each["target"],))
                for each in row.get("look_ups", ())  # Format 1 has none.
            )
            held = HeldResponse(**row["held"]) if row.get("held") else None
            examples.append(Example(question, Kind(row["kind"]), targets, tuple(row["image_phashes"]), look_ups, held))
    return examples


class _Shard:
    def __init__(self, path: Path) -> None:
        self._file = pq.ParquetFile(path)
        sizes = [self._file.metadata.row_group(group).num_rows for group in range(self._file.num_row_groups)]
        self._starts = [0, *itertools.accumulate(sizes)]

    def text_rows(self) -> list[dict[str, Any]]:
        return list(self._file.read([name for name in self._file.schema_arrow.names if name != "images"]).to_pylist())

    def image(self, row: int, place: int) -> bytes:
        group = bisect.bisect_right(self._starts, row) - 1
        images = self._file.read_row_group(group, ["images"])["images"][row - self._starts[group]]
        return bytes(images[place]["bytes"].as_py())
