"""Measure the grader beside math-verify on responses with known verdicts.

    python benchmarks/grader.py responses.jsonl

Each line holds `question`, `choices`, `answer`, `response` and the boolean `correct`. Rates are per second of
this process's CPU time, for one pass, after imports and a warm-up on a made-up row.
"""

import argparse
import json
import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from math_verify import parse, verify

from gpro_data.grading import grade

Row = dict[str, Any]
WARM_UP: Row = {
    "question": "How far?",
    "choices": None,
    "answer": "0.5",
    "response": r"$\boxed{\frac{1}{2}}$",
}


def gpro_data(row: Row) -> bool:
    return grade(row["response"], row["answer"], choices=row["choices"], question=row["question"]).correct


def math_verify(row: Row) -> bool:
    """As its README uses it: the cheapest way to call it, though it then knows nothing of options."""
    gold = row["answer"] if "$" in row["answer"] else f"${row['answer']}$"
    return bool(verify(parse(gold), parse(row["response"])))


def measure(grader: Callable[[Row], bool], rows: list[Row]) -> tuple[list[bool], float]:
    grader(WARM_UP)
    start = time.process_time()
    verdicts = [grader(row) for row in rows]
    return verdicts, len(rows) / (time.process_time() - start)


def share(count: int, total: int) -> str:
    return f"{count / max(total, 1):.2%} ({count}/{total})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    given = parser.add_mutually_exclusive_group(required=True)
    given.add_argument("responses", type=Path, nargs="?")
    given.add_argument("--tiny", action="store_true", help="only check that this runs, on generated data")
    options = parser.parse_args()
    if options.tiny:
        rows = [WARM_UP | {"response": f"The answer is {n / 10}.", "correct": n == 5} for n in range(20)]
    else:
        rows = [json.loads(line) for line in options.responses.read_text(encoding="utf-8").split("\n") if line.strip()]
    logging.getLogger("math_verify").setLevel(logging.CRITICAL)

    print("| Grader | Agreement | Wrong responses passed | Rows/s |\n|---|--:|--:|--:|")
    rates = []
    for name, grader in {"gpro-data": gpro_data, "math-verify": math_verify}.items():
        verdicts, rate = measure(grader, rows)
        agreed = sum(verdict == row["correct"] for verdict, row in zip(verdicts, rows, strict=True))
        on_wrong = [verdict for verdict, row in zip(verdicts, rows, strict=True) if not row["correct"]]
        print(f"| {name} | {share(agreed, len(rows))} | {share(sum(on_wrong), len(on_wrong))} | {rate:,.0f} |")
        rates.append(rate)
    print(f"\n{rates[0] / rates[1]:.1f} times math-verify's rate")


if __name__ == "__main__":
    main()
