import pytest

import gpro_data
from gpro_data.attribution.teachers import batch_api
from gpro_data.store.database import Store
from support.failures import mine_failures, unaudited
from support.openai_server import MODEL


def label(**options):
    return unaudited(MODEL, batch=True, yes=True, **options)


@pytest.fixture
def assert_each_paid_once(query):
    def check(fake):
        assert query("SELECT count(*) FROM labels") == query("SELECT count(*) FROM failures")
        rows = query("SELECT question, cause FROM attributions JOIN samples USING (sample_id)")
        assert rows and all(cause == fake.cause_of(question) for question, cause in rows)
        assert set(fake.billed.values()) == {1}
        assert query("SELECT dollars, of_which_unsettled FROM spending") == [(pytest.approx(fake.dollars), 0)]

    return check


@pytest.mark.parametrize(("limit", "value"), [("MAX_REQUESTS", 5), ("MAX_BYTES", 90_000)])
def test_files_are_split_and_results_joined_in_any_order(
    mined, openai_at, monkeypatch, assert_each_paid_once, limit, value
):
    monkeypatch.setattr(f"gpro_data.attribution.teachers.batch_api.{limit}", value)
    fake = openai_at(faulty_one_in=4, max_file_bytes=90_000)
    assert label().problems
    assert len(fake.batches) >= 4
    assert_each_paid_once(fake)
    assert not fake.files.keys() & {batch["input_file_id"] for batch in fake.batches}


@pytest.mark.parametrize("ending", ["expired", "partial", "lost"])
def test_only_the_unfinished_rows_of_a_batch_go_again(mined, openai_at, assert_each_paid_once, ending):
    fake = openai_at(endings=[ending])
    label()
    assert len(fake.batches) == (1 if ending == "lost" else 2)
    assert_each_paid_once(fake)


@pytest.mark.parametrize("ending", ["failed", "cancelled"])
def test_a_failed_or_cancelled_batch_stops_the_run_and_keeps_what_it_finished(
    mined, openai_at, assert_each_paid_once, ending
):
    fake = openai_at(endings=[ending])
    with pytest.raises(gpro_data.GproError, match=f"batch_0 ended as {ending}"):
        label()
    label()
    assert_each_paid_once(fake)


def test_a_full_queue_is_learned_or_can_be_stated(mined, openai_at, assert_each_paid_once):
    stated = openai_at(queue_requests=5)
    label(limit=10, queue_tokens=4000)
    assert {batch["status"] for batch in stated.batches} == {"completed"}
    label()
    assert "failed" in {batch["status"] for batch in stated.batches}
    assert_each_paid_once(stated)


@pytest.mark.parametrize("written", [False, True])
@pytest.mark.parametrize("step", [1, 2, 3], ids=["noting", "confirming", "collecting"])
def test_a_crash_at_any_step_never_submits_twice(mined, openai_at, monkeypatch, assert_each_paid_once, step, written):
    fake, real_write, writes = openai_at(), Store.write, []

    def write(self, **tables):
        writes.extend(tables.get("batches", ()))
        if len(writes) < step or written:
            real_write(self, **tables)
        if len(writes) == step:
            raise MemoryError

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(Store, "write", write)
        label()
    label()
    assert len(fake.batches) == 1
    assert_each_paid_once(fake)


def test_rows_in_an_open_batch_are_not_sent_online_and_count_against_the_cap(
    mined, openai_at, monkeypatch, caplog, assert_each_paid_once
):
    fake = openai_at()
    with monkeypatch.context() as patch, pytest.raises(AttributeError):
        patch.delattr(batch_api._Batcher, "_collect_if_ended")
        label(limit=10)
    assert gpro_data.status().open_batches == 1
    with pytest.raises(gpro_data.GproError, match="--max-cost"):
        unaudited(MODEL, yes=True, max_cost=0.1)
    assert fake.dollars == 0
    unaudited(MODEL, yes=True)
    assert "still open" in caplog.text
    label()
    assert_each_paid_once(fake)


def test_a_batch_that_is_refused_holds_back_no_rows_and_no_money(mined, openai_at):
    openai_at(endings=["refused"])
    with pytest.raises(gpro_data.GproError, match="out of quota"):
        label()
    assert (gpro_data.status().open_batches, gpro_data.status().spending) == (0, 0)


def completed(fake):
    return sum(batch["status"] == "completed" for batch in fake.batches)


def test_a_queue_that_other_jobs_filled_for_a_while_is_used_in_full_again(tmp_path, openai_at, assert_each_paid_once):
    mine_failures(tmp_path, 65)
    fake = openai_at(endings=["over the limit"] * 6)
    label()
    assert completed(fake) <= 8
    assert_each_paid_once(fake)


def test_a_small_open_batch_is_not_taken_for_the_queues_limit(tmp_path, openai_at, monkeypatch, assert_each_paid_once):
    mine_failures(tmp_path, 42)
    fake = openai_at(queue_requests=30)
    label(limit=1)
    with monkeypatch.context() as patch, pytest.raises(AttributeError):
        patch.delattr(batch_api._Batcher, "_collect_if_ended")
        label(limit=2)
    fake._work["batch_1"]["polls"] = -3  # It outlasts the refusal of the next one.
    label()
    assert completed(fake) <= 5
    assert_each_paid_once(fake)


def test_a_limit_that_the_refusal_states_is_kept_to(tmp_path, openai_at):
    mine_failures(tmp_path, 30)
    fake = openai_at(queue_requests=10)
    fake.queue_message = "Enqueued token limit reached for m in organization o. Limit: 6,000 enqueued tokens."
    label()
    assert len(fake.batches) - completed(fake) == 1


def test_a_queue_that_stays_full_stops_the_run(tmp_path, openai_at):
    mine_failures(tmp_path, 8)
    fake = openai_at(queue_requests=0)
    with pytest.raises(gpro_data.GproError, match="no room"):
        label()
    assert len(fake.batches) <= 5 and gpro_data.status().spending == 0


def test_rows_whose_results_were_deleted_can_be_sent_again(tmp_path, openai_at, query):
    mine_failures(tmp_path, 3)
    fake = openai_at(endings=["deleted"])
    with pytest.raises(gpro_data.GproError, match="results of batch_0 were deleted"):
        label()
    assert (label().remaining, fake.billed.total()) == (0, 6)
    assert query("SELECT dollars, of_which_unsettled FROM spending") == [(pytest.approx(fake.dollars), 0)]


@pytest.mark.parametrize("comes_back", [True, False], ids=["another project's key", "gone"])
def test_a_batch_that_the_server_does_not_know_blocks_no_rows(tmp_path, openai_at, monkeypatch, comes_back):
    mine_failures(tmp_path, 3)
    fake = openai_at()
    with monkeypatch.context() as patch, pytest.raises(AttributeError):
        patch.delattr(batch_api._Batcher, "_collect_if_ended")
        label()
    fake.batches[0]["id"] = "hidden"
    with pytest.raises(gpro_data.GproError, match="does not know batch_0"):
        label()
    if comes_back:
        fake.batches[0]["id"] = "batch_0"
    assert (label().remaining, len(fake.batches)) == (0, 1 if comes_back else 2)
