import json
import resource
import shutil
import subprocess
import sys
from functools import partial
from statistics import fmean

import pytest
import torch

from gpro_data import GproError
from gpro_data.core.layout import Layout
from gpro_data.training.plan import make_plan
from gpro_data.training.ppo.algorithm import PPO
from gpro_data.training.warm_start import WarmStart
from support.training import QUICK, Killed, gradient_norms, train, weights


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
    [(WarmStart, 1, "full"), (WarmStart, 2, "gpr"), (PPO, 0, "gpr"), (PPO, 2, "lora"), (PPO, 2, "full")],
    ids=["in the warm start", "at an epoch's edge", "between the phases", "in PPO with LoRA", "in PPO, sharded"],
)
def test_a_killed_run_resumes_to_the_same_weights(curriculum, monkeypatch, phase, killed_at, tune):
    run = partial(train, curriculum, tune=tune, ppo={"advantages": "gae", "validations": 0})
    unbroken, real_step = run("unbroken"), phase.step

    def dying_step(self, step):
        metrics = real_step(self, step)
        if step == killed_at:
            raise Killed
        return metrics

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(phase, "step", dying_step)
        run("broken")
    torch.manual_seed(killed_at)  # No draw may come from the global generator.
    resumed = run("broken")
    torch.testing.assert_close(weights(resumed), weights(unbroken), atol=0, rtol=0)
    assert [step["step"] for step in resumed.warm_start + resumed.ppo] == [1, 2, 3, 4, 1, 2, 3]


def test_other_ppo_settings_make_a_new_checkpoint_from_the_same_warm_start(curriculum, monkeypatch):
    first = train(curriculum, ppo={"steps": 0})
    monkeypatch.delattr(WarmStart, "step")
    second = train(curriculum, ppo={"validations": 0}, without=["calibration"])
    assert all(s["reward"] == pytest.approx(s["accuracy"] + 0.1 * s["cost_reward"]) for s in second.ppo)
    assert first.checkpoint != second.checkpoint
    assert any(not torch.equal(weight, weights(second)[name]) for name, weight in weights(first).items())


@pytest.mark.parametrize(
    ("name", "value", "same_warm_start"),
    [("plan.ALGORITHM_VERSION", 0, False), ("plan.grader_version", str, True), ("sizing._TUNED_WIDTH", 32, False)],
)
def test_another_trainer_grader_or_default_is_another_run(curriculum, monkeypatch, name, value, same_warm_start):
    def folders():
        plan = make_plan(Layout.at(None), None, curriculum, QUICK)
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


def test_training_needs_only_the_curriculum_folder(curriculum, tmp_path):
    moved = shutil.copytree(curriculum, tmp_path / "moved")
    script = (
        "import sys, gpro_data; gpro_data.train(curriculum=sys.argv[1], steps=1);"
        "print([name for name in ('duckdb', 'polars', 'datasets') if name in sys.modules])"
    )
    output = subprocess.run([sys.executable, "-c", script, moved], capture_output=True, text=True, check=True)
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
        (["--without", "perception", "--without", "reasoning"], "nothing to train"),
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
    assert "PPO: 1 steps of 8 questions x 8 rollouts at rate 3e-05, roughly 0:" in outcome.err
    assert "Kept the weights after" in outcome.out


def test_metrics_reach_a_real_tracker(curriculum, tmp_path):
    from accelerate.state import AcceleratorState
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    result = train(curriculum, runtime={"trackers": ["tensorboard"]})
    AcceleratorState._reset_state(True)
    events = EventAccumulator(str(next(tmp_path.glob("gpro-run/training/ppo-*/gpro-data")))).Reload()
    assert [event.value for event in events.Scalars("ppo/reward")] == pytest.approx([s["reward"] for s in result.ppo])
    assert {"warm_start/loss", "ppo/clip_fraction", "validation/accuracy"} <= set(events.Tags()["scalars"])
