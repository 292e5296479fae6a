"""Attention, by whichever kernel suits its size and device."""

import torch
import torch.nn.functional as F
from torch import Tensor


def attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """All [batch, heads, tokens, size]; `mask` is added to the scores."""
    if keys.shape[-2] <= 3 and mask is None:  # Matrix kernels spend longer setting up than this takes.
        scores = (queries[..., None, :] * keys[..., None, :, :]).sum(-1, keepdim=True) * scale
        return (scores.softmax(-2) * values[..., None, :, :]).sum(-2)
    if queries.device.type == "cpu" and queries.dtype != torch.float32 and torch.is_grad_enabled():
        # The CPU's backward kernel is slower in bfloat16 than in float32.
        wide_mask = None if mask is None else mask.float()
        return attend(queries.float(), keys.float(), values.float(), wide_mask, scale).to(queries.dtype)
    return F.scaled_dot_product_attention(queries, keys, values, mask, scale=scale)
