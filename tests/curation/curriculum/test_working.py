import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpro_data
from gpro_data.attribution.probes.working import numbers_in
from gpro_data.core.records import Question
from gpro_data.curation.curriculum import working
from gpro_data.curation.curriculum.working import can_be_guessed, condense
from gpro_data.data.curriculum_folder import read_examples
from gpro_data.grading import grade
from gpro_data.prompts.templates import builtin_template
from support.chat_server import completion, judgement
from support.datasets import digit_rows, write_jsonl

QUESTION = Question("What do 2 pens and a pad cost?", ("7",))
SENTENCES = [
    "We need the cost of 2 pens and a pad.",
    "Step 1: A pen is $1.50.",
    "A pad is $4.",
    "So the pad costs $4.00.",
    "2 x 1.50 + 4 = \\boxed{7}",
    "The answer is 7.",
]


@pytest.mark.parametrize(("prompt", "closing"), [("Use \\boxed{}.", "\\boxed{7}"), ("", "The answer is 7.")])
def test_plans_restatements_and_repeats_go_and_the_answer_is_given_as_asked(prompt, closing):
    condensed = condense("\n".join(2 * SENTENCES), QUESTION, prompt)
    assert condensed.splitlines() == ["A pen is $1.50.", "A pad is $4.", "2 x 1.50 + 4 = 7", closing]


def test_an_equation_that_goes_on_in_the_next_line_keeps_its_left_side():
    assert condense("Use the formula.\nTotal\n = 3 + 4\n = 7", QUESTION, "").splitlines()[0] == "Total = 3 + 4 = 7"


@pytest.mark.parametrize("time", ["1:05 P. M.", "1:05 a.m."])
def test_a_time_of_day_does_not_end_its_sentence(time):
    condensed = condense(f"Look it up. At {time} there are 7 boats. That is all.", QUESTION, "")
    assert condensed.splitlines() == [f"At {time} there are 7 boats.", "The answer is 7."]


def test_a_line_of_known_numbers_in_a_new_order_is_working():
    condensed = condense("The values are 9, 7, 1. Sort them:\n1, 7, 9\nThe middle one is 7.", QUESTION, "")
    assert condensed.splitlines() == ["The values are 9, 7, 1.", "1, 7, 9", "The answer is 7."]


@pytest.mark.parametrize(
    "response",
    [
        "The pens cost more, so the answer is 7.",
        "A pad is $4. 4 + 4 = 8. The answer is 7.",
        "3 + 3 = 7. The answer is 7.",
    ],
    ids=["words alone", "working that leads elsewhere", "a false equation"],
)
def test_condensing_never_lends_the_gold_to_working_that_does_not_reach_it(response):
    assert condense(response, QUESTION, "") == ""


@given(st.lists(st.sampled_from(SENTENCES) | st.text("0123456789=.\\{} \nab", max_size=12), max_size=8))
def test_condensed_working_holds_the_answer_before_its_last_line(parts):
    lines = condense(" ".join([*parts, "\n\\boxed{7}"]), QUESTION, "\\boxed").splitlines()
    assert not lines or ("7" in lines[-2] and grade(lines[-1], "7").correct)


@pytest.mark.parametrize(
    ("response", "sound"),
    [
        ("Two pens are $3. $3 + $4 = $7. They cost $7.", True),
        ("Each costs a third. 20 / 3 = 6.67. That rounds to 7.", True),
        ("7 / 100 = 7%. The answer is 7.", True),
        ("x + 3 + 4 = 10 gives x. The answer is 7, as 3 + 4 = 7.", True),
        ("7", False),
        ("7 is the only number in the world that pens are sold in.", False),
        ("They cost $7. The shop opened in a small town long ago.", False),
        ("Two pens are $3. $3 + $5 = $7. They cost $7.", False),
        ("Two pens are $3. 3 + 5 = 8. The answer is 7.", False),
        ("Let me look at the table again. " * 3 + "They cost $7.", False),
    ],
)
def test_a_right_final_answer_is_not_enough(response, sound):
    assert working.is_sound(response, QUESTION) == sound


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        (builtin_template("think"), "3 + 4 = 7.\n\\boxed{7}"),
        ("Put it in <answer> tags.", "3 + 4 = 7.\n<answer>7</answer>"),
        (builtin_template("plain"), "3 + 4 = 7. So the answer is 7."),
        (builtin_template("brief"), "7"),
    ],
)
def test_a_solution_ends_in_the_form_that_the_prompt_asks_for(prompt, expected):
    assert working.in_asked_form("3 + 4 = 7. So the answer is 7.", QUESTION, prompt) == expected


@pytest.mark.parametrize(("style", "kept"), [("condensed", "It shows {} dots.\n"), ("answers", "")])
def test_only_the_targets_of_a_restyled_curriculum_differ(serve, tmp_path, cli, style, kept):
    solution = "Let me look at the picture first. It shows {0} dots. There are {0} of them. The answer is {0}."
    rows = [row | {"solution": solution.format(row["answer"])} for row in digit_rows(tmp_path, 8)]
    student = serve(lambda request: completion("Having counted them all, I make it \\boxed{99}."))
    teacher = serve(lambda request: completion(judgement(solution="")))
    gpro_data.mine("m", write_jsonl(tmp_path / "rows.jsonl", rows), rollouts=0, servers=[student.url])
    gpro_data.attribute("t", skip_audit=True, servers=[teacher.url])
    built = gpro_data.build_curriculum(8)
    assert cli("build-curriculum", "--size", 8, "--targets", style, "--out", "short").code == 0
    whole, short = (read_examples(each, built.manifest.files["train"]) for each in (built.folder, tmp_path / "short"))
    assert [example.question.sample_id for example in short] == [example.question.sample_id for example in whole]
    for example in short:
        assert example.targets == ((kept + "\\boxed{{{}}}").format(*example.question.answers * 2),)
    assert {"answers": "answers alone"}.get(style, style) in (tmp_path / "short" / "README.md").read_text()


@pytest.mark.parametrize(
    ("text", "gold", "guessable"),
    [
        ("Is it higher in 2019 or 2020?", "2019", True),
        ("Is it red or blue?", "Blue", True),
        ("How many bars are 20 or more?", "2", False),
        ("How many bars are 2.5 or more?", "2", False),
        ("How many bars are 2.5 or more?", "5", False),
    ],
)
def test_a_question_offers_its_answer_only_as_a_whole_word(text, gold, guessable):
    assert can_be_guessed(Question(text, (gold,))) is guessable


def test_a_number_has_one_spelling():
    assert numbers_in("0.250, $1,200.50, 3.00, 100 and 10.0") == ["0.25", "1200.5", "3", "100", "10"]
