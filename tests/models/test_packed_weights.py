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

pytestmark = pytest.mark.skipif(not torch.cpu._is_avx512_bf16_supported(), reason="Packing needs native bfloat16.")


def assert_rounding_apart(ours, theirs):
    assert (ours.float() - theirs.float()).norm() < 0.02 * theirs.float().norm()


@torch.no_grad()
@pytest.mark.parametrize("adapters", [False, True])
@pytest.mark.parametrize("make", [tiny_qwen, tiny_qwen35, lambda: tiny_gemma4("e2b")])
def test_each_linear_layer_of_a_frozen_decoder_is_the_original(make, adapters):
    model, processor = make()
    backbone = Backbone(model.bfloat16(), processor)
    if adapters:
        backbone = with_lora(backbone, 4, vision=False)
        for weight in tuned_weights(backbone, "lora").values():
            weight.normal_(std=0.2)
    quick, inputs = frozen(backbone), {}
    parts = [name for name, module in quick.stack.named_modules() if type(module).__name__ == "_Part"]
    assert len(parts) >= 5 * backbone.layer_count
    for name in parts:
        original = backbone.stack.get_submodule(name)
        given = inputs.setdefault(width := original.weight.shape[1], torch.randn(3, width).bfloat16())
        assert_rounding_apart(quick.stack.get_submodule(name)(given), original(given))
    hidden = torch.randn(3, backbone.hidden_size).bfloat16()
    assert_rounding_apart(quick.family.logits(hidden), backbone.family.logits(hidden))


@torch.no_grad()
def test_a_weight_is_packed_once_and_again_when_it_has_changed():
    linear, inputs = torch.nn.Linear(32, 48).bfloat16(), torch.randn(2, 32).bfloat16()
    assert PackedLinear.of(linear) is PackedLinear.of(linear)
    linear.weight.copy_(torch.randn(48, 32))
    assert_rounding_apart(PackedLinear.of(linear)(inputs), linear(inputs))


@torch.no_grad()
def test_the_fused_vision_layers_are_transformers():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.Idefics3VisionConfig(**sizes, image_size=64, patch_size=16, initializer_range=0.2)
    torch.manual_seed(0)
    vision, hidden = transformers.AutoModel.from_config(config).bfloat16().eval(), torch.randn(2, 16, 32).bfloat16()
    for name, weight in vision.named_parameters():
        weight += 0.2 * torch.randn_like(weight) * ("bias" in name)
    for block in vision.encoder.layers:
        assert_rounding_apart(run_fused(block, hidden), block(hidden, None))


@pytest.mark.parametrize("offset", [0, 30, -30])
def test_the_vision_layers_attention_holds_for_scores_of_any_size(offset):
    queries, keys, values = torch.randn(3, 2, 2, 9, 16, generator=torch.Generator().manual_seed(0)).bfloat16()
    queries[..., 0], keys[..., 0] = offset, 30
    expected = torch.nn.functional.scaled_dot_product_attention(queries.float(), keys.float(), values.float())
    assert_rounding_apart(_attend(queries, keys, values, 0.25), expected)
