"""Responses in the forms that real model families write. `field.jsonl` was made up for this project."""

import json
from pathlib import Path

import pytest

from gpro_data.grading import Outcome, grade

CASES = [json.loads(line) for line in Path(__file__).with_name("field.jsonl").read_text("utf-8").splitlines()]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["kind"])
def test_field_case(case):
    result = grade(case["response"], case["answer"], choices=case["choices"], question=case["question"])
    assert result.correct is case["correct"]


@pytest.mark.parametrize(
    "response",
    [
        "There are at most 5 cars.",
        "There are over 5 cars.",
        "There are up to 5 cars.",
        "I see five or more cars.",
        "5 cars or fewer",
        "5 at least",
        "The answer is a minimum of 5.",
        r"\boxed{5+}",
        r"\boxed{\text{below } 5}",
        "<answer>5 and above</answer>",
        "最多有5辆车。",
        "答案是5辆以上",
        "There are at least 2 cars and 5 bikes.",
    ],
)
def test_a_bound_is_not_the_number(response):
    assert not grade(response, "5", question="How many cars are there?")


@pytest.mark.parametrize(
    ("question", "response", "gold", "correct"),
    [
        ("At least how many cubes are needed?", "At least 5 cubes are needed.", "5", True),
        ("At least how many cubes are needed?", "At most 5 cubes are needed.", "5", False),
        ("What is the maximum number of seats?", "There are at most 5 seats.", "5", True),
        ("至少需要几个正方体？", "至少需要5个。", "5", True),
        ("How many bars are at least 9 high?", "There are at least 5.", "5", False),
        ("How many bars are over 9?", "5 bars are over 9.", "5", True),
        ("What is the total?", "They add up to 5.", "5", True),
        ("How many cars?", "I see at least 4, and on a closer look there are 5 cars.", "5", True),
        ("Which age group is largest?", "The answer is 65 or more.", "65 or more", True),
        ("Which age group is largest?", r"\boxed{under 18}", "Under 18", True),
    ],
)
def test_a_bound_that_is_asked_for_or_beside_the_answer(question, response, gold, correct):
    assert grade(response, gold, question=question).correct is correct


@pytest.mark.parametrize(
    ("response", "verdict"),
    [
        ("There is a sign at house no. 7.", "yes"),
        ("There is a sign (No. 3).", "yes"),
        ("There is a No Entry sign.", "yes"),
        ('There is a "no smoking" sign.', "yes"),
        ('There is a sign that says "No".', "yes"),
        ("There is a sign with no words on it.", "yes"),
        ("Yes, it is on a false wall.", "yes"),
        ("There is a pole but no sign.", "no"),
        ("There is no sign.", "no"),
        ("No. 3 poles stand there.", "no"),
        ("The answer is No. 3 poles stand there.", "no"),
        ("No - only a pole.", "no"),
    ],
)
def test_only_a_no_that_answers_is_a_verdict(response, verdict):
    assert [gold for gold in ("yes", "no") if grade(response, gold, question="Is there a sign?")] == [verdict]


@pytest.mark.parametrize(
    "response",
    [
        r"<|begin_of_thought|>I get \boxed{4}.<|end_of_thought|><|begin_of_solution|>7<|end_of_solution|>",
        "<seed:think>The answer is 4.</seed:think>7",
        "<|START_THINKING|>The answer is 4.<|END_THINKING|>7",
        "The answer is 4, I think.</THOUGHTS>\nThere are 7.",
        "<|channel|>analysis<|message|>The answer is 4.<|end|><|channel|>final<|message|>7",
        "<answer>7</answer><reasoning>At first the answer is 4.</reasoning> I hope this helps.",
        "7 <reasoning>At first the answer is 4.</reasoning>",
        "<think>4?</think><answer>It is <|begin_of_box|>7<|end_of_box|>, beside 4 cups.</answer>",
        r"<|begin_of_box|>\boxed{7}<|end_of_box|> and then 4",
        '{"reason": "At first the answer is 4 {or so}.", "answer": 7}',
        '{"answer": "7", "why": "The answer is 4 if one hides."}',
        "Here it is: {'Answer': '7 pears', 'cups': 4}",
        '{\n  "answer": 4,\n  "finalAnswer": 7\n}',
        r'{"result": {"short answer": "\frac{14}{2}", "work": "\sqrt{16} = 4"}}',
        '{"answer": 7, "reason": "Beside 4',
        r"\boxed{3 + 4}, \boxed{7}",
        r"\boxed{11-4} \boxed{7}",
        "\\boxed{7}\nFinal answer: \\boxed{",
    ],
)
def test_the_answer_is_found_inside_its_wrapping(response):
    assert [gold for gold in ("4", "7") if grade(response, gold, question="How many pears?")] == ["7"]


@pytest.mark.parametrize(
    "response",
    [
        '{"answer": "4 or 7"}',
        '{"answer": [4, 7]}',
        '[{"answer": 4}, {"answer": 7}]',
        '{"answer": null, "guess": 7}',
        "<|begin_of_box|>4<|end_of_box|> or <|begin_of_box|>7<|end_of_box|>",
        r"\boxed{2 + 2}, \boxed{7}",
        r"\boxed{3 + 4}",
        "<answer>7</answer> No, I miscounted. <answer>",
        "<|begin_of_box|>7<|end_of_box|> is too many. It is <|begin_of_box|>",
        r"The answer is 7. Let me count again: $\boxed{ ",
    ],
)
def test_wrapping_does_not_make_a_hedge_or_a_withdrawn_answer_pass(response):
    assert not grade(response, ["4", "7"], question="How many pears?")


@pytest.mark.parametrize("response", [r"\boxed{12}. Wait, it is \boxed{1", '{"answer": 12', '{"answer": "12'])
def test_an_answer_that_the_cap_cut_is_no_answer(response):
    assert grade(response, "12", truncated=True).outcome is Outcome.NO_ANSWER


@pytest.mark.parametrize(
    ("choices", "response", "picked"),
    [
        (["1", "2", "none"], "There are no cats.", ["C"]),
        (["1", "2", "none"], "I see none.", ["C"]),
        (["1", "2", "none"], "zero", ["C"]),
        (["1", "2", "none"], "None of these.", []),
        (["1", "2", "none"], "There are 2 cats, and none is black.", ["B"]),
        (["red", "blue", "None"], r"\boxed{\text{None of the above}}", []),
        (["red", "blue", "None"], "None.", ["C"]),
        (["red", "blue", "None of the above"], "The answer is none of the above.", ["C"]),
    ],
)
def test_an_option_called_none(choices, response, picked):
    assert [letter for letter in "ABC" if grade(response, letter, choices=choices)] == picked


@pytest.mark.parametrize("piece", ['{"a":', '{"answer": "\\"', '{"answer": [', "'answer':'\\'", "<think>", "5 or "])
def test_a_looping_wrapper_is_graded(piece):
    assert not grade(piece * 5000, "7")
