"""SmolVLM's frozen vision layers in bfloat16 on a CPU, where they are half of all that mining does."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..packed_linear import PackedLinear


def run_fused(block: Any, hidden: Tensor) -> Tensor:
    """What the block computes, with each GELU and residual sum done inside its product."""
    attention = block.self_attn
    projected = PackedLinear.of(attention.q_proj, attention.k_proj, attention.v_proj)(block.layer_norm1(hidden))
    heads = projected.view(*hidden.shape[:2], 3, -1, attention.head_dim).permute(2, 0, 3, 1, 4)
    attended = _attend(heads[0], heads[1], heads[2], attention.scale).transpose(1, 2)
    hidden = PackedLinear.of(attention.out_proj).added_to(hidden, attended.reshape(hidden.shape))
    widened = PackedLinear.of(block.mlp.fc1).with_gelu(block.layer_norm2(hidden))
    return PackedLinear.of(block.mlp.fc2).added_to(hidden, widened)


def _attend(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    """All [images, heads, tokens, size]. Without AMX, this takes less than half the time of torch's fused kernel.

    Each score is raised once, in place, and a row of ones among the values sums the results. bfloat16 has float32's
    range, so the largest score need not be subtracted first; where that fails, the fused kernel takes over.
    """
    if not torch.cpu._is_amx_tile_supported():
        summands = F.pad(values, (0, 1), value=1).flatten(0, 1).mT.contiguous()
        sums, scores = torch.empty_like(summands), queries.new_empty(keys.shape[2], queries.shape[2])
        heads = zip((queries * (scale / math.log(2))).flatten(0, 1), keys.flatten(0, 1), summands, sums, strict=True)
        for query, key, summand, result in heads:
            torch.mm(summand, torch.mm(key, query.T, out=scores).exp2_(), out=result)
        least, most = sums[:, -1].aminmax()
        if least > 2.0**-100 and most < 2.0**100:
            return torch.unflatten((sums[:, :-1] / sums[:, -1:]).mT, 0, queries.shape[:2])
    return F.scaled_dot_product_attention(queries, keys, values, scale=scale)
