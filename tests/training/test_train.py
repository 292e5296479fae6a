import json
import re
import resource
import shutil
import signal
import subprocess
import sys
from functools import partial
from statistics import fmean

import pytest
import torch

import gpro_data
from gpro_data import GproError, TrainConfig
from gpro_data.core.layout import Layout
from gpro_data.models.backbone.layers import DecoderLayer
from gpro_data.training.plan import make_plan
from gpro_data.training.ppo.algorithm import PPO
from gpro_data.training.validation import Validator
from gpro_data.training.warm_start import WarmStart
from support.datasets import noise_image
from support.training import Killed, colour_questions, gradient_norms, train, weights, write_rows


def test_the_warm_start_learns_its_targets_and_ppo_logs_three_rewards(curriculum, float32):
    result = train(curriculum, warm_start={"epochs": 15, "learning_rate": 3e-3})
    assert result.warm_start[-1]["loss"] < 0.7 * result.warm_start[0]["loss"]
    assert len(result.ppo) == 3
    for step in result.ppo:
        parts = step["accuracy"] + 0.1 * step["cost_reward"] + 0.2 * step["calibration_reward"]
        assert step["reward"] == pytest.approx(parts, abs=1e-5)
        assert step["cost_reward"] < 0 and step["calibration_reward"] < 0


@pytest.mark.parametrize("slow", ["perception", "reasoning"])
def test_a_rows_label_sets_its_route_budget(curriculum, slow, float32):
    manifest = json.loads((curriculum / "manifest.json").read_text())
    fast = (0.98, 0.01, 0.01)
    budgets = {"perception": fast, "reasoning": fast, "solved": fast}
    budgets[slow] = (0.02, 0.97, 0.01) if slow == "perception" else (0.02, 0.01, 0.97)
    warm_start = {"epochs": 15, "learning_rate": 1e-2, "budgets": budgets, "budget_weight": 5}
    result = train(curriculum, warm_start=warm_start, ppo={"steps": 0})
    share = fmean(step[f"{slow}_share"] for step in result.warm_start[-4:])
    assert share == pytest.approx(manifest["kinds"][slow] / manifest["rows"], abs=0.12)


@pytest.mark.parametrize(
    ("phase", "killed_at", "tune"),
    [
        (WarmStart, 1, "full"),
        (WarmStart, 2, "gpr"),
        (PPO, 0, "gpr"),
        (WarmStart, 1, "lora"),
        (PPO, 2, "lora"),
        (PPO, 2, "full"),
    ],
    ids=[
        "in the warm start",
        "at an epoch's edge",
        "between the phases",
        "in the modules' warm start",
        "in PPO with LoRA",
        "in PPO, sharded",
    ],
)
def test_a_killed_run_resumes_to_the_same_weights(curriculum, monkeypatch, phase, killed_at, tune):
    run = partial(
        train, curriculum, tune=tune, warm_start={"batch_size": 18}, ppo={"advantages": "gae", "validations": 0}
    )
    unbroken, real_step = run("unbroken"), phase.step

    def dying_step(self, step):
        metrics = real_step(self, step)
        if step == killed_at and (tune != "lora" or getattr(self, "trains_gpr", True)):
            raise Killed
        return metrics

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(phase, "step", dying_step)
        run("broken")
    torch.manual_seed(killed_at)  # No draw may come from the global generator.
    resumed = run("broken")
    torch.testing.assert_close(weights(resumed), weights(unbroken), atol=0, rtol=0)
    for log in ("warm_start", "ppo"):
        assert [step["step"] for step in getattr(resumed, log)] == list(range(1, len(getattr(unbroken, log)) + 1))


def test_other_ppo_settings_make_a_new_checkpoint_from_the_same_warm_start(curriculum, monkeypatch):
    first = train(curriculum, ppo={"steps": 0})
    monkeypatch.delattr(WarmStart, "step")
    second = train(curriculum, ppo={"validations": 0}, without=["calibration"])
    assert all(s["reward"] == pytest.approx(s["accuracy"] + 0.1 * s["cost_reward"]) for s in second.ppo)
    assert first.checkpoint != second.checkpoint
    assert any(not torch.equal(weight, weights(second)[name]) for name, weight in weights(first).items())


@pytest.mark.parametrize(
    ("name", "value", "same_warm_start"),
    [
        ("plan.ALGORITHM_VERSION", 0, False),
        ("plan.grader_version", str, True),
        ("config._epochs", lambda *_, **__: 3, False),
    ],
)
def test_another_trainer_grader_or_default_is_another_run(curriculum, monkeypatch, name, value, same_warm_start):
    def folders():
        plan = make_plan(Layout.at(None), None, curriculum, TrainConfig())
        return {plan.warm_start_folder, plan.ppo_folder, plan.checkpoint}

    before = folders()
    monkeypatch.setattr(f"gpro_data.training.{name}", value)
    assert [folder.name[:4] for folder in before & folders()] == ["warm"] * same_warm_start


def test_a_file_size_limit_is_one_line_and_the_run_then_resumes(curriculum, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
    try:
        with pytest.raises(GproError, match=r"Cannot write weights .* file size limit"):
            train(curriculum)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    train(curriculum)
    (tmp_path / "plain").touch()
    modes = {path.stat().st_mode for path in tmp_path.rglob("*.safetensors")}
    assert modes == {(tmp_path / "plain").stat().st_mode}, "weights get the mode that the umask gives any file"


@pytest.mark.parametrize("tune", ["gpr", "lora"])
def test_micro_batches_and_gradient_checkpointing_do_not_change_the_update(curriculum, float32, tune):
    tight = {"micro_batch_tokens": 300, "decode_batch_size": 3, "gradient_checkpointing": True, "prompt_cache_gb": 0}
    whole, split = train(curriculum, "whole", tune=tune), train(curriculum, "split", tune=tune, runtime=tight)
    assert gradient_norms(whole) == pytest.approx(gradient_norms(split), rel=1e-2, abs=1e-5)


def run_out_of_memory(monkeypatch, is_too_much):
    """In the backward pass, at the first layer: the later ones have their gradients by then."""
    forward, failures = DecoderLayer.forward, []

    def fail(gradient):
        failures.append(len(gradient))
        raise torch.OutOfMemoryError("CUDA out of memory")

    def failing(layer, hidden, current):
        output = forward(layer, hidden, current)
        if layer.number == 0 and output.requires_grad and is_too_much(len(hidden), current.recompute):
            output.register_hook(fail)
        return output

    monkeypatch.setattr(DecoderLayer, "forward", failing)
    return failures


@pytest.mark.parametrize("epochs", [0, 1])
def test_an_update_that_runs_out_of_memory_is_split_and_stays_the_same(student, tmp_path, monkeypatch, float32, epochs):
    rows = write_rows(tmp_path / "rows", student, colour_questions(4, 0))
    settings = {"tune": "lora", "warm_start": {"epochs": epochs}, "ppo": {"steps": 1, "passes": 2, "kl_weight": 0.1}}
    whole = train(rows, "whole", **settings)
    failures = run_out_of_memory(monkeypatch, lambda tokens, recompute: not recompute)
    split = train(rows, "split", **settings)
    assert len(failures) > epochs and failures == sorted(failures, reverse=True)
    for expected, step in zip(whole.warm_start + whole.ppo, split.warm_start + split.ppo, strict=True):
        assert step | {"seconds": 0} == pytest.approx(expected | {"seconds": 0}, rel=1e-2, abs=1e-4)


def test_a_row_that_fits_in_no_way_stops_the_run_with_advice(student, tmp_path, monkeypatch):
    run_out_of_memory(monkeypatch, lambda tokens, recompute: True)
    with pytest.raises(GproError, match=r"Out of memory.*the run resumes"):
        train(write_rows(tmp_path / "rows", student, colour_questions(4, 0)), tune="lora")


def test_images_are_encoded_before_the_first_step_is_timed(student, tmp_path, monkeypatch):
    rows = write_rows(tmp_path / "rows", student, colour_questions(30, 0), colour_questions(2, 1))
    step, cached = WarmStart.step, []

    def counting(phase, number):
        cached.append(len(list(tmp_path.glob("gpro-run/features/*/*"))))
        return step(phase, number)

    monkeypatch.setattr(WarmStart, "step", counting)
    train(rows, warm_start={"epochs": 0.1}, ppo={"steps": 0})
    assert cached == [32]


def test_training_needs_only_the_curriculum_folder(curriculum, student, tmp_path):
    moved = shutil.copytree(curriculum, tmp_path / "moved")
    script = (
        "import sys, gpro_data; gpro_data.train(curriculum=sys.argv[1], model=sys.argv[2], steps=1);"
        "print([name for name in ('duckdb', 'polars', 'datasets') if name in sys.modules])"
    )
    output = subprocess.run([sys.executable, "-c", script, moved, student], capture_output=True, text=True, check=True)
    assert output.stdout.strip() == "[]"


def test_on_another_machine_a_mined_folder_is_asked_for_and_never_guessed(curriculum, tmp_path):
    with pytest.raises(GproError, match="was a folder called student0"):
        train(shutil.copytree(curriculum, tmp_path / "moved"))


@pytest.mark.parametrize(
    ("text", "named"),
    [("[ppo]\nrolouts = 4", "ppo.rolouts"), ("[ppo]\nclip = 3", "ppo.clip"), ("[ppo", "not TOML")],
)
def test_a_bad_config_is_refused_before_anything_loads(cli, tmp_path, text, named):
    (tmp_path / "bad.toml").write_text(text)
    outcome = cli("train", "--config", "bad.toml")
    assert outcome.code == 2 and named in outcome.err


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["--tune", "gpr", "--without", "perception", "--without", "reasoning"], "nothing to train"),
        (["--tune", "full", "--lora-vision"], "vision tower"),
        (["--without", "vision"], "without.0"),
        (["--tune", "all"], "gpr"),
        (["--config", "paper-70b"], "paper-7b"),
        (["--config", "tracked.toml"], "No tracker 'clearml'"),
    ],
)
def test_bad_switches_are_refused_before_anything_loads(cli, tmp_path, arguments, named):
    (tmp_path / "tracked.toml").write_text('runtime.trackers = ["clearml"]')
    outcome = cli("train", *arguments)
    assert outcome.code == 2 and named in outcome.err


def test_with_no_config_it_prints_its_settings_and_a_time(curriculum, cli):
    outcome = cli("train", "--curriculum", curriculum, "--steps", 1)
    assert outcome.code == 0
    assert re.search(r"adapters: \d+ steps of 16 rows at learning rate 0.0004, roughly 0:", outcome.err)
    assert "PPO: up to 1 steps of 16 questions x 8 rollouts at learning rate 0.0001" in outcome.err
    assert f"The curriculum is {curriculum}" in outcome.err
    stages = re.findall(r"^ ?(Starting model|(?:Warm start|PPO step 1), slow paths \w+)", outcome.out, re.MULTILINE)
    assert len(set(stages)) == 5 and "(kept)" in outcome.out and "noise" in outcome.out
    assert "6 validation rows are too few to choose by" in outcome.out


def test_plain_lora_has_no_modules_and_no_ppo_and_equals_the_default_with_its_slow_paths_off(curriculum):
    plain = gpro_data.train(
        curriculum=curriculum, tune="plain-lora", config=TrainConfig().changed(warm_start={"epochs": 1})
    )
    whole = train(
        curriculum,
        tune="lora",
        lora_vision=False,
        warm_start={"epochs": 1, "batch_size": 16},
        ppo={"steps": 0, "validations": 0},
    )
    assert not plain.ppo and [path.name for path in plain.checkpoint.glob("*.safetensors")] == ["decoder.safetensors"]
    adapters = {name: weight for name, weight in weights(whole).items() if ".lora_" in name}
    torch.testing.assert_close(weights(plain), adapters, atol=0, rtol=0)
    with pytest.raises(GproError, match="no slow paths to switch on"):
        gpro_data.load(plain.checkpoint, slow_paths=True)


def test_the_shape_of_the_modules_is_a_setting(curriculum):
    result = train(curriculum, gpr={"layer_spacing": 4, "path_width": 32, "controller_width": 16}, ppo={"steps": 0})
    shape = gpro_data.load(result.checkpoint, slow_paths=True).policy.gpr.shape
    assert (shape.layers, shape.path_width, shape.controller_width) == ((3,), 32, 16)


def test_adapters_on_the_vision_tower_learn_and_are_used_when_loaded(student, tmp_path, float32):
    rows = write_rows(tmp_path / "rows", student, colour_questions(12, 0))
    warm, result = (train(rows, tune="lora", ppo={"steps": steps, "validations": 0}) for steps in (0, 1))
    vision = {name: w for name, w in weights(result).items() if name.startswith("vision.") and "lora_B" in name}
    assert any("merger" in name for name in vision) and all(weight.any() for weight in vision.values())
    assert all(torch.equal(weight, weights(warm)[name]) for name, weight in vision.items()), "PPO leaves them"
    base, tuned = (
        gpro_data.load(each).policy.backbone.encode([noise_image(0)])[0] for each in (student, result.checkpoint)
    )
    assert not torch.equal(base.tokens, tuned.tokens)


def test_gradient_checkpointing_gives_the_vision_adapters_the_same_update(curriculum, float32):
    plain, recomputed = (
        train(curriculum, str(on), tune="lora", ppo={"steps": 0}, runtime={"gradient_checkpointing": on})
        for on in (False, True)
    )
    assert gradient_norms(recomputed) == pytest.approx(gradient_norms(plain), rel=1e-4)


def test_a_checkpoint_keeps_its_vision_adapters_when_it_is_trained_further(curriculum):
    quick = {"ppo": {"steps": 0, "validations": 0}}
    first = train(curriculum, tune="lora", without=["perception", "reasoning"], **quick)
    second = train(curriculum, model=first.checkpoint, tune="plain-lora", **quick)
    vision = [name for name in weights(first) if name.startswith("vision.")]
    assert vision and not any(torch.equal(weights(first)[name], weights(second)[name]) for name in vision)
    with pytest.raises(GproError, match="Leave out --no-lora-vision"):
        train(curriculum, model=first.checkpoint, tune="lora", lora_vision=False)


def test_metrics_reach_a_real_tracker(curriculum, tmp_path):
    from accelerate.state import AcceleratorState
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    result = train(curriculum, runtime={"trackers": ["tensorboard"]})
    AcceleratorState._reset_state(True)
    events = EventAccumulator(str(next(tmp_path.glob("gpro-run/training/ppo-*/gpro-data")))).Reload()
    assert [event.value for event in events.Scalars("ppo/reward")] == pytest.approx([s["reward"] for s in result.ppo])
    assert {"warm_start/loss", "ppo/clip_fraction", "validation/accuracy"} <= set(events.Tags()["scalars"])


def test_settings_that_would_have_no_effect_are_refused(curriculum):
    with pytest.raises(GproError, match="at least 2"):
        train(curriculum, ppo={"screening_rollouts": 1})
    first = train(curriculum, ppo={"steps": 0, "validations": 0}).checkpoint
    with pytest.raises(GproError, match="shape cannot change"):
        train(curriculum, model=first, gpr={"layer_spacing": 1})


def test_ctrl_c_during_the_last_validation_keeps_the_checkpoint_and_still_stops(curriculum, monkeypatch, tmp_path):
    check = Validator.check
    monkeypatch.setattr(Validator, "check", lambda *given: signal.raise_signal(signal.SIGINT) or check(*given))
    with pytest.raises(GproError, match="Stopped"):
        train(curriculum, ppo={"steps": 0})
    assert train(curriculum, ppo={"steps": 0}).checkpoint.is_dir(), "it is finished, so nothing is validated again"
