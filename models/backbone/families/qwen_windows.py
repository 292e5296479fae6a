"""Qwen2.5-VL's window attention in one call a layer. transformers makes one call a window: 2,244 for a large image."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import apply_rotary_pos_emb_vision

from ..sharing import fork


class _WindowAttention(nn.Module):
    """The stock layer's weights under their own names. Windows at an image's edge are padded to the full `size`."""

    def __init__(self, stock: Any, size: int) -> None:
        super().__init__()
        self.qkv, self.proj = stock.qkv, stock.proj
        self._heads, self._size = stock.num_heads, size

    def forward(
        self, hidden: Tensor, cu_seqlens: Tensor, position_embeddings: tuple[Tensor, Tensor], **unused: object
    ) -> Tensor:
        """`hidden` is [patches, width], window after window, and `cu_seqlens` has the windows' bounds."""
        queries, keys, values = self.qkv(hidden).view(len(hidden), 3, self._heads, -1).unbind(1)
        queries, keys = apply_rotary_pos_emb_vision(queries, keys, *position_embeddings)

        bounds = cu_seqlens.long()
        patch_of_slot = bounds[:-1, None] + torch.arange(self._size, device=hidden.device)
        real = patch_of_slot < bounds[1:, None]
        patch_of_slot = patch_of_slot.minimum(bounds[1:, None] - 1)
        queries, keys, values = (states[patch_of_slot].transpose(1, 2) for states in (queries, keys, values))
        attended = F.scaled_dot_product_attention(queries, keys, values, real[:, None, None]).transpose(1, 2)

        patches = torch.arange(len(hidden), device=hidden.device)
        window = torch.searchsorted(bounds, patches, right=True) - 1
        output: Tensor = self.proj(attended[window, patches - bounds[window]].flatten(1))
        return output


def with_batched_windows(stock: Any) -> nn.Module:
    """A tower that shares the stock one's weights. Its few layers over whole images keep their one call an image."""
    tower = fork(stock)
    for number, block in enumerate(tower.blocks):
        if number not in tower.fullatt_block_indexes:
            block.attn = _WindowAttention(block.attn, (tower.window_size // tower.patch_size) ** 2)
    encoder: nn.Module = tower
    return encoder
