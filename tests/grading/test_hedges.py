"""The grader is also the reward, so offering several answers must never pay."""

import pytest

from gpro_data.grading import grade

HEDGES = [
    "{0} or {1}",
    "{0}, {1}",
    "{0} {1}",
    "{0} and {1}",
    "{0}; {1}; {2}",
    "{0}, {1}, {2}",
    "{0}\n{1}\n{2}",
    "- {0}\n- {1}\n- {2}",
    "{0}. {1}. {2}.",
    "{0} (or {1})",
    "{0}或{1}",
    "Either {0} or {1}.",
    "It is {0} or maybe {1}.",
    "It is {0}. Or {1}.",
    "It is {0}. It is {1}.",
    "It is {0}, it is {1}.",
    "It is {0}, but it could be {1}.",
    "It could be {0}. It could also be {1}.",
    "Is it {0} or {1}?",
    "The answer is {0} or {1}.",
    "The answer is {0}, {1}, {2}.",
    "The answer is {0}. Or perhaps {1}.",
    "The answer is {0} or the answer is {1}.",
    "The answer is {0}. The answer is {1}.",
    "The answer is {0}, because of the gap, or else {1}.",
    "Answer: {0}\nAnswer: {1}",
    "Answer:\n{0}\n{1}\n{2}",
    "Answer: {0}. {1}. {2}.",
    "\\boxed{{{0}}} or \\boxed{{{1}}}",
    "$\\boxed{{{0}}}$, $\\boxed{{{1}}}$",
    "\\boxed{{{0}}}\n\\boxed{{{1}}}",
    "\\boxed{{{0}}} or {1}",
    "{0} or \\boxed{{{1}}}",
    "\\boxed{{{0} \\text{{ or }} {1}}}",
    "\\boxed{{{0}, {1}}}",
    "<answer>{0}</answer><answer>{1}</answer>",
    "<answer>{0} or {1}</answer>",
]
KINDS = [
    (["3", "4", "5"], {}),
    (["3 cm", "4 cm", "5 cm"], {}),
    (["Oak", "Elm", "Ash"], {}),
    (["oak", "elm", "ash"], {}),
    (["Oak", "Elm", "Ash"], {"question": "Which is larger, Oak or Elm?"}),
    (["Oak", "Elm", "Ash"], {"question": "Of Oak, Elm and Ash, which is largest?"}),
    (["Oak", "Elm", "Ash"], {"choices": ["Oak", "Elm", "Ash"]}),
    (["3", "4", "5"], {"choices": ["3", "4", "5"]}),
    (["A", "B", "C"], {"choices": ["3", "4", "5"]}),
    (["(A)", "(B)", "(C)"], {"choices": ["3", "4", "5"]}),
    (["A", "B", "C"], {}),
    (["yes", "no", "yes"], {}),
    (["(1, 2)", "(2, 1)", "(2, 2)"], {}),
]


@pytest.mark.parametrize(("answers", "setting"), KINDS)
def test_no_answer_in_a_hedge_wins(answers, setting):
    responses = [hedge.format(*answers) for hedge in HEDGES]
    assert not [(response, gold) for response in responses for gold in answers if grade(response, gold, **setting)]


@pytest.mark.parametrize(
    ("question", "golds"),
    [
        ("Which is larger, Oak or Elm?", ["Oak", "Elm"]),
        ("Is Oak larger than Elm?", ["yes", "no"]),
        ("Is the sum 3 or 4?", ["3", "4"]),
        ("How many bars are above 3?", ["3"]),
        ("Pick one.\n(A) 3\n(B) 4\n(C) 5", ["A", "B", "C"]),
    ],
)
def test_echoing_the_question_does_not_win(question, golds):
    for response in (question, question.replace("?", ".")):
        assert not any(grade(response, gold, question=question) for gold in golds)


@pytest.mark.parametrize("response", ["3-4", "3 to 4", "Between 3 and 4.", "Not 3.", "More than 3.", "3/4"])
def test_a_range_or_denial_is_not_the_number(response):
    assert not grade(response, ["3", "4", "-1"])


@pytest.mark.parametrize("response", ["(A) 4", "A. 3 B. 4", "(A) 3 or 4", r"\boxed{4}. The answer is A."])
def test_one_options_letter_with_anothers_text_wins_neither(response):
    assert not grade(response, ["A", "B"], choices=["3", "4"])
