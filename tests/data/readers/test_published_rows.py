from string import ascii_uppercase

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpro_data.core.errors import RowError
from gpro_data.data.options import split_options
from gpro_data.data.readers.published_rows import mathv360k_row, mulberry_row, virl39k_row
from support.published import mathv360k_record, mulberry_record, virl39k_record


@given(
    st.lists(
        st.sampled_from(["12", "3.5 cm", "point B", "√2", "(1, 2)", "x > 0", "A and C", "两个"]), min_size=2, max_size=7
    ),
    st.sampled_from(["({}) ", "{}. ", "{}) ", "{}: ", "{}．"]),
    st.sampled_from(["\n", " ", "  \n"]),
    st.sampled_from(["", "Choices:\n", "Options:\n", "选项："]),
)
def test_options_are_found_in_every_published_style(options, label, separator, heading):
    question = "A line meets the circle at A. Which is right?"
    listed = separator.join(label.format(letter) + text for letter, text in zip(ascii_uppercase, options, strict=False))
    assert split_options(f"{question}\n{heading}{listed}", "B") == (question, tuple(options))


@pytest.mark.parametrize(
    ("text", "gold"),
    [
        ("Start at A. Walk to B. How far is that?", "12"),
        ("Start at A. Walk to B. Which point is now the nearest?", "B"),
        ("(A) Find x.\n(B) Find y.", "3 and 4"),
        ("Which net folds into a cube?", "C"),
    ],
)
def test_letters_that_are_not_options_stay_in_the_question(text, gold):
    assert split_options(text, gold) == (text, ())


@pytest.mark.parametrize(
    "text",
    [
        "<image>\nHow wide is it?",
        "<image>How wide is it?",
        "How wide is it?",
        "How wide <image>is it?".replace("<image>", "") + "\n<image>",
        "<image>/nBased on the given images, answer the following question.\n\nHow wide is it?",
        "\nThe below problem is with the following images:\n<image>\nHow wide is it?",
        "How wide is it?\nThe above problem is with the following images:\n<image>",
        "<image>\nQuestion: How wide is it?",
        "<image>\nReply with the letter only.\nHow wide is it?",
    ],
)
def test_virl39k_boilerplate_goes(text):
    row = virl39k_row(virl39k_record(1, question=text, answer="\\boxed{\\frac{1}{2}}"))
    assert (row.question, row.answers) == ("How wide is it?", ("\\frac{1}{2}",))


def test_virl39k_spelt_out_newlines_are_mended_but_latex_is_not():
    text = r"<image>If $\\nu \\neq 0$, which? \nA. $\\pi$ \nB. $0$"
    row = virl39k_row(virl39k_record(1, question=text, answer="\\boxed{B}"))
    assert (row.question, row.choices) == (r"If $\nu \neq 0$, which?", (r"$\pi$", "$0$"))
    assert virl39k_row(virl39k_record(1, question=r"Is $a \neq \nabla b$?")).question == r"Is $a \neq \nabla b$?"


def test_virl39k_keeps_several_images_in_their_places():
    text = "Which turns into <image>?\nA. <image>\nB. <image>"
    row = virl39k_row(virl39k_record(1, question=text, answer="\\boxed{A}", image=["a", "b", "c"]))
    assert (row.question, row.choices, row.images) == ("Which turns into <image>?", ("<image>",) * 2, ("a", "b", "c"))


def test_virl39k_twins_and_stand_in_images():
    twins = [virl39k_row(virl39k_record(1, qid=qid)).twin for qid in ("MMK12-a-7", "MMK12Converted-a-7", "MMK12-a-8")]
    assert twins[0] == twins[1] != twins[2]
    assert virl39k_row(virl39k_record(1, source="DeepScaleR")).images == ()


def test_mathv360k():
    row = mathv360k_row(mathv360k_record(1, "Is (A) above (B)?\nChoices:\n(A) no\n(B) yes", "B"))
    assert (row.question, row.choices, row.answers, row.category) == (
        "Is (A) above (B)?",
        ("no", "yes"),
        ("B",),
        "DVQA",
    )
    assert mathv360k_row(mathv360k_record(1, answer="3.10")).answers == ("3.10",)


@pytest.mark.parametrize(
    "before",
    [
        "",
        "Based on the image, directly select the correct answer for the following question:\n",
        "Generate an image description based on the question.\nThen go on.\n### The final answer is: \n\n",
    ],
)
@pytest.mark.parametrize(("said", "gold"), [("B", "B"), ("B: 45", "B"), ("(B) 45.", "B"), ("45.", "45")])
def test_mulberry(before, said, gold):
    row = mulberry_row(mulberry_record(1, f"{before}Question: Find x.\nChoices:\nA: 30\nB: 45", said))
    assert (row.question, row.choices, row.answers) == ("Find x.", ("30", "45"), (gold,))


@pytest.mark.parametrize("heading", ["### Step 2:", "### Rationales:"])
def test_mulberrys_deliberate_wrong_step_is_removed(heading):
    start, good = "### Step 1:\nLook.\n\n", f"{heading}\nThere are 4.\n\n"
    wrong = f"{heading}\nThere are 9.\n\nI think I have made a mistake. Let me rethink it.\n\n"
    clean, reflective = (mulberry_row(mulberry_record(1, working=w)) for w in (start + good, start + wrong + good))
    assert reflective.solution == clean.solution
    assert good in clean.solution


def test_mulberrys_mathvision_folder_is_a_leak():
    with pytest.raises(RowError, match="benchmark leak"):
        mulberry_row(mulberry_record(1, image="mathvision/7.jpg"))


@pytest.mark.parametrize(
    "text",
    [
        "Question: {}\nAnswer with the option's letter from the given choices directly.",
        "Question: {}\nAnswer the question using a single word or phrase.",
        "Question: {}\nAnswer the question with a short answer.",
        "\nFirst perform reasoning, then finally select the question from the choices in the following format: "
        "Answer: xxx.\nQuestion: {}",
    ],
)
def test_mulberrys_upstream_instructions_go(text):
    row = mulberry_row(mulberry_record(1, text.format("Find x.\nChoices:\nA: 30\nB: 45"), "B"))
    assert (row.question, row.choices) == ("Find x.", ("30", "45"))


@pytest.mark.parametrize(
    ("question", "said", "gold"),
    [
        ("How many cubes are there?", "There are 4 cubes.", "4"),
        ("How many objects are left?", "3 objects are left.", "3"),
        ("What color is the bus?", "The bus is dark red.", "dark red"),
        ("What was the share in 2019?", "The share in 2019 was **12.5%**.", "12.5%"),
        ("Which country has the most users?", "India has the most users.", "India"),
        ("Who wrote this book?", "Ann Lee wrote this book.", "Ann Lee"),
        ("Is the sky clear?", "No, it is cloudy.", "No"),
        ("Find x.", "The answer is 7.", "7"),
        ("Find x.\nChoices:\nA: 30\nB: 45", "The value of x is 45.", "B"),
        ("Why?\nChoices:\nA: It is wet.\nB: It is dry.", "It is dry.", "It is dry"),
        ("Which city?", "New York City", "New York City"),
        ("Find y.", "y = 2x + 1", "y = 2x + 1"),
        ("What is the share?", "It is approximately 76%.", None),
        ("Is the sky clear?", "It is cloudy.", None),
        ("What color is the bus?", "The bus is not red.", None),
        ("Which is larger, Oak or Elm?", "Oak is larger.", None),
    ],
)
def test_a_mulberry_gold_that_is_a_sentence_is_cut_to_its_answer_or_rejected(question, said, gold):
    record = mulberry_record(1, f"Question: {question}", said)
    if gold is None:
        with pytest.raises(RowError, match="uncheckable answer"):
            mulberry_row(record)
    else:
        assert mulberry_row(record).answers == (gold,)
