"""Failures whose cause is known, because it was planted.

They come in pairs with the same chart, question, wording and wrong answer. One misreads a value and reasons
soundly from it; the other reads the values correctly and slips afterwards.
"""

import io
import random
from collections.abc import Iterator
from functools import cache, partial

from ..core.hashing import content_key, derive_seed
from ..core.records import Cause, Picture, Question
from ..data.charts import VALUES, Chart, draw_chart, invent_charts
from .failures import Failure

_CHART_SEED = 1000


def planted_failures(count: int) -> Iterator[tuple[Cause, Failure]]:
    """More cases extend the same series."""
    for number, (chart, _) in enumerate(invent_charts((count + 1) // 2, _CHART_SEED)):
        question, gold, responses = _plant(chart, number % 3, random.Random(derive_seed("planted", number)))
        draw = cache(partial(_png, chart))
        for cause in [Cause.PERCEPTION, Cause.REASONING][: count - 2 * number]:
            # Named by what is drawn, so that nothing is drawn for cases already labelled.
            picture = Picture(content_key(vars(chart), question, responses[cause]), draw)
            yield cause, Failure(Question(question, (gold,), pictures=(picture,)), responses[cause])


def _png(chart: Chart) -> bytes:
    buffer = io.BytesIO()
    draw_chart(chart, buffer)
    return buffer.getvalue()


def _plant(chart: Chart, kind: int, rng: random.Random) -> tuple[str, str, dict[Cause, str]]:
    """A question, its gold, and a wrong response of each cause."""
    while True:
        first, second = labels = rng.sample(list(chart.values), 2)
        true = [chart.values[label] for label in labels]
        misread = list(true)
        misread[rng.randrange(2)] = rng.choice(VALUES)
        ordered = [values[0] > values[1] for values in (true, misread)]
        if misread != true and misread[0] != misread[1] and (True, all(ordered), ordered[0] != ordered[1])[kind]:
            break

    def response(read: list[int]) -> str:
        if kind == 2:
            wrong = first if ordered[1] else second
            working = f"So {wrong} is the larger"
        else:
            wrong = str(sum(misread) if kind == 0 else misread[0] - misread[1])
            working = f"{read[0]} {'+-'[kind]} {read[1]} = {wrong}"
        return f"{first} is {read[0]}, {second} is {read[1]}. {working}. The answer is {wrong}."

    question, gold = (
        (f"What is the sum of {first} and {second}?", sum(true)),
        (f"How much larger is {first} than {second}?", true[0] - true[1]),
        (f"Which is larger, {first} or {second}?", first if ordered[0] else second),
    )[kind]
    return question, str(gold), {Cause.PERCEPTION: response(misread), Cause.REASONING: response(true)}
