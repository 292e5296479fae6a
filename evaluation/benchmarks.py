"""The paper's five benchmarks, from the hub or from a folder laid out as their authors publish them."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..core.errors import GproError, UsageError, first_line
from ..data.benchmarks import BENCHMARKS
from ..data.fields import Columns
from ..data.hub_datasets import HubDataset, split_reference
from ..data.own_files import json_lines, not_utf8, parquet_records
from ..data.sources import OwnFile, Source
from . import rules
from .exams import Draft, Exam, Item, ReadImage, image_reader, open_drafts
from .rules import Key, Rule

Record = dict[str, Any]
Images = tuple[ReadImage, ...]

_ASKED = "Asked in the model's own prompt, not the benchmark's."
_EXTRACTED = "The grader finds the final answer, where the authors ask a language model."


def _mathvision(row: Record, images: Images) -> Draft:
    options = tuple(row["options"] or ())
    text = re.sub(r"\n?<image\d*>", "", row["question"]).strip()  # However many markers, there is one image.
    shown = () if "".join(options) == "ABCDE" else options
    return Draft(str(row["id"]), text, Key((str(row["answer"]),), options), images, shown, row.get("subject"))


def _mathverse(row: Record, images: Images) -> Draft:
    """Not `question`, which is empty where the picture holds it."""
    key, version = Key((row["answer"],)), row["problem_version"]
    return Draft(
        str(row["sample_index"]), row["query_cot"], key, images, (), version, problem=str(row["problem_index"])
    )


def _mathvista(row: Record, images: Images) -> Draft:
    if not row["answer"]:
        raise GproError("This split of MathVista has no answers. Use testmini.")
    choices, precision = tuple(row["choices"] or ()), row["precision"] and int(float(row["precision"]))
    key, category = Key((str(row["answer"]),), choices, row["answer_type"], precision), row["metadata"].get("task")
    if row.get("query"):
        return Draft(str(row["pid"]), row["query"], key, images, (), category)
    text = row["question"] + (f" (Unit: {row['unit']})" if row["unit"] else "")
    text += f"\nRound to {precision} decimal place{'s' * (precision > 1)}." if precision else ""
    return Draft(str(row["pid"]), text, key, images, choices, category)


def _dynamath(row: Record, images: Images) -> Draft:
    gold, kind = str(row["ground_truth"] if "ground_truth" in row else row["answer"]), row.get("answer_type")
    kind = kind or ("float" if re.fullmatch(r"-?[\d.]+", gold) else "multiple choice" if len(gold) == 1 else "text")
    text = row["question"] + ("\nGive a number that is not whole to three decimal places." if kind == "float" else "")
    seed, variant = str(row.get("question_id", row.get("id"))), row.get("variant") or row["part"]
    return Draft(f"{seed}/{variant}", text, Key((gold,), kind=kind), images, (), row.get("subject"), problem=seed)


def _mmvet(row: Record, images: Images) -> Draft:
    skills = row["capability"] if isinstance(row["capability"], str) else ",".join(row["capability"])
    return Draft(str(row.get("question_id", row.get("id"))), row["question"], Key((row["answer"],)), images, (), skills)


@dataclass(frozen=True)
class _Benchmark:
    title: str
    split: str | None  # On the hub; None for all.
    rows: int  # In that split.
    files: tuple[str, ...]  # Patterns for its rows in a folder, the likeliest first.
    draft: Callable[[Record, Images], Draft]
    rule: Rule | None
    departures: tuple[str, ...]


_BENCHMARKS = {
    "mathvision": _Benchmark(
        "MathVision",
        "test",
        3040,
        ("{split}.jsonl",),
        _mathvision,
        rules.mathvision,
        ("Formulas are worked out by a bounded parser, where the authors call eval. <answer> tags count like a box.",),
    ),
    "mathverse": _Benchmark(
        "MathVerse",
        "testmini",
        3940,
        ("{split}.json",),
        _mathverse,
        rules.by_grader,
        ("The grader finds and compares answers, where the authors ask a language model twice. All versions count.",),
    ),
    "mathvista": _Benchmark(
        "MathVista",
        "testmini",
        1000,
        ("{split}.json",),
        _mathvista,
        rules.mathvista,
        (_EXTRACTED, "An empty or cut-off response is wrong, and not moved to the nearest option."),
    ),
    "dynamath": _Benchmark(
        "DynaMath",
        None,
        5010,
        ("trial*/dataset.json",),
        _dynamath,
        rules.dynamath,
        ("The grader finds the final answer, where the authors ask for it in JSON.",),
    ),
    "mmvet": _Benchmark(
        "MM-Vet",
        "test",
        218,
        ("mm-vet.json",),
        _mmvet,
        None,
        ("Judged once with gpro-data's prompt, where the authors average five gradings by gpt-4-0613 with theirs.",),
    ),
}
NAMES = tuple(_BENCHMARKS)


def parse_benchmark(text: str) -> tuple[str, str | None, Path | None]:
    """Its name, split and place, from NAME, NAME:SPLIT, either with =PATH, or a PATH that has the name in it."""
    named, _, location = text.partition("=")
    name, _, split = named.lower().replace("mm-vet", "mmvet").partition(":")
    if name not in NAMES:
        last = re.sub("[-_]", "", "/".join(Path(text).absolute().parts[-2:]).lower())
        if len(inside := [each for each in NAMES if each in last]) != 1 or not Path(text).expanduser().exists():
            raise UsageError(f"No benchmark {text!r}. Give all, one of {', '.join(NAMES)}, or NAME=PATH.")
        name, split, location = inside[0], "", text
    path = Path(location).expanduser().resolve() if location else None
    if path is not None and not path.exists():
        raise UsageError(f"No benchmark at {path}. Check --benchmark.")
    return name, split or None, path


def benchmark_exam(text: str, limit: int | None) -> Exam:
    name, split, path = parse_benchmark(text)
    benchmark, drafts = _BENCHMARKS[name], []
    for source, row in _records(name, split or benchmark.split, path):
        try:
            image = row.get("decoded_image") or row.get("image") or row.get("imagename")
            drafts.append(benchmark.draft(row, (_image(source, image),) if image else ()))
        except (KeyError, TypeError, AttributeError) as error:
            raise GproError(
                f"Row {len(drafts) + 1} of {text} is not in {benchmark.title}'s layout ({error!r})."
            ) from error
    if not drafts:
        raise GproError(f"{text} has no rows. Check --benchmark.")
    items = []
    for item in open_drafts(drafts, limit, benchmark.title):
        if not isinstance(item, Item):  # A score over what happened to be readable would pass for the whole.
            raise GproError(f"Cannot read {benchmark.title} ({item}). Fix it.")
        items.append(item if name == "dynamath" else replace(item, variants=None))
    part = [f"{len(items):,} items, where the usual score is over {benchmark.rows:,}."] * (len(items) != benchmark.rows)
    title = benchmark.title if split in (None, benchmark.split) else f"{benchmark.title} {split}"
    return Exam(title, items, benchmark.rule, [*part, _ASKED, *benchmark.departures], is_benchmark=True)


def _image(source: Source, image: str | bytes | Record) -> ReadImage:
    """A path may be from the rows' folder, from the one above, or from `images`."""
    found: str | bytes = image["bytes"] or image["path"] if isinstance(image, dict) else image
    if isinstance(found, str) and isinstance(source, OwnFile):
        names = (f"{folder}{found}" for folder in ("", "images/", "../", "../images/"))
        found = next((name for name in names if (source.folder / name).is_file()), found)
    return image_reader(source, found)


def _records(name: str, split: str | None, path: Path | None) -> Iterator[tuple[Source, Record]]:
    """Each has its `part`: the split or the folder that it came from."""
    files = [] if path is None else [path] if path.is_file() else _row_files(name, split, path)
    for file in files:
        source = OwnFile(file, Columns({}))
        yield from ((source, {"part": file.parent.name} | row) for row in _read(file))
    if not files:
        hub_id, config, _ = split_reference(BENCHMARKS[name])
        config = (
            config and split if path is None or (path / "README.md").is_file() else None
        )  # MathVerse has one a split.
        data = HubDataset(str(path or hub_id), Columns({}), every_split=True, part=(config, split))
        yield from ((data, row | {"part": part}) for part, row in data.records())


def _row_files(name: str, split: str | None, folder: Path) -> list[Path]:
    """None where the folder is a copy from the hub, whose Parquet files hold the images."""
    if any(folder.rglob("*.parquet")):
        return []
    own = [pattern.format(split=split) for pattern in _BENCHMARKS[name].files]
    patterns = [*own, "questions.jsonl", f"{name}.json*", *(f"**/{pattern}" for pattern in own), "**/testmini.json*"]
    return next((found for pattern in patterns if (found := sorted(folder.glob(pattern)))), [])


def _read(file: Path) -> list[Record]:
    try:
        if file.suffix == ".parquet":
            return list(parquet_records(file))
        content = [row for _, row in json_lines(file)] if file.suffix == ".jsonl" else json.loads(file.read_bytes())
    except UnicodeDecodeError as error:
        raise not_utf8(file) from error
    except ValueError as error:
        raise GproError(f"{file} is not JSON, JSONL or Parquet ({first_line(error)}).") from error
    if isinstance(content, dict) and all(isinstance(value, dict) for value in content.values()):
        if all(re.fullmatch(r"trial\d+", key) for key in content):
            return [{"id": id, "part": trial, **row} for trial, rows in content.items() for id, row in rows.items()]
        return [{"id": id, **row} for id, row in content.items()]
    for row in content if isinstance(content, list) else [content]:
        if not isinstance(row, dict) or row is content:
            raise GproError(f"{file} holds something other than a list of rows ({str(row)[:80]}).")
    return list(content)
