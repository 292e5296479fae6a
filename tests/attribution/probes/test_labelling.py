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


@pytest.mark.parametrize(
    ("solved", "uses_text", "causes"),
    [
        (10, True, {"perception": 1, "reasoning": 1}),
        (10, False, {"unclear": 2}),
        (0, True, {"perception": 1, "reasoning": 1}),
        (0, False, {"unclear": 2}),
    ],
)
def test_a_description_counts_only_for_a_student_that_can_work_from_one(serve, tmp_path, solved, uses_text, causes):
    def respond(request):
        if uses_text and "shows a seven" in request.text:
            return completion("7")
        return completion("7" if request.text.startswith("Easy") else "0")

    rows = [
        row
        | {"question": "Easy: which?", "answer": "7", "facts": None, "description": f"It shows a seven, {row['id']}."}
        for row in digit_rows(tmp_path, solved + 2)
    ]
    rows[0] |= {"question": "Hard: which?"}
    rows[1] |= {"question": "Hard: which?", "description": "It shows a riddle."}
    data = write_jsonl(tmp_path / "rows.jsonl", rows)
    gpro_data.mine("m", data, servers=[serve(respond).url], prompt="plain", rollouts=0)
    assert gpro_data.attribute("probe").causes == causes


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
        ("Apple is 7.", {"description": FRUIT, "answer": "14"}, "reasoning"),
        ("Apple is 3.", {"description": FRUIT, "answer": "14"}, "perception"),
        ("I cannot tell.", {"description": FRUIT, "answer": "14"}, "unclear"),
        ("Apple is 7.", {"description": FRUIT}, "perception"),
        ("Apple is 7.", {}, "unclear"),
        ("Apple is 7.", {"facts": [VALUE]}, "reasoning"),
        ("I cannot tell.", {"facts": [VALUE]}, "unclear"),
        ("\\boxed{two bars}", {"facts": [SENTENCE]}, "unclear"),
        ("\\boxed{7}", {"facts": [SENTENCE, VALUE]}, "unclear"),
        ("Answer: 3", {"facts": [SENTENCE, VALUE]}, "perception"),
        ("Answer: 3", {"facts": [SENTENCE], "description": FRUIT}, "perception"),
    ],
)
def test_a_cause_needs_an_answer_that_can_be_checked(failed_row, reply, fields, cause):
    failed_row(reply, **fields)
    assert gpro_data.attribute("probe").causes == {cause: 1}


def test_a_server_that_may_charge_is_asked_the_teachers_facts_only_on_request(failed_row, serve, query):
    failed_row("Answer: 7")
    teacher = serve(lambda request: completion(judgement("perception", visual_facts=[SENTENCE, VALUE])))
    gpro_data.attribute("judge", servers=[teacher.url], skip_audit=True)
    assert query("FROM verified") == []
    gpro_data.attribute("judge", servers=[teacher.url], skip_audit=True, verify=True)
    # One fact could not be checked, so the student is not cleared.
    assert query("SELECT probe_cause, causes.cause FROM verified, causes") == [("unclear", "perception")]


def test_a_teachers_facts_correct_its_labels_if_the_student_is_at_hand(mined, serve, query, monkeypatch):
    def unable(*_):
        raise gpro_data.GproError("No GPU.")

    facts = [{"question": "How many rows are there?", "answer": "9"}]  # The student only ever says 1 to 4.
    teacher = serve(lambda request: completion(judgement("reasoning", visual_facts=facts)))
    options = {"servers": [teacher.url], "limit": 3, "skip_audit": True}
    assert gpro_data.attribute("judge", verify=False, **options).run.causes == {"reasoning": 3}
    with monkeypatch.context() as patch:
        patch.setattr("gpro_data.inference.engine.Engine.start", unable)
        assert gpro_data.attribute("judge", **options).run.causes == {"reasoning": 3}
        with pytest.raises(gpro_data.GproError, match="No GPU"):
            gpro_data.attribute("judge", verify=True, **options)
    assert gpro_data.attribute("judge", **options).causes == {"reasoning": 3}
    used = query("SELECT DISTINCT cause, teacher, subtype, evidence LIKE 'Asked%', solution IS NOT NULL FROM causes")
    assert used == [("perception", "probe", None, True, True)]


def test_a_bug_in_the_grader_is_no_cause(failed_row, monkeypatch):
    failed_row("Apple is 7.", facts=[VALUE])
    break_grader(monkeypatch, "Apple is")
    result = gpro_data.attribute("probe")
    assert (result.causes, result.problems) == ({}, {"a probe could not be graded": 1})


def test_plain_rows_get_causes_and_train_even_where_probes_do_not_decide(student, tmp_path, query):
    def plain(row):
        question = "How many dots are there?" if int(row["id"][1:]) < 4 else "Find x."
        return row | {"facts": None, "question": question, "answer": "9"}

    mine(student, tmp_path, plain)
    assert gpro_data.attribute("probe").causes == {"perception": 4, "unclear": 12}
    kinds = gpro_data.build_curriculum(targets="answers").manifest.kinds
    assert kinds["perception"] and kinds["unlabelled"]


def test_a_limit_follows_the_fair_order(mined, query):
    gpro_data.attribute("probe", limit=5)
    first = query("SELECT sample_id FROM results WHERE result = 'failed' ORDER BY place LIMIT 5")
    assert set(query("SELECT sample_id FROM attributions")) == set(first)
