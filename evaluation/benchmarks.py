"""The paper's five benchmarks: where each is published, how its rows are read, and how it is scored.

`evaluate`, `download` and decontamination all find a benchmark here.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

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
class BenchmarkSpec:
    title: str
    hub: str  # Training rows are checked against every split of it, unless it names one.
    split: str | None  # The split that is evaluated; None for all.
    rows: int  # In that split.
    files: str  # A pattern for its rows in its authors' repository.
    draft: Callable[[Record, Images], Draft]
    rule: Rule | None
    departures: tuple[str, ...]  # How our scoring differs from the authors'.


BENCHMARKS = {
    "mathvision": BenchmarkSpec(
        "MathVision",
        "MathLLMs/MathVision:test",
        "test",
        3040,
        "{split}.jsonl",
        _mathvision,
        rules.mathvision,
        ("Formulas are worked out by a bounded parser, where the authors call eval. A cut-off response needs a box.",),
    ),
    "mathverse": BenchmarkSpec(
        "MathVerse",
        "AI4Math/MathVerse:testmini:testmini",
        "testmini",
        3940,
        "{split}.json",
        _mathverse,
        rules.by_grader,
        ("The grader finds and compares answers, where the authors ask a language model twice. All versions count.",),
    ),
    "mathvista": BenchmarkSpec(
        "MathVista",
        "AI4Math/MathVista",
        "testmini",
        1000,
        "{split}.json",
        _mathvista,
        rules.mathvista,
        (_EXTRACTED, "An empty or cut-off response is wrong, and not moved to the nearest option."),
    ),
    "dynamath": BenchmarkSpec(
        "DynaMath",
        "DynaMath/DynaMath_Sample",
        None,
        5010,
        "trial*/dataset.json",
        _dynamath,
        rules.dynamath,
        ("The grader finds the final answer, where the authors ask for it in JSON.",),
    ),
    "mmvet": BenchmarkSpec(
        "MM-Vet",
        "whyu/mm-vet",
        "test",
        218,
        "mm-vet.json",
        _mmvet,
        None,
        ("Judged once with gpro-data's prompt, where the authors average five gradings by gpt-4-0613 with theirs.",),
    ),
}


@dataclass(frozen=True)
class Benchmark:
    """What a user named: one of BENCHMARKS, on the hub or in a local copy, or a file of their own."""

    name: str
    path: Path | None = None
    split: str | None = None

    @classmethod
    def named(cls, text: str) -> Self:
        """From NAME or NAME:SPLIT, either with =PATH, or from a PATH alone."""
        named, _, path = text.partition("=")
        name, _, split = named.lower().replace("mm-vet", "mmvet").partition(":")
        if name in BENCHMARKS:
            return cls(name, Path(path).expanduser().absolute() if path else None, split or None)
        return cls(Path(text).name, Path(text).expanduser().absolute())

    def __str__(self) -> str:
        """What `named` reads back."""
        if self.name not in BENCHMARKS:
            return str(self.path)
        return self.name + (f":{self.split}" if self.split else "") + (f"={self.path}" if self.path else "")


def benchmark_to_evaluate(text: str) -> Benchmark:
    """Only the five can be scored, so a PATH alone must have one of their names in it."""
    benchmark = Benchmark.named(text)
    name, path = benchmark.name, benchmark.path
    if path is not None and name not in BENCHMARKS:
        last = re.sub("[-_]", "", "/".join(path.parts[-2:]).lower())
        if len(inside := [each for each in BENCHMARKS if each in last]) != 1 or not path.exists():
            raise UsageError(f"No benchmark {text!r}. Give all, one of {', '.join(BENCHMARKS)}, or NAME=PATH.")
        name = inside[0]
    if path is not None and not path.exists():
        raise UsageError(f"No benchmark at {path}. Check --benchmark.")
    return Benchmark(name, path and path.resolve(), benchmark.split)


def benchmark_eval_set(text: str, limit: int | None) -> EvalSet:
    chosen, drafts = benchmark_to_evaluate(text), []
    name, split, benchmark = chosen.name, chosen.split, BENCHMARKS[chosen.name]
    wanted = split or benchmark.split
    pattern = benchmark.files.format(split=wanted)
    if not (records := list(read_records(name, benchmark.hub, wanted, chosen.path, pattern))):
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
