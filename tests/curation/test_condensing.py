import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpro_data
from gpro_data.core.records import Question
from gpro_data.curation.curriculum.targets import Target, condense, restyle
from gpro_data.data.curriculum_folder import read_examples
from gpro_data.grading import grade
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


def test_a_line_of_known_numbers_in_a_new_order_is_working():
    condensed = condense("The values are 9, 7, 1. Sort them:\n1, 7, 9\nThe middle one is 7.", QUESTION, "")
    assert condensed.splitlines() == ["The values are 9, 7, 1.", "1, 7, 9", "The answer is 7."]


def test_reasoning_in_words_alone_stays_whole():
    whole = [Target("The red bar reaches higher than the blue one, so the answer is red.", "teacher")]
    assert restyle(whole, "condensed", Question("Which bar is taller?", ("red",)), "") == whole


@given(st.lists(st.sampled_from(SENTENCES) | st.text("0123456789=.\\{} \nab", max_size=12), max_size=8))
def test_a_condensed_target_is_never_longer_or_wrong(parts):
    whole = " ".join([*parts, "\n\\boxed{7}"])
    (target,) = restyle([Target(whole, "data")], "condensed", QUESTION, "\\boxed")
    assert target.text == whole or (len(target.text) < len(whole) and grade(target.text, "7").correct)


@pytest.mark.parametrize(("style", "working"), [("condensed", "It shows 40 dots.\n"), ("answers", "")])
def test_only_the_targets_of_a_restyled_curriculum_differ(serve, tmp_path, cli, style, working):
    solution = "Let me look at the picture first. It shows 40 dots. There are 40 of them. The answer is {}."
    rows = [row | {"solution": solution.format(row["answer"])} for row in digit_rows(tmp_path, 8)]
    student = serve(lambda request: completion("Having counted them all, I make it \\boxed{99}."))
    teacher = serve(lambda request: completion(judgement(solution="")))
    gpro_data.mine("m", write_jsonl(tmp_path / "rows.jsonl", rows), rollouts=0, servers=[student.url])
    gpro_data.attribute("t", servers=[teacher.url])
    built = gpro_data.build_curriculum(8)
    assert cli("build-curriculum", "--size", 8, "--targets", style, "--out", "short").code == 0
    whole, short = (read_examples(each, built.manifest.files["train"]) for each in (built.folder, tmp_path / "short"))
    assert [example.question.sample_id for example in short] == [example.question.sample_id for example in whole]
    for example in short:
        assert example.targets == (f"{working}\\boxed{{{example.question.answers[0]}}}",)
    assert style in (tmp_path / "short" / "README.md").read_text()
