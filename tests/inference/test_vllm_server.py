"""vLLM needs a GPU, so a stand-in takes its flags. In one test it hands over to a real `transformers serve`."""

import os
import resource
import signal
from contextlib import suppress
from types import SimpleNamespace

import psutil
import pytest
import torch
import transformers as hf
from PIL import Image

import gpro_data
from gpro_data.core.layout import Layout
from gpro_data.data.images.pixels import prepare_image
from gpro_data.inference import engine, vllm_server
from gpro_data.inference.vllm_server import Spread, processor_settings, spread_over
from gpro_data.models.catalog import resolve_model
from support import vllm_stand_in
from support.datasets import digit_rows, noise_image, picture, write_jsonl
from support.processes import alive, script, wait_for
from support.training import Killed, train

pytestmark = pytest.mark.usefixtures("impatient")


@pytest.fixture
def calls(tmp_path, monkeypatch):
    return vllm_stand_in.install(tmp_path, monkeypatch)


@pytest.fixture
def data(tmp_path):
    return write_jsonl(tmp_path / "rows.jsonl", digit_rows(tmp_path, 12))


@pytest.fixture
def gpus(monkeypatch):
    def have(count, gigabytes=80):
        monkeypatch.setattr("gpro_data.models.devices.gpus_in_use", lambda: list(range(count)))
        card = SimpleNamespace(total_memory=gigabytes * 2**30)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda gpu: card)

    return have


def all_end(calls):
    processes = []
    for pid in (pid for call in calls for pid in call["pids"]):
        with suppress(psutil.NoSuchProcess):
            processes.append(psutil.Process(pid))
    return wait_for(lambda: not alive(processes), 30)


def test_mine_starts_it_on_every_gpu_and_stops_it_and_a_rerun_starts_nothing(student, data, calls, gpus, monkeypatch):
    gpus(4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    assert gpro_data.mine(student, data, max_pixels=50_176).run.solved == 3
    (call,) = calls()
    expected = {
        "--host": "127.0.0.1",
        "--data-parallel-size": "4",
        "--tensor-parallel-size": "1",
        "--generation-config": "vllm",
        "--mm-processor-kwargs": '{"size": {"shortest_edge": 784, "longest_edge": 50176}}',
    }
    assert call["model"] == str(student) and expected.items() <= call["options"].items()
    assert {"CUDA_VISIBLE_DEVICES": "4,5,6,7", "VLLM_NO_USAGE_STATS": "1"}.items() <= call["variables"].items()
    assert all_end(calls())
    for chosen in ("vllm", "builtin"):
        assert gpro_data.mine(student, max_pixels=50_176, engine=chosen).run.answered == 12
    assert len(calls()) == 1


def test_later_stages_go_on_from_it_with_or_without_vllm(student, data, calls, gpus, query):
    gpus(1)
    mined = gpro_data.mine(student, data, prompt="plain", max_new_tokens=4).run
    assert gpro_data.attribute("probe").causes
    assert gpro_data.evaluate(data=data, prompt="plain", max_new_tokens=4)[0].model.questions == 12
    assert len(calls()) == 3 and all_end(calls())
    gpus(0)  # As on another machine.
    checkpoint = train(gpro_data.build_curriculum().folder, ppo={"steps": 0}).checkpoint
    gpus(1)
    started = len(calls())
    gpro_data.evaluate(checkpoint, data=data)
    assert len(calls()) == started, "a checkpoint and its base are both asked by the built-in engine"
    assert query("SELECT count(*) FROM runs WHERE purpose = 'evaluate'") == [(3,)]
    with pytest.raises(gpro_data.GproError, match="cannot run a checkpoint"):
        gpro_data.mine(checkpoint, engine="vllm")
    assert (
        gpro_data.mine(student, prompt="plain", max_new_tokens=4, loader=gpro_data.ModelLoader()).run
        == (gpro_data.status().runs[0])
    )
    assert query("SELECT run_id FROM runs WHERE purpose = 'mine'") == [(mined.run_id,)]


def test_improve_mines_on_it_with_one_gpu_and_stops_it_before_training(student, data, calls, gpus, monkeypatch):
    def stop_here(**given):
        assert calls() and all_end(calls())
        raise Killed

    gpus(1)
    monkeypatch.setattr("gpro_data.pipeline.improve.train", stop_here)
    with pytest.raises(Killed):
        gpro_data.improve(student, data, prompt="plain", max_new_tokens=4)


def test_a_local_teacher_runs_on_it_and_its_crash_marks_no_row(mined, student, calls, gpus, monkeypatch, query):
    gpus(1)
    monkeypatch.setenv("STAND_IN", "only fails")
    with pytest.raises(gpro_data.GproError, match="left undone"):
        gpro_data.attribute(str(student), limit=3, skip_audit=True)
    assert query("FROM labels") == [] and len(calls()) == 1 and all_end(calls())


def test_a_model_is_packed_into_4_bits_only_if_it_does_not_fit_on_all_the_gpus(student, calls, gpus):
    layout = Layout.at(None)
    packed = resolve_model(student, layout).in_four_bits(True)
    for count, on_vllm in ((1, False), (2, True)):
        gpus(count, gigabytes=1.5 * packed.parameters / 2**30)
        chosen = engine.engine_for(packed, layout, engine.EngineOptions())
        assert (chosen.is_vllm, chosen.spec.four_bit) == (on_vllm, not on_vllm)


def test_a_run_that_was_mined_without_it_goes_on_without_it(mined, calls, gpus):
    gpus(1)
    assert gpro_data.attribute("probe").causes and not calls()


def test_more_requests_are_in_flight_than_the_usual_limit_of_files_allows(student, tmp_path, calls, gpus, monkeypatch):
    gpus(2)
    monkeypatch.setattr(vllm_server, "REQUESTS_PER_REPLICA", 60)
    monkeypatch.setenv("STAND_IN_WAITS_FOR", "120")
    data = write_jsonl(tmp_path / "rows.jsonl", [{"question": f"What is {n}?", "answer": "1"} for n in range(120)])
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 40, limits[1]))
    try:
        assert gpro_data.mine(student, data, columns={"image": ""}).run.solved == 120
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_failed_start_shows_the_log_and_its_first_error(student, data, calls, cli, monkeypatch):
    monkeypatch.setenv("STAND_IN", "fails to start")
    outcome = cli("mine", "--model", student, "--data", data, "--engine", "vllm")
    *log, error = outcome.err.splitlines()
    assert outcome.code == 1 and vllm_stand_in.CRASH in "\n".join(log)
    assert "--engine builtin" in error and error.endswith("(ValueError: No available memory for the cache blocks.)")
    assert all_end(calls())


def test_a_crash_ends_the_run_with_its_cause_and_a_rerun_goes_on(student, data, calls, monkeypatch, query):
    monkeypatch.setenv("STAND_IN", "dies")
    with pytest.raises(gpro_data.GproError, match=r"vLLM has stopped.*OutOfMemoryError"):
        gpro_data.mine(student, data, engine="vllm", concurrency=1, rollouts=0)
    assert query("SELECT count(*) FROM attempts") == [(4,)] and all_end(calls())
    monkeypatch.delenv("STAND_IN")
    assert gpro_data.mine(student, engine="vllm", rollouts=0).run.answered == 12


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "kill -9"])
def test_it_does_not_outlive_a_script(tmp_path, calls, monkeypatch, number):
    monkeypatch.setenv("STAND_IN", "never ready")
    source = """
from pathlib import Path
from gpro_data.inference.launcher import Launch, launched
with launched(Launch("vLLM", ["vllm", "serve", "model"], {}, Path("log"), "")):
    pass
"""
    with script(tmp_path, source) as process:
        wait_for(calls)
        os.killpg(process.pid, number)
        process.communicate()
    assert all_end(calls())


def test_a_real_transformers_server_with_smolvlm(tmp_path, calls, query, monkeypatch, float32):
    """In float32, because a CPU that emulates bfloat16 takes minutes."""
    from gpro_data.models.hub import model_folder

    with monkeypatch.context() as patch:
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        model = model_folder("HuggingFaceTB/SmolVLM-256M-Instruct")
    Image.new("RGB", (64, 64), "red").save(tmp_path / "red.png")
    rows = [{"question": "What color is this image?", "answer": "red"}, {"question": "Tell a story.", "answer": "77"}]
    data = write_jsonl(tmp_path / "rows.jsonl", [row | {"image": "red.png"} for row in rows])
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("STAND_IN", "transformers")
    gpro_data.mine(model, data, engine="vllm", max_new_tokens=16, prompt="brief", rollouts=2)
    assert query("SELECT correct FROM attempts JOIN samples USING (sample_id) WHERE answer != '77'") == [(True,)]
    assert query("SELECT count(*), count(DISTINCT response) > 1 FROM attempts WHERE rollout > 0") == [(2, True)]
    assert all_end(calls())


@pytest.mark.parametrize(
    ("billions", "heads", "count", "gigabytes", "spread"),
    [
        (8.3, 28, 8, 80, Spread(8, 1)),
        (8.3, 28, 1, 24, Spread(1, 1)),
        (8.3, 28, 8, 16, Spread(4, 2)),
        (8.3, 28, 8, 4, None),  # Its 28 heads cannot be split eight ways.
        (33.5, 40, 8, 80, Spread(4, 2)),
        (73.4, 64, 8, 80, Spread(2, 4)),
        (73.4, 64, 6, 80, Spread(1, 4)),
        (73.4, 64, 1, 80, None),
    ],
)
def test_a_model_is_split_only_as_far_as_its_size_needs(billions, heads, count, gigabytes, spread):
    assert spread_over([gigabytes * 2**30] * count, 2e9 * billions, heads) == spread


@pytest.mark.parametrize("size", [(9, 30), (640, 480), (1900, 1300)])
@pytest.mark.parametrize(
    ("model", "processor"),
    [
        ("qwen2.5-vl-7b", hf.Qwen2VLImageProcessor),
        ("qwen3-vl-8b", lambda: hf.Qwen2VLImageProcessor(patch_size=16, min_pixels=65_536, max_pixels=4096**2)),
        ("smolvlm-256m", lambda: hf.Idefics3ImageProcessor(max_image_size={"longest_edge": 512})),
        ("gemma-4-e2b", lambda: hf.Gemma4ImageProcessor(max_soft_tokens=70)),
    ],
    ids=["qwen2.5", "qwen3", "smolvlm", "gemma"],
)
def test_the_processor_leaves_a_prepared_image_as_it_is(model, processor, size):
    """vLLM hands these settings to the model's own processor."""
    fit = resolve_model(model, Layout.at(None)).ask.image_fit
    images = [prepare_image(picture(noise_image(0, size)), fit)]
    served = processor()(images, **(settings := processor_settings(fit)))
    untouched = processor()(images, **settings, do_resize=False)
    assert not fit.square or served["pixel_values"].shape[1] == 1, "one tile"
    torch.testing.assert_close(served["pixel_values"], untouched["pixel_values"], atol=0, rtol=0)


def test_a_choice_that_cannot_be_met_is_refused_before_anything_is_read(student, data, cli, monkeypatch, tmp_path):
    monkeypatch.setattr(engine, "find_vllm", lambda: None)
    for flags, code, advice in [
        (["--engine", "vllm"], 1, ".[vllm]"),
        (["--engine", "sglang"], 2, "auto, builtin, vllm"),
        (["--engine", "vllm", "--server", "http://127.0.0.1:1"], 2, "not both"),
    ]:
        outcome = cli("mine", "--model", student, "--data", data, *flags)
        assert outcome.code == code and advice in outcome.err
    assert not (tmp_path / "gpro-run").exists()
