"""The grader as a reward function for each trainer that a curriculum can be exported to."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..grading import grade
from ..grading.own_function import load_function

# By key, each grader's name and, for a function, its file's source. A reward.py sets this to those of its rows.
GRADERS: dict[str, tuple[str, str]] = {"": ("", "")}


def _reward(response: str, answer: str, row: Mapping[str, Any]) -> float:
    """An error in the user's function stops the trainer, which has no way to leave one response out."""
    answers, choices, question = [answer, *row["also_accepted"]], list(row["choices"]), row["question"]
    name, source = GRADERS[row["grader"]] if len(GRADERS) > 1 else next(iter(GRADERS.values()))
    if not source:
        return float(grade(response, answers, choices=choices, question=question, rule=name).correct)
    file, _, function = name.rpartition(":")
    verdict = load_function(source, function, file).grade(response, answers, choices=choices, question=question)
    return float(verdict.correct)


def trl_reward(
    completions: Sequence[Sequence[Mapping[str, str]]], answer: Sequence[str], **columns: Any
) -> list[float]:
    names = columns.keys() & {"question", "choices", "also_accepted", "grader"}
    return [
        _reward(turns[-1]["content"], answer[row], {name: columns[name][row] for name in names})
        for row, turns in enumerate(completions)
    ]


def verl_reward(
    data_source: str, solution_str: str, ground_truth: str, extra_info: Mapping[str, Any], **_: Any
) -> float:
    return _reward(solution_str, ground_truth, extra_info)


def easyr1_reward(reward_inputs: Sequence[Mapping[str, Any]]) -> list[dict[str, float]]:
    row = {"question": "", "choices": (), "also_accepted": ()}
    scores = (_reward(each["response"], each["ground_truth"], row) for each in reward_inputs)
    return [{"overall": score, "accuracy": score} for score in scores]
