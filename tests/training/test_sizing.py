"""Settings for the real Qwen2.5-VL sizes, worked out from models on the meta device."""

from dataclasses import replace
from functools import cache

import pytest
import torch

from gpro_data import GproError, TrainConfig
from gpro_data.core.layout import Layout
from gpro_data.models.backbone.model import Backbone
from gpro_data.models.catalog import resolve_model
from gpro_data.models.checkpoint import GPRShape
from gpro_data.models.gpr.modules import GPRModules
from gpro_data.training.config import RECIPES, read_config, with_defaults_for
from gpro_data.training.sizing import fit_to_device, footprint
from support.tiny_models import full_size_qwen


@cache
def model(size):
    backbone = Backbone(*full_size_qwen(size, "meta"))
    with torch.device("meta"):
        return backbone, GPRModules(GPRShape.for_decoder(backbone.hidden_size, backbone.layer_count))


def fitted(size, gibibytes, tune="gpr", processes=1):
    backbone, gpr = model(size)
    config = with_defaults_for(TrainConfig(tune=tune), 30_000, backbone.hidden_size)
    tuned = sum(weight.numel() for weight in backbone.stack.parameters()) * (tune == "full") + 40_000_000 * (
        tune == "lora"
    )
    needs = footprint(backbone, gpr, tuned, resolve_model(f"qwen2.5-vl-{size}", Layout.at(None)).ask, config, processes)
    needs = replace(needs, device_type="cuda", device_total=int(gibibytes * 2**30))
    return fit_to_device(config, needs).runtime, needs


@pytest.mark.parametrize(("size", "parameters"), [("3b", 3_754_622_976), ("7b", 8_292_166_656)])
def test_the_stand_ins_have_the_published_sizes(size, parameters):
    assert sum(weight.numel() for weight in model(size)[0].family.model.parameters()) == parameters


@pytest.mark.parametrize(
    ("size", "gibibytes", "tune", "processes"),
    [
        ("3b", 23.5, "gpr", 1),
        ("7b", 23.5, "gpr", 1),
        ("7b", 79, "gpr", 1),
        ("3b", 23.5, "lora", 1),
        ("7b", 79, "lora", 1),
        ("7b", 79, "full", 8),
    ],
)
def test_the_chosen_settings_fit_by_the_estimate(size, gibibytes, tune, processes):
    runtime, needs = fitted(size, gibibytes, tune, processes)
    token = needs.recomputed_token if runtime.gradient_checkpointing else needs.trained_token
    training = token * max(runtime.micro_batch_tokens, needs.response_tokens)
    decoding = runtime.decode_batch_size * needs.cached_token * (needs.prompt_tokens + needs.response_tokens)
    assert needs.resident + runtime.prompt_cache_gb * 1e9 + max(training, decoding) < 0.95 * needs.device_total
    assert runtime.decode_batch_size >= (64 if gibibytes > 24 else 4)
    assert runtime.gradient_checkpointing or gibibytes > 24 or size == "3b"


def test_what_cannot_fit_is_refused_with_advice():
    with pytest.raises(GproError, match=r"needs about .* Use --tune gpr, more GPUs"):
        fitted("7b", 79, "full")


def test_batches_grow_with_the_curriculum_and_given_settings_stand():
    small, large = with_defaults_for(TrainConfig(), 200, 576), with_defaults_for(TrainConfig(), 30_000, 3584)
    assert (small.warm_start.batch_size, small.ppo.batch_size, small.warm_start.learning_rate) == (16, 16, 1e-3)
    assert (large.warm_start.batch_size, large.ppo.batch_size, large.warm_start.learning_rate) == (64, 128, 1.6e-4)
    assert (small.warm_start.epochs, large.warm_start.epochs) == (4, 2)
    for recipe in RECIPES:
        ppo = with_defaults_for(read_config(recipe), 30_000, 3584).ppo
        assert (ppo.batch_size, ppo.rollouts, ppo.epochs, ppo.learning_rate) == (512, 8, 10, 1e-5)


@pytest.mark.parametrize("config", [*map(read_config, RECIPES), TrainConfig(tune="gpr")])
def test_the_papers_method_gets_none_of_our_additions(config):
    config = with_defaults_for(config, 30_000, 3584)
    ours = (
        config.reward.length_weight,
        config.ppo.screening_rollouts,
        config.ppo.supervised_weight,
        config.ppo.patience,
    )
    assert config.tune == "gpr" and ours == (0, 0, 0, 0)
