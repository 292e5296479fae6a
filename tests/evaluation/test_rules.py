import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpro_data.core.records import Reply
from gpro_data.evaluation import rules
from gpro_data.evaluation.judging import read_mark
from gpro_data.evaluation.rules import Key
from gpro_data.evaluation.scores import paired_difference

FRACTIONS = ("$\\frac{3}{8}$", "$\\frac{1}{12}$", "$\\frac{5}{12}$")
CATS = ("white five", "white one", "white two", "white one")


def marks(rule, key, responses, finish_reason="stop"):
    return {text: rule(Reply(text, finish_reason, None), key, "What is it?") for text in responses}


@pytest.mark.parametrize(
    ("rule", "key", "right", "wrong"),
    [
        (
            rules.mathvision,
            Key(("6",)),
            [
                "6.",
                "So it is 6.",
                "\\boxed{x = 6.004}",
                "\\boxed{5}, no: \\boxed{12/2}",
                "The answer is 6. Done",
                "\\boxed{6 \\text{ km}}",
                "\\boxed{6^\\circ}",
                "\\boxed{\\frac{12}{2}} cm. So it takes \\frac{12}{2} cm",
            ],
            ["There are 6 digits.", "\\boxed{6.01}", "\\boxed{6} or \\boxed{7}", "", "\\boxed{exit(6)}"],
        ),
        (
            rules.mathvision,
            Key(("8",)),
            ["8", "8 units"],
            ["8 kg", "8 $\\mathrm{m}$", "\\boxed{8 \\text{ cm}}", "8°", "8%", "eight", "**8**", "<answer>8</answer>"],
        ),
        (rules.mathvision, Key(("B",), ("$70 \\mathrm{~cm}$", "$90 \\mathrm{~cm}$")), ["B"], ["90", "\\boxed{90 cm}"]),
        (rules.mathvision, Key(("A",), ("1 and 3", "2")), ["(A)"], ["1 and 3", "Answer: A"]),
        (rules.mathvision, Key(("A",), ("$8: 5$", "2")), ["8:5", "1.6"], ["5:8"]),
        (rules.mathvision, Key(("2.5",)), ["5/2"], ["\\boxed{2\\frac{1}{2}}"]),
        (rules.mathvision, Key(("25\\pi",)), ["25 \\pi", "78.54"], ["25π", "78.5"]),
        (
            rules.mathvision,
            Key(("C",), FRACTIONS),
            ["C", "c.", "I pick (C).", "\\boxed{\\text{(C)}}", "\\boxed{5/12}", "\\boxed{0.42}", "C\nbecause"],
            ["B", "\\boxed{C} but then B.", "\\boxed{3/8}"],
        ),
        (rules.mathvision, Key(("(1,\\sqrt{2})",)), ["\\boxed{(1, 1.41)}"], ["\\boxed{(1.41, 1)}"]),
        (
            rules.mathvista,
            Key(("7",), kind="integer"),
            ["There are 7 left.", "\\boxed{7.9}", "seven"],
            ["6.99", "7 or 8", "no idea"],
        ),
        (rules.mathvista, Key(("1.2",), kind="float", precision=1), ["d is 1.24 cm."], ["1.26", "1", "\\boxed{6/5}"]),
        (
            rules.mathvista,
            Key(("white one",), CATS, "text"),
            ["(B)", "The answer is D.", "white one", "whit on"],
            ["A", "white two", ""],
        ),
        (rules.mathvista, Key(("[2014, 2016]",), kind="list"), ["[2014, 2016]"], ["[2014]"]),
        (
            rules.dynamath,
            Key(("2.0944",), kind="float"),
            ["2.094", "It is 2.094 cm.", "\\boxed{0.6667\\pi}"],
            ["2.09", "2.1", "\\boxed{9e999}", "\\boxed{\\frac{2\\pi}{3}}"],
        ),
        (rules.dynamath, Key(("A",), kind="multiple choice"), ["A", "The answer is option A.", "I pick (A)."], ["B"]),
        (
            rules.dynamath,
            Key(("Sep",), kind="text"),
            ["September", "Not Oct: \\boxed{\\text{Sep}}"],
            ["Se", "Sep is cool, so \\boxed{Oct}", "Sep is cool.\nOct is the warmest."],
        ),
    ],
)
def test_each_benchmarks_rule(rule, key, right, wrong):
    assert marks(rule, key, right + wrong) == dict.fromkeys(right, True) | dict.fromkeys(wrong, False)


@pytest.mark.parametrize("rule", [rules.by_grader, rules.mathvision, rules.mathvista, rules.dynamath])
def test_a_response_cut_off_before_its_answer_is_wrong(rule):
    key = Key(("6",), kind="integer" if rule is rules.mathvista else "float")
    assert list(marks(rule, key, ["One side is 6", "\\boxed{6}. To check, we"], "length").values()) == [False, True]


@given(
    st.lists(
        st.sampled_from(["\\boxed{", "}", "(", ")", ",", "A", "1", "9e999", "/0", "^", " is ", ".", "=", "\n", "∞"]),
        max_size=12,
    )
)
def test_no_response_breaks_a_rule(parts):
    for rule, key in [
        (rules.mathvision, Key(("C",), FRACTIONS)),
        (rules.mathvision, Key(("(1,2)",))),
        (rules.mathvista, Key(("7",), kind="integer")),
        (rules.mathvista, Key(("white one",), CATS)),
        (rules.dynamath, Key(("0.5",), kind="float")),
    ]:
        assert rule(Reply("".join(parts), "stop", None), key, "") in (True, False)


def test_a_judges_mark_is_read_only_when_it_is_one():
    replies = {
        "1": 1,
        "0.5": 0.5,
        "**Mark: 0.7**.": 0.7,
        "<think>0</think> 1.0": 1,
        "10": None,
        "1/2": None,
        "1.5": None,
        "-1": None,
        "Fine": None,
    }
    assert {reply: read_mark(reply) for reply in replies} == replies


def test_the_paired_interval_covers_the_truth_when_questions_about_one_image_move_together():
    rng, covered = random.Random(0), 0
    for _ in range(300):
        images = [(rng.random() < 0.4, rng.random() < 0.6) for _ in range(30)]
        before, after = (
            [
                {"position": 5 * n + k, "group_id": n, "score": image[side]}
                for n, image in enumerate(images)
                for k in range(5)
            ]
            for side in (0, 1)
        )
        change = paired_difference(before, after)
        covered += change.low <= 20 <= change.high
    assert 0.91 < covered / 300 < 0.99
