import pytest

import gpro_data
from support.chat_server import completion, judgement
from support.datasets import digit_rows, write_jsonl
from support.grader_bugs import break_grader

FRUIT = "Apple is 7. Pear is 3."
VALUE = {"question": "What is the value of Apple?", "answer": "7"}
SENTENCE = {"question": "What is drawn?", "answer": "The chart shows two bars, and the left one is taller."}


def mine(student, folder, change):
    rows = [change(row) for row in digit_rows(folder, 16)]
    data = write_jsonl(folder / "rows.jsonl", rows)
    return gpro_data.mine(student, data, prompt="plain", max_new_tokens=8, rollouts=0).run


def test_a_misread_fact_means_perception_and_a_right_one_reasoning(mined, query):
    result = gpro_data.attribute("probe")
    ((said,),) = query("SELECT DISTINCT response FROM responses JOIN runs USING (run_id) WHERE purpose = 'probe'")
    rows = query("SELECT cause, s.facts[1].answer FROM attributions JOIN samples s USING (sample_id)")
    assert {(cause, fact == said) for cause, fact in rows} == {("perception", False), ("reasoning", True)}
    assert len(rows) == result.run.failed


def test_probes_are_not_attempts_and_are_never_asked_twice(mined, query, monkeypatch):
    attempts = query("SELECT count(*) FROM attempts")
    first = gpro_data.attribute("probe")
    monkeypatch.delattr("gpro_data.inference.local.LocalBackend.work")
    assert gpro_data.attribute("probe") == first
    assert query("SELECT count(*) FROM attempts") == attempts


def test_a_description_that_fixes_the_answer_means_perception(student, tmp_path, query, monkeypatch):
    from gpro_data.core.records import Reply
    from gpro_data.inference.tasks import Attempt

    def describe(row):
        readable = int(row["answer"]) % 2
        return row | {"facts": None, "description": f"{row['answer']} dots" if readable else "9 smudges"}

    def read_the_text(self, run, tasks, deliver):
        questions = [task.question for task in tasks]
        assert all(question.pictures for question in questions)
        replies = [Reply(question.text.splitlines()[1][0], "stop", 1) for question in questions]
        deliver([Attempt.graded(q, 0, reply) for q, reply in zip(questions, replies, strict=True)], len(questions))

    mine(student, tmp_path, describe)
    monkeypatch.setattr("gpro_data.inference.local.LocalBackend.work", read_the_text)
    gpro_data.attribute("probe")
    rows = query("SELECT DISTINCT cause, description LIKE '%dots' FROM attributions JOIN samples USING (sample_id)")
    assert set(rows) == {("perception", True), ("reasoning", False)}


@pytest.fixture
def failed_row(serve, tmp_path):
    """Mines one row, which a served student gets wrong. To any probe it gives `reply`."""

    def mine_row(reply, **fields):
        def respond(request):
            is_mined = request.method != "POST" or request.text.startswith("How tall")
            return completion("\\boxed{0}" if is_mined else reply)

        row = digit_rows(tmp_path, 1)[0] | {"question": "How tall is Apple?", "answer": "7", "facts": None} | fields
        data = write_jsonl(tmp_path / "rows.jsonl", [row])
        gpro_data.mine("m", data, servers=[serve(respond).url], prompt="plain", rollouts=0)

    return mine_row


@pytest.mark.parametrize(
    ("reply", "fields", "cause"),
    [
        ("Apple is 7.", {"description": FRUIT}, "perception"),
        ("Apple is 3.", {"description": FRUIT}, "reasoning"),
        ("I cannot tell.", {"description": FRUIT}, "unclear"),
        ("7.4", {"description": "Apple is 7, to the nearest integer."}, "reasoning"),
        ("Apple is 7.", {"facts": [VALUE]}, "reasoning"),
        ("I cannot tell.", {"facts": [VALUE]}, "unclear"),
        ("\\boxed{two bars}", {"facts": [SENTENCE]}, "unclear"),
        ("\\boxed{7}", {"facts": [SENTENCE, VALUE]}, "unclear"),
        ("Answer: 3", {"facts": [SENTENCE, VALUE]}, "perception"),
        ("Answer: 3", {"facts": [SENTENCE], "description": FRUIT}, "reasoning"),
    ],
)
def test_a_cause_needs_an_answer_that_can_be_checked(failed_row, reply, fields, cause):
    failed_row(reply, **fields)
    assert gpro_data.attribute("probe").causes == {cause: 1}


def test_verify_does_not_clear_the_student_of_a_fact_that_it_could_not_check(failed_row, serve, query):
    failed_row("Answer: 7")
    teacher = serve(lambda request: completion(judgement("perception", visual_facts=[SENTENCE, VALUE])))
    gpro_data.attribute("judge", servers=[teacher.url], verify=True)
    assert query("SELECT probe_cause FROM verified") == [("unclear",)]


@pytest.mark.parametrize("fields", [{"description": FRUIT}, {"facts": [VALUE]}])
def test_a_bug_in_the_grader_is_no_cause(failed_row, monkeypatch, fields):
    failed_row("Apple is 7.", **fields)
    break_grader(monkeypatch, "Apple is")
    result = gpro_data.attribute("probe")
    assert (result.causes, result.problems) == ({}, {"a probe could not be graded": 1})


def test_without_facts_or_description_it_names_the_teachers(student, tmp_path):
    mine(student, tmp_path, lambda row: row | {"facts": None})
    with pytest.raises(gpro_data.GproError, match=r"--teacher gpt-4.*local"):
        gpro_data.attribute("probe")


def test_a_limit_follows_the_fair_order(mined, query):
    gpro_data.attribute("probe", limit=5)
    first = query("SELECT sample_id FROM results WHERE result = 'failed' ORDER BY place LIMIT 5")
    assert set(query("SELECT sample_id FROM attributions")) == set(first)
