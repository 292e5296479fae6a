"""The paper's five benchmarks, from the hub or from a folder laid out as their authors publish them."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from ..core.errors import GproError, UsageError
from . import rules
from .benchmark_files import Images, Record, problem_column, read_records
from .eval_sets import Draft, EvalSet, Item, open_drafts
from .rules import Key, Rule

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
    seed, variant = str(row["problem"]), row.get("variant") or row["part"]
    return Draft(f"{seed}/{variant}", text, Key((gold,), kind=kind), images, (), row.get("subject"), problem=seed)


def _mmvet(row: Record, images: Images) -> Draft:
    skills = row["capability"] if isinstance(row["capability"], str) else ",".join(row["capability"])
    return Draft(str(row.get("question_id", row.get("id"))), row["question"], Key((row["answer"],)), images, (), skills)


@dataclass(frozen=True)
class _Benchmark:
    title: str
    split: str | None  # On the hub; None for all.
    rows: int  # In that split.
    files: str  # A pattern for its rows in its authors' repository.
    draft: Callable[[Record, Images], Draft]
    rule: Rule | None
    departures: tuple[str, ...]


_BENCHMARKS = {
    "mathvision": _Benchmark(
        "MathVision",
        "test",
        3040,
        "{split}.jsonl",
        _mathvision,
        rules.mathvision,
        ("Formulas are worked out by a bounded parser, where the authors call eval. A cut-off response needs a box.",),
    ),
    "mathverse": _Benchmark(
        "MathVerse",
        "testmini",
        3940,
        "{split}.json",
        _mathverse,
        rules.by_grader,
        ("The grader finds and compares answers, where the authors ask a language model twice. All versions count.",),
    ),
    "mathvista": _Benchmark(
        "MathVista",
        "testmini",
        1000,
        "{split}.json",
        _mathvista,
        rules.mathvista,
        (_EXTRACTED, "An empty or cut-off response is wrong, and not moved to the nearest option."),
    ),
    "dynamath": _Benchmark(
        "DynaMath",
        None,
        5010,
        "trial*/dataset.json",
        _dynamath,
        rules.dynamath,
        ("The grader finds the final answer, where the authors ask for it in JSON.",),
    ),
    "mmvet": _Benchmark(
        "MM-Vet",
        "test",
        218,
        "mm-vet.json",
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


def benchmark_eval_set(text: str, limit: int | None) -> EvalSet:
    name, split, path = parse_benchmark(text)
    benchmark, drafts = _BENCHMARKS[name], []
    wanted = split or benchmark.split
    if not (records := list(read_records(name, wanted, path, benchmark.files.format(split=wanted)))):
        raise GproError(f"{text} has no rows. Check --benchmark.")
    problem = problem_column([row for row, _ in records]) if name == "dynamath" else None
    for row, images in records:
        try:
            drafts.append(benchmark.draft(row | {"problem": row[problem]} if problem else row, images))
        except (KeyError, TypeError, AttributeError) as error:
            where = f"Row {len(drafts) + 1} of {text}"
            raise GproError(f"{where} is not in {benchmark.title}'s layout ({error!r}).") from error
    items = []
    for item in open_drafts(drafts, limit, benchmark.title):
        if not isinstance(item, Item):  # A score over what happened to be readable would pass for the whole.
            raise GproError(f"Cannot read {benchmark.title} ({item}). Fix it.")
        items.append(item if name == "dynamath" else replace(item, variants=None))
    part = [f"{len(items):,} items, where the usual score is over {benchmark.rows:,}."] * (len(items) != benchmark.rows)
    title = benchmark.title if split in (None, benchmark.split) else f"{benchmark.title} {split}"
    return EvalSet(title, items, benchmark.rule, [*part, _ASKED, *benchmark.departures], is_benchmark=True)
