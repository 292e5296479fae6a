import json
import shutil
import subprocess
import sys
from statistics import fmean

import pytest
import torch
import transformers
from safetensors.torch import load_file

import gpro_data
from gpro_data.training.config import TrainConfig
from gpro_data.training.ppo import PPO
from gpro_data.training.warm_start import WarmStart

QUICK = {
    "warm_start": {"epochs": 2, "batch_size": 12},
    "ppo": {"steps": 3, "batch_size": 4, "rollouts": 4},
    "runtime": {"save_every_seconds": 0},
}


def train(curriculum, workspace=None, **sections):
    config = TrainConfig.model_validate(
        {name: QUICK.get(name, {}) | sections.get(name, {}) for name in QUICK | sections}
    )
    return gpro_data.train(curriculum=curriculum, config=config, workspace=workspace)


def weights(result):
    return load_file(result.checkpoint / "gpr.safetensors")


def test_the_warm_start_learns_its_targets_and_ppo_logs_three_rewards(curriculum):
    result = train(curriculum, warm_start={"epochs": 15, "learning_rate": 3e-3})
    assert result.warm_start[-1]["loss"] < 0.7 * result.warm_start[0]["loss"]
    assert len(result.ppo) == 3
    for step in result.ppo:
        parts = step["accuracy"] + 0.1 * step["cost_reward"] + 0.2 * step["calibration_reward"]
        assert step["reward"] == pytest.approx(parts, abs=1e-5)
        assert step["cost_reward"] < 0 and step["calibration_reward"] < 0


@pytest.mark.parametrize("slow", ["perception", "reasoning"])
def test_a_rows_label_sets_its_route_budget(curriculum, slow):
    manifest = json.loads((curriculum / "manifest.json").read_text())
    fast = (0.98, 0.01, 0.01)
    budgets = {"perception": fast, "reasoning": fast, "solved": fast}
    budgets[slow] = (0.02, 0.97, 0.01) if slow == "perception" else (0.02, 0.01, 0.97)
    warm_start = {"epochs": 15, "learning_rate": 1e-2, "budgets": budgets, "budget_weight": 5}
    result = train(curriculum, warm_start=warm_start, ppo={"steps": 0})
    share = fmean(step[f"{slow}_share"] for step in result.warm_start[-4:])
    assert share == pytest.approx(manifest["kinds"][slow] / manifest["rows"], abs=0.12)


@pytest.mark.parametrize(("phase", "killed_at"), [(WarmStart, 1), (WarmStart, 2), (PPO, 0), (PPO, 2)])
def test_a_killed_run_resumes_to_the_same_weights(curriculum, monkeypatch, phase, killed_at):
    unbroken, real_step = train(curriculum, "unbroken"), phase.step

    def dying_step(self, step):
        metrics = real_step(self, step)
        if step == killed_at:
            raise MemoryError
        return metrics

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(phase, "step", dying_step)
        train(curriculum, "broken")
    resumed = train(curriculum, "broken")
    torch.testing.assert_close(weights(resumed), weights(unbroken), atol=0, rtol=0)
    assert [step["step"] for step in resumed.warm_start + resumed.ppo] == [1, 2, 3, 4, 1, 2, 3]


def test_other_ppo_settings_make_a_new_checkpoint_from_the_same_warm_start(curriculum, monkeypatch):
    first = train(curriculum, ppo={"steps": 0})
    monkeypatch.delattr(WarmStart, "step")
    second = train(curriculum)
    assert first.checkpoint != second.checkpoint
    assert any(not torch.equal(weight, weights(second)[name]) for name, weight in weights(first).items())


def test_micro_batches_do_not_change_the_update(curriculum, monkeypatch):
    monkeypatch.setenv("GPRO_DTYPE", "float32")
    whole, split = (train(curriculum, str(tokens), runtime={"micro_batch_tokens": tokens}) for tokens in (4096, 50))
    norms = [[step["gradient_norm"] for step in result.warm_start + result.ppo] for result in (whole, split)]
    assert norms[0] == pytest.approx(norms[1], rel=1e-2, abs=1e-5)


def test_mine_loads_a_moved_checkpoint_and_asks_it_as_it_was_trained(curriculum, mined, tmp_path, query):
    checkpoint = shutil.move(train(curriculum).checkpoint, tmp_path / "elsewhere")
    result = gpro_data.mine(checkpoint, rollouts=0)
    assert result.run.answered == 32
    counts = query(f"SELECT tokens, list_sum(route_counts) FROM attempts WHERE run_id = '{result.run.run_id}'")
    assert all(routed == 2 * tokens for tokens, routed in counts)
    assert len(query("SELECT DISTINCT settings->'ask' FROM runs")) == 1


def test_a_stock_loader_refuses_a_checkpoint(curriculum):
    with pytest.raises((OSError, ValueError)):
        transformers.AutoModelForImageTextToText.from_pretrained(train(curriculum).checkpoint)


def test_a_checkpoint_from_a_newer_release_says_so(curriculum, cli):
    description = train(curriculum).checkpoint / "gpro.json"
    description.write_text(json.dumps(json.loads(description.read_text()) | {"format_version": 99}))
    assert "Upgrade gpro-data" in cli("mine", "--model", "latest").err


def test_training_needs_only_the_curriculum_folder(curriculum, tmp_path):
    moved = shutil.copytree(curriculum, tmp_path / "moved")
    script = (
        "import sys, gpro_data; gpro_data.train(curriculum=sys.argv[1], steps=1);"
        "print([name for name in ('duckdb', 'polars', 'datasets') if name in sys.modules])"
    )
    output = subprocess.run([sys.executable, "-c", script, moved], capture_output=True, text=True, check=True)
    assert output.stdout.strip() == "[]"


@pytest.mark.parametrize(
    ("text", "named"),
    [("[ppo]\nrolouts = 4", "ppo.rolouts"), ("[ppo]\nclip = 3", "ppo.clip"), ("[ppo", "not TOML")],
)
def test_a_bad_config_is_refused_before_anything_loads(cli, tmp_path, text, named):
    (tmp_path / "bad.toml").write_text(text)
    outcome = cli("train", "--config", "bad.toml")
    assert outcome.code == 2 and named in outcome.err
