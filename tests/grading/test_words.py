"""Names and yes-or-no answers inside sentences."""

import pytest

from gpro_data.grading import Outcome, grade


@pytest.mark.parametrize("choices", [None, ["Oak", "Elm", "Ash"]])
@pytest.mark.parametrize("question", ["Which category has the highest value?", "Which is larger, Oak or Elm?", ""])
@pytest.mark.parametrize(
    "response",
    [
        " Oak.",
        "oak",
        "Oak has the highest value.",
        "Oak has the highest value, with 9.",
        "Oak, with a value of 9.",
        "Oak (9)",
        "The highest bar is Oak.",
        'The category with the highest value is "Oak".',
        "Oak is larger than Elm.",
        "Oak is the largest, followed by Elm and Ash.",
        "It is Oak, not Elm.",
        "Looking at the chart, Oak is highest.",
        "Between Oak and Elm, Oak is larger.",
        "Elm is 4 and Oak is 9, so Oak is larger.",
        "Oak is 9. Elm is 4. Oak has the highest value.",
        "Oak is 9 and Elm is 4. The answer is Oak.",
    ],
)
def test_a_name_is_read_from_a_sentence(response, question, choices):
    assert grade(response, "Oak", question=question, choices=choices)
    assert grade(response, "Elm", question=question, choices=choices).outcome is Outcome.WRONG


@pytest.mark.parametrize("choices", [None, ["yes", "no"]])
@pytest.mark.parametrize(
    ("question", "response", "answer"),
    [
        ("Is it red?", "Yes.", "yes"),
        ("Is it red?", "True", "yes"),
        ("Is it red?", "It is not.", "no"),
        ("Is it red?", "That is not true.", "no"),
        ("Is it red?", "Yes, there is no other colour.", "yes"),
        ("Is it red?", "It is blue, so the answer is no.", "no"),
        ("Is it red?", "No. It is blue. The other one is red.", "no"),
        ("Does he have enough?", "No, he does not.", "no"),
        ("Does she have enough to buy a kite?", "It costs $4. Mia does have enough money.", "yes"),
        ("Does she have enough to buy a kite?", "It costs $9. Mia doesn't have enough money.", "no"),
        ("Is the jug half full?", "The jug on the cache is half full.", "yes"),
        ("Is the jug half full?", "The jug is not half full.", "no"),
        ("Is Oak greater than Elm?", "Oak is larger than Elm.", "yes"),
        ("Is Oak greater than Elm?", "Oak is less than Elm.", "no"),
        ("Is Oak greater than Elm?", "Elm is greater than Oak.", "no"),
        ("它是直角吗？", "是的。", "yes"),
        ("它是直角吗？", "不是，它是锐角。", "no"),
    ],
)
def test_yes_or_no(question, response, answer, choices):
    opposite = "no" if answer == "yes" else "yes"
    assert grade(response, answer, question=question, choices=choices)
    assert grade(response, opposite, question=question, choices=choices).outcome is Outcome.WRONG
