"""SmolVLM's frozen vision layers in bfloat16 on a CPU, where they are half of all that mining does."""

from typing import Any

import torch
from torch import Tensor
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ..packed_linear import PackedLinear


def run_vision_model(vision: Any, pixels: Tensor) -> Tensor:
    """What `vision(pixels).last_hidden_state` is, with each GELU and residual sum done inside its product."""
    grid = (len(pixels), *(side // vision.patch_size for side in pixels.shape[2:]))
    hidden = vision.embeddings(pixels, torch.ones(grid, dtype=torch.bool)).contiguous()
    attend = ALL_ATTENTION_FUNCTIONS[vision.config._attn_implementation]
    for layer in vision.encoder.layers:
        attention = layer.self_attn
        projected = PackedLinear.of(attention.q_proj, attention.k_proj, attention.v_proj)(layer.layer_norm1(hidden))
        heads = projected.view(*hidden.shape[:2], 3, -1, attention.head_dim).permute(2, 0, 3, 1, 4)
        attended, _ = attend(attention, *heads, None, scaling=attention.scale)
        hidden = PackedLinear.of(attention.out_proj).added_to(hidden, attended.reshape(hidden.shape))
        widened = PackedLinear.of(layer.mlp.fc1).with_gelu(layer.layer_norm2(hidden))
        hidden = PackedLinear.of(layer.mlp.fc2).added_to(hidden, widened)
    normed: Tensor = vision.post_layernorm(hidden)
    return normed
