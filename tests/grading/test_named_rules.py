import pytest

from gpro_data.grading import Outcome, grade


@pytest.mark.parametrize(
    ("rule", "answer", "gold", "correct"),
    [
        ("exact", "paris", "Paris", True),
        ("exact", "3.0", "3", False),
        ("exact", "3 cm", "3", False),
        ("exact", "1/2", "0.5", False),
        # 5% of the gold, and not of the answer, with the bound included.
        ("relaxed", "105", "100", True),
        ("relaxed", "95", "100", True),
        ("relaxed", "105.1", "100", False),
        ("relaxed", "-104", "-100", True),
        ("relaxed", "100", "-100", False),
        ("relaxed", "41%", "0.4", True),
        ("relaxed", "40%", "40", False),
        ("relaxed", "0", "0", True),
        ("relaxed", "0.001", "0", False),
        ("relaxed", "2019", "2020", True),
        ("relaxed", "YES", "Yes", True),
        ("relaxed", "Peru", "Perú", False),
        ("relaxed", "inf", "100", False),
        # The distance is over the longer text, and exactly half is too much.
        ("anls", "Coca Cola", "coca-cola", True),
        ("anls", "wxyb", "wxyz", True),
        ("anls", "wxab", "wxyz", False),
        ("anls", "wxyzabc", "wxyz", True),
        ("anls", "wxyzabcd", "wxyz", False),
    ],
)
@pytest.mark.parametrize("form", ["{}", "{}.", "I read 77.\n\\boxed{{{}}}", "<think>77</think><answer>{}</answer>"])
def test_a_rule_follows_its_definition(rule, answer, gold, correct, form):
    assert grade(form.format(answer), gold, rule=rule).correct is correct


@pytest.mark.parametrize(
    ("rule", "response", "gold", "correct"),
    [
        ("relaxed", "There were about 104 people.", "100", True),
        ("relaxed", "There were about 110 people.", "100", False),
        ("relaxed", "There were at least 104 people.", "100", False),
        ("relaxed", r"\boxed{104} or \boxed{70}", "100", False),
        ("relaxed", "Yes, it is.", "Yes", True),
        ("anls", "The name on the form is Jon Smith.", "John Smith", True),
        ("anls", "The name on the form is Ann Lee.", "John Smith", False),
        ("exact", "Mt. St. Helens", "Mt. St. Helens", True),
        ("exact", "There are 3.", "3", False),
    ],
)
def test_a_rule_meets_a_sentence(rule, response, gold, correct):
    assert grade(response, gold, question="What is the name on the form?", rule=rule).correct is correct


def test_a_tolerance_never_passes_another_option():
    assert [each for each in ("A", "B", "101") if grade(each, "100", choices=["100", "101"], rule="relaxed")] == ["A"]


def test_a_cut_off_response_has_no_answer_under_a_rule():
    assert grade("104", "100", truncated=True, rule="relaxed").outcome is Outcome.NO_ANSWER
