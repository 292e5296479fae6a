"""What a trained model does: evaluation tables, and an answer coloured by route."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console
from rich.text import Text

from ..core.console import stderr
from ..core.records import Reply, Route, leading_route
from .terminal import as_text, print_table
from .views import command, number_text, shares_text

if TYPE_CHECKING:
    from ..evaluation.scores import Evaluation, Score

_COLOURS = {Route.FAST: "", Route.PERCEPTION: "bold blue", Route.REASONING: "bold dark_orange"}


def _accuracy(score: "Score") -> str:
    if score.accuracy is None:
        return "not judged"
    return f"{100 * score.accuracy:.1f}" + (
        "" if score.worst_case is None else f" (worst {100 * score.worst_case:.1f})"
    )


def _names(result: "Evaluation") -> dict[str, str]:
    """By role. They are short, unless two models would then share one."""
    models = {score.model for score in result.scores.values()}
    clash = len({Path(model).name for model in models}) < len(models)
    return {
        role: (score.model if clash else Path(score.model).name) + " with random routes" * (role == "random routes")
        for role, score in result.scores.items()
    }


def show_evaluations(results: Sequence["Evaluation"], workspace: Path | None) -> None:
    if len(results) > 1:
        _show_side_by_side(results)
    for result in results:
        print(f"{as_text(result.title).plain}, {result.model.questions:,} questions:\n")
        print_table(
            ["Model", "Acc.", "Len.", "Fast / perception / reasoning", "Seconds per answer"],
            (
                [
                    _names(result)[role],
                    _accuracy(s),
                    number_text(s.mean_tokens, ".1f"),
                    shares_text(s.route_shares),
                    number_text(s.seconds_per_answer, ".2f"),
                ]
                for role, s in result.scores.items()
            ),
        )
        if remarks := _remarks(result, workspace):
            print(*remarks, "", sep="\n")


def _show_side_by_side(results: Sequence["Evaluation"]) -> None:
    """As the paper's Table 1. Results that were asked in different ways never share a table."""
    ways = itertools.groupby(results, lambda r: (r.model.model, r.prompt_hash, r.max_pixels, r.max_new_tokens))
    for alike in (list(group) for _, group in ways):
        rows: dict[str, list[str]] = {}
        for column, result in enumerate(alike):
            for role, score in result.scores.items():
                cells = rows.setdefault(_names(result)[role], ["-"] * 2 * len(alike))
                cells[2 * column : 2 * column + 2] = _accuracy(score), number_text(score.mean_tokens, ".1f")
        header = [name for result in alike for name in (f"{result.title}\nAcc.", "Len.")]
        print_table(["Model", *header], ([name, *cells] for name, cells in rows.items()))


def _remarks(result: "Evaluation", workspace: Path | None) -> list[str]:
    score, remarks = result.model, []
    rivals = {
        _names(result).get("base", ""): result.against_base,
        "random routes": result.against_random_routes,
    }
    for rival, change in rivals.items():
        if change is not None:
            remarks.append(
                f"Against {rival}: {change.points:+.1f} points (95% interval {change.low:+.1f} to {change.high:+.1f}); "
                f"{change.fixed} fixed, {change.broken} broken."
            )
    if result.seen:
        remarks.append("These rows or their images were trained or validated on, so the score may be too high.")
    if score.route_shares and score.route_shares[Route.FAST] == 1:
        remarks.append("Every token took the fast path, so the GPR modules changed nothing.")
    if score.accuracy is None:
        judging = command("evaluate --judge gpt-4", workspace)
        remarks.append(f"The answers are stored. Score them, here or elsewhere, with `{judging}`.")
    if result.judge:
        remarks.append(f"Judged by {result.judge}.")
    for name, each in zip(_names(result).values(), result.scores.values(), strict=True):
        if each.grader_accuracy is not None:
            remarks.append(
                f"{name}: {100 * each.grader_accuracy:.1f} by gpro-data's grader. "
                "The table follows the benchmark's own rule."
            )
        if each.ungraded:
            remarks.append(f"{name}: the grader failed on {each.ungraded:,} answers, which are left out.")
        if each.hit_the_cap:
            remarks.append(f"{name}: {each.hit_the_cap:,} responses hit the cap of {result.max_new_tokens} tokens.")
        if each.not_asked:
            remarks.append(f"{name}: {each.not_asked:,} questions could not be asked, and are left out.")
    return remarks + result.notes


def show_answer(reply: Reply) -> None:
    """In a pipe there are no colours, and stdout holds the answer alone."""
    text = Text()
    for piece, routes in zip(reply.pieces or [reply.text], reply.routes or ["0"], strict=True):
        text.append(as_text(piece if text else piece.lstrip()).plain, _COLOURS[leading_route(routes)])
    Console(soft_wrap=True, highlight=False).print(text)
    if counts := reply.route_counts:
        parts = (Text(f"{route.name.lower()} {counts[route] / sum(counts):.0%}", _COLOURS[route]) for route in Route)
        stderr.print(Text(f"{reply.tokens} tokens: ") + Text(", ").join(parts))
    if reply.truncated:
        stderr.print("It was cut off at the token cap. Raise --max-new-tokens.")
