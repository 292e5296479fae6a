import shutil

import pytest

import gpro_data
from gpro_data.attribution.failures import PERSON, Label
from gpro_data.core.layout import Layout
from gpro_data.inference.local import LocalBackend
from gpro_data.store.database import Store
from support.chat_server import completion, judgement
from support.datasets import digit_rows, noise_image, write_jsonl

ALL_ATTEMPTS = "SELECT sample_id, rollout, response FROM attempts ORDER BY ALL"


@pytest.fixture
def asked(monkeypatch):
    """The questions that reach the model."""
    questions, real_work = [], LocalBackend.work

    def work(self, run, tasks, deliver):
        tasks = list(tasks)
        questions.extend(task.question.text for task in tasks)
        real_work(self, run, tasks, deliver)

    monkeypatch.setattr(LocalBackend, "work", work)
    return questions


@pytest.fixture
def mine(student):
    return lambda *data, **options: gpro_data.mine(student, data, **{"prompt": "plain", "max_new_tokens": 8} | options)


def test_every_row_gets_a_greedy_attempt_and_only_failures_get_rollouts(mined, query):
    rows = query(
        "SELECT bool_or(correct) FILTER (rollout = 0), list(rollout ORDER BY rollout) FROM attempts GROUP BY sample_id"
    )
    assert len(rows) == 32
    assert {(right, tuple(rollouts)) for right, rollouts in rows} == {(True, (0,)), (False, (0, 1, 2, 3, 4))}
    assert query("FROM attempts JOIN samples USING (sample_id) WHERE correct != (response = answer)") == []


def test_the_pass_rate_is_that_of_really_sampled_rollouts(mined, query):
    by_hand = "SELECT sample_id, avg(correct::INT) FROM attempts WHERE rollout > 0 GROUP BY 1 ORDER BY 1"
    rates = query("SELECT sample_id, pass_rate FROM failures ORDER BY 1")
    assert rates == query(by_hand)
    assert any(0 < rate < 1 for _, rate in rates)  # Despite the top_k of 1 in the model's own settings.


def test_a_rerun_asks_only_what_is_missing(mine, asked, tmp_path, query):
    rows = digit_rows(tmp_path, 9)
    data = write_jsonl(tmp_path / "rows.jsonl", rows[:8])
    mine(data, rollouts=1)
    mine(data, rollouts=1)
    assert len(asked) == 8
    mine(write_jsonl(data, rows), rollouts=1)
    assert asked[8:] == [rows[8]["question"]]
    before = query(ALL_ATTEMPTS)
    failed = mine(rollouts=3).run.failed
    assert set(before) < set(query(ALL_ATTEMPTS))
    assert len(query(ALL_ATTEMPTS)) == 9 + 3 * failed


def test_a_run_that_dies_between_greedy_and_rollouts_ends_like_an_unbroken_one(
    mine, tmp_path, query, monkeypatch, float32
):
    data, real_work = write_jsonl(tmp_path / "rows.jsonl", digit_rows(tmp_path, 12)), LocalBackend.work

    def work(self, run, tasks, deliver):
        def deliver_then_die(results, finished):
            deliver(results, finished)
            if results:
                raise KeyboardInterrupt

        real_work(self, run, tasks, deliver_then_die)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(LocalBackend, "work", work)
        mine(data)
    assert query("SELECT DISTINCT rollout FROM attempts") == [(0,)]
    mine(data)
    mine(data, workspace="unbroken")
    assert query(ALL_ATTEMPTS) == query(ALL_ATTEMPTS, "unbroken")


def test_changed_settings_are_another_run(mine, tmp_path, query):
    data = write_jsonl(tmp_path / "rows.jsonl", digit_rows(tmp_path, 4))
    for options in ({}, {"prompt": "Be quick about it."}, {"max_new_tokens": 9}, {"max_pixels": 3136}, {}):
        mine(data, rollouts=0, **options)
    assert query("SELECT count(DISTINCT run_id), count(*) FROM attempts") == [(4, 16)]


def test_a_limit_is_fair_across_sources_and_a_larger_one_extends_it(mine, asked, tmp_path, query):
    large = write_jsonl(tmp_path / "large.jsonl", digit_rows(tmp_path, 30))
    small = write_jsonl(tmp_path / "small.jsonl", digit_rows(tmp_path, 10, first=30))
    mine(large, small, limit=8, rollouts=0)
    assert query("SELECT source, count(*) FROM results GROUP BY 1 ORDER BY 1") == [("large", 6), ("small", 2)]
    mine(limit=20, rollouts=0)
    assert len(asked) == len(set(asked)) == 20


def test_a_corrected_gold_regrades_without_the_model_and_its_label_goes_stale(mine, asked, tmp_path, query):
    rows = digit_rows(tmp_path, 8)
    data = write_jsonl(tmp_path / "rows.jsonl", rows)
    failed = mine(data).run.failed
    gpro_data.attribute("probe")
    ((row_id, response),) = query("SELECT id, response FROM failures JOIN samples USING (sample_id) LIMIT 1")
    asked.clear()
    write_jsonl(data, [row | {"answer": response} if row["id"] == row_id else row for row in rows])
    assert mine(data).run.failed == failed - 1
    assert asked == []
    assert query("SELECT (SELECT count(*) FROM attributions), (SELECT count(*) FROM stale_labels)") == [(failed - 1, 1)]


def test_a_changed_grader_regrades_stored_responses(mined, query, monkeypatch):
    from gpro_data.grading import Grade, Outcome

    monkeypatch.setattr("gpro_data.data.graders.grader_version", lambda: "lenient")
    monkeypatch.setattr("gpro_data.data.graders.grade", lambda *_, **__: Grade(Outcome.CORRECT, None))
    gpro_data.ingest()
    assert query("SELECT count(*) FROM failures") == [(0,)]


def test_a_response_cut_off_before_its_answer_is_wrong_but_no_failure(mine, tmp_path, query, caplog):
    result = mine(write_jsonl(tmp_path / "rows.jsonl", digit_rows(tmp_path, 4)), max_new_tokens=1)
    assert (result.run.cut_off, result.run.failed) == (4, 0)
    assert query("SELECT DISTINCT correct, finish_reason FROM attempts") == [(False, "length")]
    assert "Raise --max-new-tokens" in caplog.text


def test_a_row_that_cannot_be_asked_is_no_wrong_answer(mine, tmp_path, query):
    rows = digit_rows(tmp_path, 4)
    rows[0]["question"] = "Why? " * 1000
    result = mine(write_jsonl(tmp_path / "rows.jsonl", rows), rollouts=0)
    assert (result.run.answered, result.run.skipped) == (3, {"prompt too long": 1})
    assert query("SELECT position FROM skipped") == [(1,)]


def test_an_edited_image_is_asked_again(mine, asked, tmp_path):
    rows = digit_rows(tmp_path, 4)
    mine(write_jsonl(tmp_path / "rows.jsonl", rows), rollouts=0)
    noise_image("other", (60, 60)).save(tmp_path / rows[2]["image"])
    assert mine(rollouts=0).run.answered == 4
    assert asked[4:] == [rows[2]["question"]]


def test_a_moved_model_folder_keeps_its_results(student, asked, tmp_path):
    data = write_jsonl(tmp_path / "rows.jsonl", digit_rows(tmp_path, 3))
    for model in (student, shutil.copytree(student, tmp_path / "copy")):
        gpro_data.mine(model, data, max_new_tokens=8)
    assert len(asked) == 3


def test_held_out_rows_are_not_mined(mine, tmp_path, query):
    mine(write_jsonl(tmp_path / "rows.jsonl", digit_rows(tmp_path, 20)), holdout=0.4, rollouts=0)
    rows = query("SELECT DISTINCT held_out, sample_id IN (SELECT sample_id FROM attempts) FROM samples ORDER BY 1")
    assert rows == [(False, True), (True, False)]


@pytest.fixture
def served(serve, tmp_path):
    """Mines 8 rows of a student that says 1 in five tokens. Returns the run and the temperatures asked for."""
    data = write_jsonl(tmp_path / "rows.jsonl", digit_rows(tmp_path, 8))

    def respond(request):
        if request.body["max_tokens"] < 5:
            return completion(*["Hm"] * request.body.get("n", 1), finish_reason="length")
        return completion(*["2" if "Think twice" in request.text else "1"] * request.body.get("n", 1), usage=(9, 5))

    def mine(**options):
        server.requests.clear()
        run = gpro_data.mine("student", data, servers=[server.url], **options).run
        return run, {request.body["temperature"] for request in server.requests}

    server = serve(respond)
    return mine


@pytest.mark.parametrize("change", [{"seed": 1}, {"temperature": 0.5}, {"max_new_tokens": 4096}])
def test_other_sampling_settings_repeat_no_greedy_answer_and_pay_for_no_label(served, serve, change):
    teacher = serve(lambda request: completion(judgement()))
    first, _ = served()
    gpro_data.attribute("judge", skip_audit=True, servers=[teacher.url])
    second, temperatures = served(**change)
    assert second.run_id != first.run_id and temperatures == {change.get("temperature", 1)}
    assert second.causes == {"perception": 6}
    assert (
        gpro_data.attribute("judge", skip_audit=True, servers=[teacher.url]).remaining == 0
        and len(teacher.requests) == 6
    )


def test_an_answer_is_not_reused_under_a_cap_that_would_change_it(served):
    outcomes = [served(max_new_tokens=cap, rollouts=0) for cap in (3, 9, 4, 6)]
    assert [(run.cut_off, bool(asked)) for run, asked in outcomes] == [(8, True), (0, True), (8, True), (0, False)]


def test_a_label_follows_its_response_alone_and_a_person_has_the_last_word(served, query):
    def person_says(run, cause):
        Store(Layout.at(None)).write(labels=[Label(cause).row(run.run_id, sample_id, PERSON, PERSON)])

    first, _ = served()
    ((sample_id,),) = query("SELECT min(sample_id) FROM samples WHERE answer = '3'")
    person_says(first, "reasoning")
    second, _ = served(seed=1)
    assert (second.causes, served(prompt="Think twice.")[0].causes) == ({"reasoning": 1}, {})
    person_says(second, "bad_question")
    assert served()[0].causes == {"bad_question": 1}
    person_says(first, None)
    assert served(seed=1)[0].causes == {}


def test_held_out_rows_join_the_models_run_and_never_change_the_latest(served, query):
    first, _ = served(holdout=0.4, prompt="brief", max_new_tokens=50, seed=3, temperature=0.7)
    joined, _ = served(held_out=True)
    assert joined.run_id == first.run_id and first.answered < joined.answered == 8
    apart, _ = served(held_out=True, prompt="plain")
    assert [run.run_id for run in gpro_data.status().runs] == [apart.run_id, first.run_id]
    assert gpro_data.attribute("probe").run.run_id == first.run_id
