"""The quicker forms of frozen layers compute what the layers do."""

import pytest
import torch
import transformers

from gpro_data.models.backbone.families.siglip_on_cpu import _attend, run_fused
from gpro_data.models.backbone.lora import tuned_weights, with_lora
from gpro_data.models.backbone.model import Backbone
from gpro_data.models.backbone.packed_linear import PackedLinear
from gpro_data.models.decoding.frozen import frozen
from support.tiny_models import tiny_gemma4, tiny_qwen, tiny_qwen35

needs_bfloat16 = pytest.mark.skipif(not torch.cpu._is_avx512_bf16_supported(), reason="It needs native bfloat16.")
needs_avx2 = pytest.mark.skipif(not torch.cpu._is_avx2_supported(), reason="It needs AVX2.")
each_dtype = pytest.mark.parametrize(
    "dtype", [pytest.param(torch.bfloat16, marks=needs_bfloat16), pytest.param(torch.float32, marks=needs_avx2)]
)


def assert_rounding_apart(ours, theirs):
    share = 0.02 if ours.dtype == torch.bfloat16 else 1e-5
    assert (ours.float() - theirs.float()).norm() < share * theirs.float().norm()


@torch.no_grad()
@each_dtype
@pytest.mark.parametrize("adapters", [False, True])
@pytest.mark.parametrize("make", [tiny_qwen, tiny_qwen35, lambda: tiny_gemma4("e2b")])
def test_each_linear_layer_of_a_frozen_decoder_is_the_original(make, adapters, dtype):
    model, processor = make()
    backbone = Backbone(model.to(dtype), processor)
    if adapters:
        backbone = with_lora(backbone, 4, vision=False)
        for weight in tuned_weights(backbone, "lora").values():
            weight.normal_(std=0.2)
    quick, inputs = frozen(backbone), {}
    parts = [name for name, module in quick.stack.named_modules() if type(module).__name__ == "_Part"]
    assert len(parts) >= 5 * backbone.layer_count
    for name in parts:
        original = backbone.stack.get_submodule(name)
        given = inputs.setdefault(width := original.weight.shape[1], torch.randn(3, width).to(dtype))
        assert_rounding_apart(quick.stack.get_submodule(name)(given), original(given))
    hidden = torch.randn(3, backbone.hidden_size).to(dtype)
    assert_rounding_apart(quick.family.logits(hidden).to(dtype), backbone.family.logits(hidden))


@torch.no_grad()
@each_dtype
def test_a_weight_is_packed_once_and_again_when_it_has_changed(dtype):
    linear, inputs = torch.nn.Linear(32, 48).to(dtype), torch.randn(2, 32).to(dtype)
    assert PackedLinear.of(linear) is PackedLinear.of(linear)
    linear.weight.copy_(torch.randn(48, 32))
    assert_rounding_apart(PackedLinear.of(linear)(inputs), linear(inputs))


@torch.no_grad()
@needs_bfloat16
def test_the_fused_vision_layers_are_transformers():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.Idefics3VisionConfig(**sizes, image_size=64, patch_size=16, initializer_range=0.2)
    torch.manual_seed(0)
    vision, hidden = transformers.AutoModel.from_config(config).bfloat16().eval(), torch.randn(2, 16, 32).bfloat16()
    for name, weight in vision.named_parameters():
        weight += 0.2 * torch.randn_like(weight) * ("bias" in name)
    for block in vision.encoder.layers:
        assert_rounding_apart(run_fused(block, hidden), block(hidden, None))


@needs_bfloat16
@pytest.mark.parametrize("offset", [0, 30, -30])
def test_the_vision_layers_attention_holds_for_scores_of_any_size(offset):
    queries, keys, values = torch.randn(3, 2, 2, 9, 16, generator=torch.Generator().manual_seed(0)).bfloat16()
    queries[..., 0], keys[..., 0] = offset, 30
    expected = torch.nn.functional.scaled_dot_product_attention(queries.float(), keys.float(), values.float())
    assert_rounding_apart(_attend(queries, keys, values, 0.25), expected)
