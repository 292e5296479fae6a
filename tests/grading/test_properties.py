"""What holds for any input."""

import subprocess
import sys
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpro_data.grading import Outcome, grade, why_uncheckable
from support.grader_bugs import break_grader

quick = settings(derandomize=True, max_examples=150, deadline=None, database=None)
FRAGMENTS = [
    *"0179.,:;-+*/^_!%°=<≥±()[]{}|$ \n\\&xAB√π∞²½ſİ或二\u0301",
    *[r"\boxed{", r"\frac", r"\text{", r"\sin", r"\log_", r"\binom", r"\{", r"\}", "<answer>", "</answer>"],
    *[
        "answer is ",
        " or ",
        " and ",
        "not ",
        "yes",
        "one ",
        " cm",
        " million",
        "1e999",
        "Oak",
        "<AND>",
        " so ",
    ],
]
noise = st.one_of(st.text(max_size=40), st.lists(st.sampled_from(FRAGMENTS), max_size=14).map("".join))
templates = st.sampled_from(["{}", "It is {}.", "Answer: {}", "\\boxed{{{}}}", "<answer>{}</answer>"])
integers = st.integers(-(10**15), 10**15)


@quick
@given(noise, noise, st.lists(noise, max_size=3), noise, st.booleans())
def test_any_text_gets_a_grade(response, gold, choices, question, truncated):
    result = grade(response, gold, choices=choices, question=question, truncated=truncated)
    assert (result.extracted is None) == (result.outcome is Outcome.NO_ANSWER)
    why_uncheckable(gold, choices=choices)


@quick
@given(templates, integers, integers)
def test_an_integer_matches_only_itself(template, value, other):
    assert grade(template.format(f"{value:,}"), str(value))
    assert grade(template.format(other), str(value)).correct == (other == value)


@quick
@given(templates, st.integers(1, 10**6), st.integers(1, 4))
def test_a_decimal_differs_from_its_neighbour(template, digits, places):
    value, neighbour = (Decimal(number).scaleb(-places) for number in (digits, digits + 1))
    assert grade(template.format(f"{value}0"), str(value))
    assert not grade(template.format(neighbour), str(value))


@quick
@given(templates, st.fractions(-50, 50, max_denominator=40), st.integers(1, 9))
def test_a_fraction_matches_its_multiples(template, value, factor):
    response = template.format(rf"\frac{{{value.numerator * factor}}}{{{value.denominator * factor}}}")
    assert grade(response, str(value))
    assert not grade(response, str(value + 1))


@quick
@given(st.integers(-9, 9), st.integers(-9, 9))
def test_a_product_matches_its_expansion(a, b):
    gold = f"(x{a:+})(x{b:+})"
    assert grade(rf"\boxed{{x^2{a + b:+}x{a * b:+}}}", gold)
    assert not grade(rf"\boxed{{x^2{a + b:+}x{a * b + 1:+}}}", gold)


@quick
@given(
    templates,
    st.lists(st.integers(0, 99).map(str), min_size=2, max_size=6, unique=True),
    st.sampled_from([", ", " or ", " and ", "; ", " "]),
)
def test_listing_numbers_never_wins(template, numbers, joiner):
    assert not grade(template.format(joiner.join(numbers)), numbers)


@pytest.mark.parametrize("gold", ["341", "x + 341", "(1, 341)", "B", "Oak", "yes"])
@pytest.mark.parametrize(
    "response",
    [
        r"\boxed{9^{9^{9^9}}}",
        r"\boxed{\binom{999999}{500000}}",
        r"\boxed{99999999!}",
        r"\boxed{1E999999}",
        r"\boxed{(x+1)^{99999999}}",
        r"\boxed{1/0}",
        pytest.param(r"\boxed{" + "(" * 140 + "1" + ")" * 140 + "}", id="deep brackets"),
        *[
            pytest.param(piece * 20_000, id=f"repeated {piece!r}")
            for piece in [
                "9",
                "(",
                "1, ",
                "a ",
                "\n",
                "*",
                "A or ",
                r"\boxed{",
                "<answer>",
                "answer is ",
                "1. ",
            ]
        ],
    ],
)
def test_enormous_answers_are_cut_short(response, gold):
    assert not grade(response, gold)


def test_a_response_is_never_run_as_code(tmp_path):
    marker = tmp_path / "ran"
    code = f"__import__('pathlib').Path('{marker}').touch()"
    for gold in ("1", "x + 1", code):
        grade(rf"\boxed{{{code}}}", gold)
    assert not marker.exists()


def test_grading_loads_no_heavy_library():
    script = (
        "import sys; from gpro_data.grading import grade; assert grade('x+x', '2x');"
        "assert not {'sympy', 'math_verify', 'numpy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_stray_accent_is_not_a_word():
    assert grade("It is Elm \u0301 .", "Oak", question="Which tree?").outcome is Outcome.WRONG


def test_a_bug_in_the_grader_fails_the_test_that_meets_it(monkeypatch):
    monkeypatch.delattr("gpro_data.grading.grader.read_prose")
    with pytest.raises(NameError):
        grade("It is Elm.", "Oak")


def test_outside_tests_a_bug_in_the_grader_is_logged_and_gives_no_verdict(monkeypatch, caplog):
    break_grader(monkeypatch, "Oak")
    assert grade("It is Oak.", "Oak").outcome is Outcome.UNGRADED
    assert "The grader has a bug" in caplog.text
