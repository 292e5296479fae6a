"""Multiple choice, by letter and by content."""

import pytest

from gpro_data.grading import Outcome, grade

ANGLES = ["30°", "45°", "60°", "90°"]


@pytest.mark.parametrize(
    "response",
    [
        "B",
        "b",
        "(B)",
        "B.",
        "B. 45",
        "B) 45°",
        "B: 45",
        "45",
        "Answer: B",
        "Option B",
        "The answer is **B**.",
        "The answer is B. 45°",
        "The answer is B because A is too small.",
        "The correct option is:\n\n(B) 45°",
        "B is correct.",
        "I choose B.",
        "A right angle is halved, so the angle is 45 degrees.",
        "Angle A is 45°.",
        "Option A is wrong. Option B is correct. Option C is not possible.",
        "It is (B), not (C).",
        r"\boxed{\textbf{(B)}\ 45^\circ}",
        r"\boxed{45}. The answer is: (B)",
        "故选B。",
        "答案：B",
    ],
)
@pytest.mark.parametrize(
    "setting",
    [
        {"choices": ANGLES},
        {"choices": ["A. 30°", "B. 45°", "C. 60°", "D. 90°"]},
        {"question": "Find the angle. (A) 30° (B) 45° (C) 60° (D) 90°"},
        {"question": "Find the angle.\nChoices:\nA. 30°\nB. 45°\nC. 60°\nD. 90°"},
    ],
)
def test_an_option_is_picked_by_letter_or_content(response, setting):
    for gold in ("B", "b", "(B)", "45°", "B: 45°"):
        assert grade(response, gold, **setting)
    for gold in ("A", "C", "60°"):
        assert grade(response, gold, **setting).outcome is Outcome.WRONG


@pytest.mark.parametrize(
    ("response", "outcome"),
    [
        ("C", Outcome.CORRECT),
        ("Figure C is the only rotation.", Outcome.CORRECT),
        ("A square comes next, as in (C).", Outcome.CORRECT),
        ("I think it is C.", Outcome.CORRECT),
        ("A", Outcome.WRONG),
        ("Figures B and C match.", Outcome.WRONG),
        ("A square comes next.", Outcome.NO_ANSWER),
    ],
)
def test_options_that_are_only_in_the_picture(response, outcome):
    assert grade(response, "C").outcome is outcome


@pytest.mark.parametrize(
    ("choices", "gold", "response", "correct"),
    [
        (["blue", "light blue"], "B", "The bar is light blue.", True),
        (["blue", "light blue"], "A", "The bar is light blue.", False),
        (["increase", "it would decrease"], "B", "If the grass increases, the hawks decrease.", True),
        (["increase", "decrease"], "A", "They will not increase.", False),
        (["Oak", "Elm"], "Elm", "Elm is taller than Oak.", True),
        (["Oak", "Elm"], "Oak", "Elm is taller than Oak.", False),
        (["9", "18", "18"], "18", "C", True),
        (["1", "2", "A and B"], "C", "A and B", True),
        (["P", "Q", "R"], "B", "Q", True),
        (["AA", "Aa", "aa"], "B", "Aa", True),
        (["AA", "Aa", "aa"], "B", "aa", False),
        (["5 more", "5 fewer"], "A", "5", False),
        (["3", "4", "Cannot be determined"], "C", "It cannot be determined.", True),
        (["3", "4", "None of the above"], "C", "The answer is none of the above.", True),
        (["1", r"\sqrt{2}", "2"], "B", r"\boxed{\frac{2}{\sqrt2}}", True),
        (["0.33", "1/3"], "B", r"\boxed{\frac{1}{3}}", True),
        (["(1, 2)", "(2, 1)"], "B", "The point is (2,1).", True),
        (["-1.5 N-m", "1.5 N-m"], "A", "(A) -1.5 N-m", True),
        (["Hawks will decline", "Mice will decline"], "A", "The hawk population will decline.", True),
        (["10", "20"], "B", "19", False),
        (["w", "x", "y", "z"], "A, C", "C and A", True),
        (["w", "x", "y", "z"], "AC", r"\boxed{A, C}", True),
        (["w", "x", "y", "z"], "A\nC", "AC", True),
        (["w", "x", "y", "z"], "A, C", "A", False),
        (["w", "x", "y", "z"], "A, C", "A or C", False),
    ],
)
def test_awkward_options(choices, gold, response, correct):
    assert grade(response, gold, choices=choices).correct is correct
