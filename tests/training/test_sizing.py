"""Settings for the real Qwen2.5-VL sizes, worked out from models on the meta device."""

import copy
import math
import weakref
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gpro_data import GproError, TrainConfig
from gpro_data.core.layout import Layout
from gpro_data.core.records import Message, Picture, Question
from gpro_data.models import devices
from gpro_data.models.backbone.families import ImageFeatures
from gpro_data.models.backbone.four_bit import weight_bytes
from gpro_data.models.backbone.lora import tuned_weights, with_lora
from gpro_data.models.backbone.model import Backbone
from gpro_data.models.backbone.prefill import Context, PromptReader
from gpro_data.models.catalog import resolve_model
from gpro_data.models.checkpoint import GPRShape
from gpro_data.models.gpr.modules import GPRModules, RouteChoice
from gpro_data.models.policy import MAX_CACHE_BYTES, Policy
from gpro_data.training import sizing
from gpro_data.training.config import RECIPES, read_config, with_defaults_for
from gpro_data.training.distributed import ProcessGroup
from gpro_data.training.sizing import fit_to_device, footprint, longest_row, pass_tokens
from gpro_data.training.trainer import Trainer
from gpro_data.training.warm_start import Target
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
    decoding = 1.25 * runtime.decode_cache_gb * 1e9  # With the pages that are allocated ahead.
    assert needs.resident + runtime.prompt_cache_gb * 1e9 + max(training, decoding) < 0.95 * needs.device_total
    assert runtime.decode_batch_size >= (200 if gibibytes > 24 else 12)
    assert runtime.gradient_checkpointing or gibibytes > 24 or size == "3b"


def test_a_cpu_does_not_recompute_to_make_room_for_micro_batches_that_it_would_not_use():
    _, needs = fitted("3b", 79, "lora")
    needs = replace(needs, prompt_tokens=200, response_tokens=256)
    needs = replace(needs, device_total=int((needs.resident + 2048 * needs.trained_token) / 0.92))
    on_gpu, on_cpu = (fit_to_device(TrainConfig(), replace(needs, device_type=each)) for each in ("cuda", "cpu"))
    assert on_gpu.runtime.gradient_checkpointing and not on_cpu.runtime.gradient_checkpointing


class LiveBytes(TorchDispatchMode):
    """The peak size of the tensors that are made inside it."""

    def __init__(self):
        super().__init__()
        self.live, self.now, self.peak = set(), 0, 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        given = {id(each.untyped_storage()) for each in tree_leaves((arguments, options)) if torch.is_tensor(each)}
        result = operator(*arguments, **options or {})
        for storage in (each.untyped_storage() for each in tree_leaves(result) if torch.is_tensor(each)):
            if id(storage) not in given and id(storage) not in self.live:
                self.live.add(id(storage))
                self.now += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage), storage.nbytes())
        self.peak = max(self.peak, self.now)
        return result

    def _free(self, key, size):
        self.live.discard(key)
        self.now -= size


def gpu_attention(queries, keys, values, mask=None, scale=None):
    """The kernel that a GPU takes for masked attention. The meta device's own would store every score."""
    mask = None if mask is None else mask.expand(*queries.shape[:3], keys.shape[2])
    return torch.ops.aten._scaled_dot_product_efficient_attention(queries, keys, values, mask, True, scale=scale)[0]


@pytest.mark.parametrize(("gibibytes", "images"), [(79, 3), (39.5, 3), (23.5, 1)])
def test_7b_allocates_no_more_than_the_estimate_for_a_micro_batch_with_several_images(gibibytes, images, monkeypatch):
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", gpu_attention)
    monkeypatch.setattr(sizing, "device_bytes", lambda device: int(gibibytes * 2**30))
    monkeypatch.setitem(sizing._LARGEST, "meta", sizing._LARGEST["cuda"])
    (backbone, gpr), ask = model("7b"), resolve_model("qwen2.5-vl-7b", Layout.at(None)).ask
    policy = Policy(PromptReader(backbone, 0), gpr)
    trainer = Trainer(policy, [], ask, TrainConfig(), ProcessGroup())
    tuned = sum(weight.numel() for weight in trainer.base_weights.values())
    needs = footprint(trainer.acting, gpr, tuned, ask, trainer.config, 1)

    pictures = tuple(Picture(str(number), bytes) for number in range(images))
    side = math.isqrt(ask.image_fit.max_pixels) // 28
    tokens = torch.empty(side**2, backbone.hidden_size, dtype=backbone.dtype, device="meta")
    features = {picture.digest: ImageFeatures(tokens, side, side) for picture in pictures}
    context = Context(policy.reader.tokenizer.prompt(Message("Why? " * 40, pictures), features), ())
    longest = Target(Question("Why?", ("1",), pictures=pictures), context.length, [1] * ask.max_new_tokens, 0)
    batch = next(trainer.micro_batches([longest] * 8))
    scorer, count = trainer.training_scorer(batch), len(batch) * ask.max_new_tokens
    routes = torch.zeros(count, len(gpr.layers), dtype=torch.long, device="meta")
    with LiveBytes() as allocated:
        choice = RouteChoice(torch.zeros(count, device="meta"), replay=routes)
        scores = scorer.score([context] * len(batch), [each.tokens for each in batch], choice)
        (scores.log_probs.sum() + scores.route_log_probs.sum()).backward()

    per_token = needs.recomputed_token if scorer.recompute else needs.trained_token
    estimate = per_token * pass_tokens(len(batch), 1, context.length, ask.max_new_tokens)
    held = sum(weight.nbytes for weight in backbone.family.model.parameters())
    held += 3 * sum(weight.nbytes for weight in trainer.weights().values())  # With Adam's two moments.
    print(
        len(batch),
        scorer.recompute,
        context.length,
        held / 1e9,
        allocated.peak / 1e9,
        needs.resident / 1e9,
        estimate / 1e9,
    )
    assert 0.7 * (needs.resident + estimate) < held + allocated.peak < needs.resident + estimate
    assert needs.resident + estimate < 0.95 * needs.device_total and context.length <= longest_row(
        trainer.config, needs
    )


@pytest.mark.parametrize(
    ("size", "gibibytes", "dtype", "mining", "training"),
    [
        ("7b", 15.7, torch.bfloat16, True, True),
        ("7b", 23.5, torch.bfloat16, False, True),
        ("7b", 31.4, torch.bfloat16, False, False),
        ("3b", 11.7, torch.bfloat16, False, True),
        ("3b", 15.7, torch.bfloat16, False, False),
        ("3b", 14.7, torch.float32, True, True),
    ],
)
def test_4_bits_are_chosen_where_the_gpu_is_too_small_and_lora_then_fits(
    size, gibibytes, dtype, mining, training, monkeypatch
):
    monkeypatch.setattr(devices, "pick_device", lambda: torch.device("cuda", 0))
    monkeypatch.setattr(devices, "pick_dtype", lambda device: dtype)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=gibibytes * 2**30))
    spec = resolve_model(f"qwen2.5-vl-{size}", Layout.at(None))
    assert (spec.four_bit, spec.fitted_to_gpu(for_lora=True).four_bit) == (mining, training)

    backbone, gpr = copy.copy(model(size)[0]), model(size)[1]
    backbone.dtype, backbone.cache_shape = dtype, replace(backbone.cache_shape, dtype=dtype)
    backbone.weight_bytes = weight_bytes(backbone.family.model, dtype, four_bit=training)
    config = with_defaults_for(TrainConfig(), 30_000, backbone.hidden_size)
    needs = footprint(backbone, gpr, 40_000_000, spec.ask, config, 1)
    cached_features = min(MAX_CACHE_BYTES, (gibibytes * 2**30 - backbone.weight_bytes) / 4) / 4
    needs = replace(
        needs, device_type="cuda", device_total=gibibytes * 2**30, resident=needs.resident + cached_features
    )
    assert fit_to_device(config, needs).runtime.decode_batch_size >= 4

    monkeypatch.setenv("GPRO_BITS", "16")
    assert not spec.fitted_to_gpu(for_lora=True).four_bit


def test_vision_adapters_cover_the_last_two_blocks_and_the_connector():
    names = tuned_weights(with_lora(model("7b")[0], 4, vision=True), "lora")
    parts = {tuple(name.split(".")[1:3]) for name in names if name.startswith("vision.")}
    assert parts == {("blocks", "30"), ("blocks", "31"), ("merger", "mlp")}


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
