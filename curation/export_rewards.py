"""The grader as a reward function for each trainer that a curriculum can be exported to."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..grading import grade


def _reward(response: str, answer: str, row: Mapping[str, Any]) -> float:
    answers = [answer, *row["also_accepted"]]
    return float(grade(response, answers, choices=list(row["choices"]), question=row["question"]).correct)


def trl_reward(
    completions: Sequence[Sequence[Mapping[str, str]]], answer: Sequence[str], **columns: Any
) -> list[float]:
    names = ("question", "choices", "also_accepted")
    return [
        _reward(turns[-1]["content"], answer[row], {name: columns[name][row] for name in names})
        for row, turns in enumerate(completions)
    ]


def verl_reward(
    data_source: str, solution_str: str, ground_truth: str, extra_info: Mapping[str, Any], **_: Any
) -> float:
    return _reward(solution_str, ground_truth, extra_info)


def easyr1_reward(reward_inputs: Sequence[Mapping[str, Any]]) -> list[dict[str, float]]:
    scores = (float(grade(each["response"], each["ground_truth"]).correct) for each in reward_inputs)
    return [{"overall": score, "accuracy": score} for score in scores]
