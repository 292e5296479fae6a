import pytest
import torch

import gpro_data
from gpro_data.models.backbone.families.qwen import Qwen25VL
from gpro_data.models.backbone.prefill import PromptReader
from gpro_data.models.decoding.batch import Batch
from support.datasets import digit_rows, write_jsonl

ALL_ATTEMPTS = "SELECT sample_id, rollout, response FROM attempts ORDER BY ALL"


@pytest.fixture
def mine(student, tmp_path, float32):
    rows = digit_rows(tmp_path, 40)
    data = write_jsonl(tmp_path / "rows.jsonl", [row | {"image": rows[n // 4]["image"]} for n, row in enumerate(rows)])
    return lambda workspace=None: gpro_data.mine(student, data, prompt="plain", max_new_tokens=8, workspace=workspace)


def test_each_image_is_encoded_once_and_each_prompt_read_once(mine, monkeypatch):
    encoded, read, real_encode, real_read = [], [], Qwen25VL.encode_rest, PromptReader.read
    monkeypatch.setattr(Qwen25VL, "encode_rest", lambda *given: encoded.append(1) or real_encode(*given))
    monkeypatch.setattr(
        PromptReader, "read", lambda self, rows, *rest: read.extend(rows) or real_read(self, rows, *rest)
    )
    assert mine().run.failed > 0
    assert (len(encoded), len(read)) == (10, 40)


def test_mining_takes_over_the_answers_of_an_evaluation(mine, student, tmp_path, monkeypatch, query):
    gpro_data.evaluate(student, data=tmp_path / "rows.jsonl", prompt="plain", max_new_tokens=8)
    with monkeypatch.context() as patch:
        patch.delattr(PromptReader, "read")
        gpro_data.mine(student, tmp_path / "rows.jsonl", prompt="plain", max_new_tokens=8, rollouts=0)
    mine()
    mine("never evaluated")
    assert query(ALL_ATTEMPTS) == query(ALL_ATTEMPTS, "never evaluated")


def test_it_shows_a_sign_of_life_before_the_first_answer(mine, monkeypatch, capsys):
    monkeypatch.setattr("gpro_data.core.console.LOG_EVERY_SECONDS", 0)
    mine()
    assert "Mining: 0/40 rows, starting" in capsys.readouterr().err


def test_batches_shrink_when_memory_runs_out_and_the_results_are_the_same(mine, monkeypatch, query):
    mine("roomy")

    def cramped(function, most):
        def call(first, items, *arguments, **options):
            if len(items) > most:
                raise torch.OutOfMemoryError
            return function(first, items, *arguments, **options)

        return call

    monkeypatch.setattr(Batch, "run", cramped(Batch.run, 7))
    monkeypatch.setattr(PromptReader, "read", cramped(PromptReader.read, 10))
    mine("cramped")
    assert query(ALL_ATTEMPTS, "cramped") == query(ALL_ATTEMPTS, "roomy")


@pytest.mark.parametrize("fits_alone", [False, True])
def test_a_row_that_does_not_fit_is_tried_alone_at_the_end_and_later_windows_are_whole(mine, monkeypatch, fits_alone):
    real_read, sizes, too_large = PromptReader.read, [], []

    def read(self, messages, *arguments):
        sizes.append(len(messages))
        too_large[:] = too_large or messages[:1]
        if too_large[0] in messages and not (fits_alone and len(sizes) > 11):
            raise RuntimeError("DefaultCPUAllocator: can't allocate memory")
        return real_read(self, messages, *arguments)

    monkeypatch.setattr(PromptReader, "read", read)
    monkeypatch.setattr("gpro_data.inference.local.MAX_ROWS", 8)
    run = mine().run
    assert (run.answered, run.skipped) == ((40, {}) if fits_alone else (39, {"out of memory": 1}))
    assert sizes == [8, 4, 2, 1, 1, 2, 4, 8, 8, 8, 8, 1]


def test_rows_device_and_memory_are_said_before_loading(mine, caplog):
    caplog.set_level("INFO")
    mine()
    assert "40 of 40 rows to mine" in caplog.messages[0]
    assert "in float32: it needs at least" in caplog.messages[1]


def test_a_7b_model_without_a_gpu_gets_advice_before_anything_is_downloaded(cli, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    outcome = cli("mine", "--model", "qwen2.5-vl-7b")
    assert outcome.code == 1 and "needs a GPU with 19.1 GB" in outcome.err and "--server" in outcome.err
    monkeypatch.setenv("GPRO_DEVICE", "cpu")
    monkeypatch.setattr("gpro_data.models.devices.free_bytes", lambda device: 80 * 10**9)
    assert "does not fit on cpu" in cli("mine", "--model", "qwen2.5-vl-72b").err
