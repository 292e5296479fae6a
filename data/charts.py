"""Generated charts with questions whose facts and worked solutions are known."""

import json
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from matplotlib.figure import Figure

from ..core.console import Progress
from ..core.files import atomic_write
from ..core.hashing import derive_seed
from ..core.layout import PathLike
from ..core.records import Fact

# What one mark of each kind of chart is called.
MARKS = {"bar": "bars", "horizontal bar": "bars", "line": "points", "pie": "slices"}
TOPICS = {
    "Fruit sold": ("Apple", "Pear", "Lemon", "Mango", "Peach", "Cherry", "Grape", "Melon"),
    "Trees planted": ("Oak", "Pine", "Maple", "Birch", "Cedar", "Willow", "Palm", "Elm"),
    "Animals seen": ("Fox", "Deer", "Owl", "Bear", "Wolf", "Rabbit", "Frog", "Duck"),
    "Books read": ("Anna", "Ben", "Clara", "David", "Emma", "Frank", "Grace", "Henry"),
    "Shops opened": ("Paris", "Rome", "Tokyo", "Cairo", "Lima", "Berlin", "Delhi", "Sydney"),
}
COLOURS = ("#8ecae6", "#ffb703", "#90be6d", "#f28482", "#cdb4db", "#f6bd60", "#84a59d")
VALUES = range(1, 10)  # Single digits: arithmetic that a very small model can learn in minutes.


@dataclass(frozen=True)
class Chart:
    kind: str
    title: str
    values: dict[str, int]  # By label, in the order drawn. No two are equal.
    colours: list[str]

    def fact(self, label: str) -> Fact:
        return Fact(f"What is the value of {label}?", str(self.values[label]))

    def reading(self, *labels: str) -> str:
        return ", ".join(f"{label} is {self.values[label]}" for label in labels) + "."


@dataclass(frozen=True)
class ChartQuestion:
    category: str
    question: str
    answer: str
    facts: list[Fact]
    working: str

    @property
    def solution(self) -> str:
        return f"{self.working} The answer is {self.answer}."


def _look_up(chart: Chart, rng: random.Random) -> ChartQuestion:
    label = rng.choice(list(chart.values))
    fact = chart.fact(label)
    return ChartQuestion("look-up", fact.question, fact.answer, [fact], chart.reading(label))


def _count(chart: Chart, rng: random.Random) -> ChartQuestion:
    marks = MARKS[chart.kind]
    fact = Fact(f"How many {marks} are in the chart?", str(len(chart.values)))
    working = ", ".join(f"{number} {label}" for number, label in enumerate(chart.values, 1)) + "."
    return ChartQuestion("counting", fact.question, fact.answer, [fact], working)


def _compare(chart: Chart, rng: random.Random) -> ChartQuestion:
    pair = rng.sample(list(chart.values), 2)
    word, pick = rng.choice([("larger", max), ("smaller", min)])
    question = f"Which is {word}, {pair[0]} or {pair[1]}?"
    answer = pick(pair, key=chart.values.__getitem__)
    working = f"{chart.reading(*pair)} The {word} is {chart.values[answer]}, {answer}."
    return ChartQuestion("comparison", question, answer, [chart.fact(label) for label in pair], working)


def _add(chart: Chart, rng: random.Random) -> ChartQuestion:
    pair = rng.sample(list(chart.values), 2)
    first, second = (chart.values[label] for label in pair)
    question = f"What is the sum of {pair[0]} and {pair[1]}?"
    working = f"{chart.reading(*pair)} {first} + {second} = {first + second}."
    return ChartQuestion("arithmetic", question, str(first + second), list(map(chart.fact, pair)), working)


def _subtract(chart: Chart, rng: random.Random) -> ChartQuestion:
    pair = sorted(rng.sample(list(chart.values), 2), key=chart.values.__getitem__, reverse=True)
    first, second = (chart.values[label] for label in pair)
    question = f"How much larger is {pair[0]} than {pair[1]}?"
    working = f"{chart.reading(*pair)} {first} - {second} = {first - second}."
    return ChartQuestion("arithmetic", question, str(first - second), list(map(chart.fact, pair)), working)


QUESTION_MAKERS: tuple[Callable[[Chart, random.Random], ChartQuestion], ...] = (
    _look_up,
    _count,
    _compare,
    _add,
    _subtract,
)


def invent_charts(count: int, seed: int) -> Iterator[tuple[Chart, list[ChartQuestion]]]:
    """Charts of each kind in turn, each with one question of every type. More charts extend the same series."""
    for number in range(count):
        rng = random.Random(derive_seed("chart", seed, number))
        title = rng.choice(list(TOPICS))
        labels = rng.sample(TOPICS[title], rng.randint(3, 6))
        values = dict(zip(labels, rng.sample(VALUES, len(labels)), strict=True))
        chart = Chart(list(MARKS)[number % len(MARKS)], title, values, rng.sample(COLOURS, len(labels)))
        yield chart, [make(chart, rng) for make in QUESTION_MAKERS]


def draw_chart(chart: Chart, path: Path | BinaryIO) -> None:
    figure = Figure(figsize=(4, 4), dpi=128)
    figure.suptitle(chart.title, fontsize=14)
    axes = figure.add_axes((0.1, 0.1, 0.8, 0.78) if chart.kind != "horizontal bar" else (0.2, 0.1, 0.74, 0.78))
    labels, values = list(chart.values), list(chart.values.values())
    top = max(values) * 1.15
    if chart.kind == "pie":
        names = [f"{label}\n{value}" for label, value in chart.values.items()]
        axes.pie(values, labels=names, colors=chart.colours, radius=0.85, textprops={"fontsize": 12})
    elif chart.kind == "horizontal bar":
        axes.bar_label(axes.barh(labels, values, color=chart.colours), fontsize=13, padding=3)
        axes.set(xlim=(0, top), xticks=[])
        axes.invert_yaxis()
    else:
        if chart.kind == "bar":
            axes.bar(labels, values, color=chart.colours)
        else:
            axes.plot(labels, values, marker="o", color=chart.colours[0])
        for place, value in enumerate(values):
            axes.annotate(str(value), (place, value), (0, 5), textcoords="offset points", ha="center", size=13)
        axes.set(ylim=(0, top), yticks=[])
    figure.savefig(path, format="png")


def write_charts(file: PathLike, count: int, seed: int = 0) -> Path:
    """Write `count` charts beside `file`, and their questions into it as JSONL that `mine --data` reads."""
    file, lines = Path(file), []
    with Progress("Drawing", count, unit="charts") as progress:
        for number, (chart, questions) in enumerate(invent_charts(count, seed)):
            image = f"{file.stem}-images/{number:05d}.png"
            (file.parent / image).parent.mkdir(parents=True, exist_ok=True)
            draw_chart(chart, file.parent / image)
            for index, question in enumerate(questions):
                row = {
                    "id": f"{file.stem}-{number}-{index}",
                    "question": question.question,
                    "answer": question.answer,
                    "image": image,
                    "category": question.category,
                    "facts": [fact._asdict() for fact in question.facts],
                    "solution": question.solution,
                }
                lines.append(json.dumps(row) + "\n")
            progress.advance()
    with atomic_write(file) as draft:
        draft.write_text("".join(lines), encoding="utf-8")
    return file
