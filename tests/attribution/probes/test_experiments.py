import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpro_data.attribution.failures import Failure
from gpro_data.attribution.probes.labelling import design_experiment
from gpro_data.attribution.probes.tables import cells_in
from gpro_data.attribution.probes.verification import verification
from gpro_data.attribution.probes.wording import one_step, only_looks
from gpro_data.core.records import Cause, Fact, Picture, Question, Reply

PICTURES = (Picture("digest", bytes),)
PRICES = "pear | $2.57\nprickly pear | $3.45\nplum | $4.10\nfig | $1.20"
SCORES = "Name | Score\nAda | 14\nBo | 17\nCy | 17\nDi | 21\nEd | 11"
SALES = "| Shop | 2019 | 2020 |\n|---|---|---|\n| Lima | 31 | 47 |\n| Rome | 52 | 68 |"
LEAVES = "Stem | Leaf\n4 | 1, 5, 5\n5 | 3"
PEARS = "How much do 2 pears cost?", "5.14"
MEAN = "What is the mean of the scores?", "16"


def conclude(experiment, readings):
    """`readings` holds the student's reply for a word of each probe. It must be asked exactly those."""
    asked = [next(name for name in readings if name in question.text) for question in experiment.questions]
    assert asked == list(readings)
    return experiment.conclude([Reply(reply, "stop", 1) for reply in readings.values()])


def probe(question, gold, response, table="", **readings):
    failure = Failure(Question(question, (gold,), pictures=PICTURES), response)
    return conclude(design_experiment(failure, table, lambda: None), readings)


@pytest.mark.parametrize(
    ("question", "looks"),
    [
        ("How many red cars are there?", True),
        ("<image>\nHow many people are in the photo?", True),
        ("What was Sudan's male population in 2019?", True),
        ("What is the percentage for Norway?", True),
        ("What colour is the bus?", True),
        ("What is the value of x?", False),
        ("What is the value of AB?", False),
        ("What is the perimeter of this parallelogram?", False),
        ("How many more cars are there?", False),
        ("Remove 2 cubes. How many cubes are there?", False),
        ("What was the highest price in 2019?", False),
        ("What is the value of Oak plus Elm?", False),
        ("图中有几个三角形?", False),
    ],
)
def test_only_plain_reading_or_counting_is_taken_for_a_look(question, looks):
    assert only_looks(question) == looks


@pytest.mark.parametrize(
    ("question", "names", "operation"),
    [
        ("What is the average of UK, Germany and New Zealand?", ("UK", "Germany", "New Zealand"), "mean"),
        (
            "Ann read a lot. How many more pages did Ann read on Monday than on Friday?",
            ("Monday", "Friday"),
            "difference",
        ),
        ("What is the ratio of 2019 to 2020?", ("2019", "2020"), "ratio"),
        ("Together, how many cans did Max and Eve collect?", ("Max", "Eve"), "sum"),
        ("What was the total from 2015 to 2017?", None, None),
        ("What is the sum of Oak and Elm, divided by 2?", None, None),
        ("What is the difference between the highest values of Peru and Chile?", None, None),
        ("What is the ratio of AB to CD?", None, None),
        ("What is the sum of the angles A and B?", None, None),
    ],
)
def test_a_question_is_split_only_if_one_step_joins_its_names(question, names, operation):
    step = one_step(question)
    assert ((step.names, step.operation.name) if step else (None, None)) == (names, operation)


@given(st.permutations(range(1, 30)), st.integers(1, 9), st.sampled_from(["sum", "gap", "mean"]))
def test_the_gold_clears_right_readings_and_exposes_a_wrong_one(values, slip, operation):
    first, second = sorted(values[:2], reverse=True)
    gold = {"sum": first + second, "gap": first - second, "mean": (first + second) / 2}[operation]
    asked = f"What is the {operation} of Peru and Chile?", str(gold), "999"
    assert probe(*asked, Peru=f"{first}.", Chile=f"It is {second}").cause == "reasoning"
    assert probe(*asked, Peru=f"{first + slip}.", Chile=f"{second}").cause == "perception"


@pytest.mark.parametrize(
    ("peru", "cause", "evidence"),
    [
        ("3", "reasoning", "Peru as 3, Chile as 5. That makes Peru the answer"),
        ("8", "perception", "does not make Peru"),
        ("5", "perception", "does not make Peru"),
        ("Green.", "unclear", '"Green."'),
        ("3 or 4", "unclear", "no one number"),
    ],
)
def test_a_comparison_is_checked_against_the_readings(peru, cause, evidence):
    label = probe("Which is lower, Peru or Chile?", "Peru", "Chile.", Peru=peru, Chile="5")
    assert label.cause == cause and evidence in label.evidence


@pytest.mark.parametrize(
    ("asked", "table", "response", "readings", "cause", "evidence"),
    [
        (PEARS, PRICES, "A pear costs $2.57, so 2 * 2.57 = 5.24.", {}, "reasoning", "comes to 5.14"),
        (PEARS, PRICES, "A pear costs $3.45, so 2 * 3.45 = 6.90.", {}, "perception", "value of prickly pear"),
        (PEARS, PRICES, "A pear costs $2.87, so 2 * 2.87 = 5.74.", {}, "perception", "2.87, which is not in"),
        (PEARS, PRICES, "4.10", {"pear": "$2.57."}, "reasoning", "pear is $2.57"),
        (PEARS, PRICES, "4.10", {"pear": "2.05"}, "perception", '($2.57), it said "2.05"'),
        (PEARS, PRICES, "4.10", {"pear": "A fruit."}, "unclear", "no number"),
        (PEARS, PRICES.replace("$2.57", "\ufffd"), "4.10", {}, "unclear", "No probe"),
        (MEAN, SCORES, "They are 14, 17, 21, 11. The answer is 15.75.", {}, "perception", "copies the values"),
        (MEAN, SCORES, "They are 14, 17, 17, 21, 11. The answer is 17.", {}, "reasoning", "Di is 21"),
        (("Who has the highest score?", "Di"), SCORES, "Bo", {"Bo": "17", "Di": "12"}, "perception", "(21)"),
        (("How much does Rome show for 2020?", "68"), SALES, "47", {}, "perception", "Rome under 2020 is 68"),
        (("How many are at least 40?", "4"), LEAVES, "Stem 4 has 2 leaves. Answer: 3", {}, "perception", "1, 5, 5"),
        (("How many are at least 40?", "4"), LEAVES, "Stem 4 has 3 leaves. Answer: 3", {}, "reasoning", "counts 3"),
        (("What is the largest number?", "53"), LEAVES, "5", {}, "unclear", "No probe"),
        (("Which colour is the longest row?", "blue"), SCORES, "red", {}, "unclear", "No probe"),
    ],
)
def test_a_table_checks_the_response_and_then_the_student(asked, table, response, readings, cause, evidence):
    label = probe(*asked, response, table, **readings)
    assert label.cause == cause and evidence in label.evidence
    assert label.wrong_passage is None or label.wrong_passage in response


@pytest.mark.parametrize(
    ("text", "cells"),
    [
        ('A chart of "Fruit". Apple is 7, Pear is 3.5 and that is all.', []),
        ('A chart of "Fruit". Apple is 7, Pear is 3.5.', ["Apple is 7", "Pear is 3.5"]),
        ('{"Apple": 7, "Pear": 3}', ["Apple is 7", "Pear is 3"]),
        ("Year\tkg\n2020\t16", ["Year 2020 is 16"]),
        ("Peru | 31 | 47\nChile | 52 | 68", []),
        ("Two circles stand beside a square.", []),
    ],
)
def test_labelled_values_are_found_in_tables_and_statements(text, cells):
    assert list(map(str, cells_in(text))) == cells


@pytest.mark.parametrize(
    ("response", "cause", "subtype"),
    [
        ("They are 7 and 8, and 7 \\times 8 = 54. The answer is 54.", "reasoning", "calculation"),
        ("So 7 * 8 = 54. No, that is 56. Half of it is \\boxed{28}", "reasoning", None),
        ("They are 7 and 9, and 7 * 9 = 62. The answer is 62.", "unclear", None),
    ],
)
def test_right_readings_clear_only_working_that_uses_them(response, cause, subtype):
    label = probe("What is the product of Oak and Elm?", "56", response, Oak="7", Elm="8")
    assert (label.cause, label.subtype) == (cause, subtype)


@pytest.mark.parametrize("response", ["The sides give 7 * 8 = 54. The answer is 54.", "I cannot tell."])
def test_a_false_equation_or_a_missing_answer_is_no_cause_by_itself(response):
    assert probe("Find the area.", "56", response).cause == "unclear"


@given(st.text("0123456789 .,:|=+-?\n\ufffdPeru", max_size=60), st.text("0123456789 .,:|\n\ufffdPeru", max_size=60))
def test_any_response_and_table_give_a_label_with_evidence(response, table):
    question = Question("What is the sum of Peru and Chile?", ("7",), pictures=PICTURES)
    experiment = design_experiment(Failure(question, response), table, lambda: None)
    label = experiment.conclude([Reply(response, "stop", 1)] * len(experiment.questions))
    assert label.cause and label.evidence


@pytest.mark.parametrize(
    ("response", "judged", "readings", "cause"),
    [
        ("9", "reasoning", {"Oak": "5"}, "perception"),
        ("9", "perception", {"Oak": "4"}, "reasoning"),
        ("Oak is 4, and twice that is 9.", "reasoning", {}, "reasoning"),
        ("Oak is 5, and twice that is 10.", "perception", {"Oak": "4"}, "unclear"),
        ("Oak is 5, and twice that is 10.", "reasoning", {"Oak": "5"}, "perception"),
    ],
)
def test_probes_overrule_a_teacher_but_not_the_response(response, judged, readings, cause):
    question = Question("What is twice Oak?", ("8",), pictures=PICTURES)
    failure = Failure(question, response, facts=(Fact("How tall is Oak?", "4"),))
    assert conclude(verification(failure, Cause(judged)), readings).cause == cause
