"""Which part of a response is its answer."""

import pytest

from gpro_data.grading import Grade, Outcome, grade


@pytest.mark.parametrize(
    "response",
    [
        " 12.",
        "Twelve.",
        "**12**",
        "12<end_of_utterance>",
        r"\boxed{12}",
        r"$\boxed 12$",
        r"\fbox{12}",
        r"\boxed{\boxed{12}}",
        r"\boxed{\textbf{12}} out of 30",
        r"\boxed{x = 12}",
        r"\boxed{5 + 7 = 12}",
        r"\boxed{12} or \boxed{12.0}",
        r"So \boxed{12}, not \boxed{13}.",
        r"We get \boxed{12}. Put the final answer in \boxed{}.",
        "\boxed{12}",  # saved with its backslash unescaped
        "<answer>12</answer>",
        "<think>The answer is 9.</think><answer> 12 </answer>",
        "<think>The answer is 9. No.</think> There are 12.",
        r"<answer>First 5, then 7. So \boxed{12}.</answer>",
        "<CONCLUSION>5 are red. In total there are 12.</CONCLUSION>",
        "<|begin_of_box|>12<|end_of_box|>",
        "Answer: 12",
        "**Final Answer:**\n\n12",
        "### Final answer\n12",
        "### The final answer is:\n12",
        "The answer is:\n\\[\n12\n\\]",
        "5 and 7 make it.\n#### 12",
        '{"answer": "12"}',
        "The answer is 12, because 5 are red and 7 are blue.",
        "The answer is 12 (5 red, 7 blue).",
        "The answer is 9. Wait, I missed three. The answer is 12.",
        "The answer is 12. This answer is based on 2 charts.",
        "Oak is 5 and Elm is 7. 5 + 7 = 12. The answer is 12.",
        "Oak is 5 and Elm is 7. 5 + 7 = 12.",
        "Oak is 5 and Elm is 7, so together they have 12.",
        "Since 5 are red and 7 are blue, there are 12.",
        "There are 9. Actually, there are 12.",
        "12\n\nThe first row has 5 and the second has 7.",
        "Answer: 12\n\n1. Count the rows.\n2. Add them.",
        "I count 12. I hope these 2 tips help!",
        "It is 12, not 13.",
        "答案是12。",
        "一共有十二个。",
        "所以，答案为：１２",
    ],
)
def test_the_answer_is_found(response):
    assert grade(response, "12")
    for other in ("5", "7", "9", "13", "1", "2", "-12"):
        assert grade(response, other).outcome is Outcome.WRONG


@pytest.mark.parametrize(
    ("question", "response", "right", "wrong"),
    [
        ("How many bars are there?", "There are three bars in the chart.", "3", "1"),
        ("What is the value of Pears?", "The value of Pears is 7.", "7", "1"),
        ("How many runners took more than 4 minutes?", "9 runners took more than 4 minutes.", "9", "4"),
        ("How many jars hold exactly 6 beads?", "6 jars hold exactly 6 beads.", "6", "5"),
        ("How many jars hold exactly 6 beads?", "No jars hold exactly 6 beads.", "0", "6"),
        ("How many cups are in 3 boxes?", "There are 18 cups in 3 boxes.", "18", "3"),
        ("What was the rate in 2015?", "In 2015, 41% were employed.", "41", "2015"),
        ("What was the rate in 2015?", "The rate was 41% in 2015.", "41", "2015"),
        ("In which year did sales peak?", "Sales peaked in 2011, with 80 units.", "2011", "80"),
        ("What is the value of Elm?", "Oak is 5, Elm is 7 and Ash is 2.", "7", "2"),
        ("What is f(3)?", "f(3) is 8. For comparison, g(4) = 16.", "8", "16"),
        ("What is the angle?", "∠1 is 40°.", "40", "1"),
        ("How many dots are left?", "There are 4 dots left. 2 were red.", "4", "2"),
        ("How many cats are there?", "There are no cats.", "0", "1"),
        ("What is the tallest bar's value?", "The tallest one is 9.", "9", "1"),
        ("What was the change?", "The change was - 6 points.", "-6", "6"),
    ],
)
def test_numbers_from_the_question_and_the_working_are_not_the_answer(question, response, right, wrong):
    assert grade(response, right, question=question)
    assert not grade(response, wrong, question=question)


@pytest.mark.parametrize(
    "response",
    [
        "",
        "  \n",
        r"\boxed{}",
        "<answer></answer>",
        "The answer is",
        "Let me look at the chart.",
        "Is it 12?",
        "I cannot determine this from the 12 bars.",
        "There are 12 bars. The answer cannot be determined.",
        "To find the total, we need to add the 12 values.",
    ],
)
def test_no_answer_differs_from_a_wrong_one(response):
    assert grade(response, "12") == Grade(Outcome.NO_ANSWER, None)


@pytest.mark.parametrize(
    ("response", "outcome"),
    [
        (r"So \boxed{12}. To check, we", Outcome.CORRECT),
        ("<answer>12</answer> and", Outcome.CORRECT),
        ("The answer is 12. The answer is 12. The answer is 1", Outcome.CORRECT),
        ("Answer: 12\nBecause", Outcome.CORRECT),
        ("The answer is 13. To check, we", Outcome.WRONG),
        (r"So \boxed{12", Outcome.NO_ANSWER),
        ("<answer>12", Outcome.NO_ANSWER),
        ("The answer is 12", Outcome.NO_ANSWER),
        ("5 + 7 = 12. Next we", Outcome.NO_ANSWER),
        ("12", Outcome.NO_ANSWER),
    ],
)
def test_a_truncated_response_needs_a_stated_and_complete_answer(response, outcome):
    assert grade(response, "12", truncated=True).outcome is outcome


def test_a_grade_says_what_was_extracted():
    assert grade("The total is 13 apples.", "12") == Grade(Outcome.WRONG, "13")
    assert grade(r"It is $\boxed{\text{cat}}$.", "12") == Grade(Outcome.WRONG, "cat")
    assert grade("Apples has the highest value.", "apples") == Grade(Outcome.CORRECT, "Apples")


def test_any_of_several_golds_is_accepted():
    assert grade("It is a sofa.", ["couch", "sofa"])
    assert grade("0.75", "3/5<OR>3/4")
    assert grade("The sink and the stove.", "stove<AND>sink")
    assert not grade("The sink.", "stove<AND>sink")
    assert grade("It is a bed.", ["couch", "sofa"]).outcome is Outcome.WRONG
    assert not grade("12", [])


@pytest.mark.parametrize("name", ["Ms. Chan", "Mr. Chan", "Mt. Fuji", "Prof. Chan"])
@pytest.mark.parametrize("offered", [True, False])
def test_a_title_does_not_end_the_answer(name, offered):
    choices = ["Dr. Lee", name] if offered else []
    assert grade(f"The answer is: {name}", name, choices=choices).correct
    assert not grade("The answer is: Dr. Lee", name, choices=choices).correct


@pytest.mark.parametrize(
    ("before", "right"),
    [
        ("$10.28 × 2", True),
        ("30 - 9.44", True),
        ("10 + 10.56", True),
        ("19", False),
        ("3/4", False),
    ],
)
def test_a_calculation_on_the_line_before_is_no_rival_answer(before, right):
    assert grade(f"Cost = {before}\nCost = $20.56.", "20.56").correct == right
