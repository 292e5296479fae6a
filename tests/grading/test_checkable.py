import pytest

from gpro_data.grading import grade, why_uncheckable

SENTENCE = "The tower would fall over because its base is much narrower than its top"


@pytest.mark.parametrize(
    "gold",
    [
        "0",
        "a",
        "none",
        "B",
        "25°",
        "x ≥ -2",
        "11:20 AM",
        "12.5%-40.0%",
        "Fishing (e.g., trout, cod, etc.)",
        "Rest of the world outside the Union",
        "[North Macedonia, Bosnia and Herzegovina, Trinidad and Tobago, Papua New Guinea, Sri Lanka]",
        r"\frac{\sqrt{3}}{2} \times \left(\sin x + \cos x\right)",
        r"\int_0^1 f(t)\,dt",
        "等腰三角形",
    ],
)
def test_an_ordinary_gold_is_checkable_and_matches_itself(gold):
    assert why_uncheckable(gold) is None
    assert grade(rf"\boxed{{{gold}}}", gold)


@pytest.mark.parametrize(
    ("gold", "reason"),
    [
        (" ", "empty"),
        ("Unanswerable.", "no answer"),
        ("见解析", "no answer"),
        (SENTENCE, "sentence"),
        ("The area of the shaded part is about 12.", "sentence"),
        ("因为两条直线平行所以同位角相等从而两个三角形全等", "sentence"),
        ("It rises. " * 50, "essay"),
    ],
)
def test_a_gold_that_needs_a_reader_is_refused(gold, reason):
    assert reason in why_uncheckable(gold)


def test_any_option_is_checkable():
    assert why_uncheckable(SENTENCE, choices=["It stands", SENTENCE]) is None
    assert why_uncheckable("unanswerable", choices=["yes", "Unanswerable"]) is None
    assert "not among the options" in why_uncheckable("E", choices=["1", "2"])
