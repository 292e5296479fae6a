"""Attention over packed rows of unequal length, by whichever kernel suits its size and device."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# The most attention scores that are held at once. Past this, only a fused kernel will do.
_MOST_SCORES = 1 << 23


class Packing:
    """Converts between padded [batch, length, ...] and packed [tokens, ...].

    Matrix products run on packed tokens; only attention needs the padded form. Padding is on the right.
    """

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.lengths = list(lengths)
        self.batch, self.length = len(lengths), max(lengths)
        self._index: Tensor | None = None
        if min(lengths) < self.length:
            real = torch.arange(self.length) < torch.tensor(lengths)[:, None]
            self._index = real.flatten().nonzero()[:, 0].to(device)

    def pack(self, padded: Tensor) -> Tensor:
        flat = padded.flatten(0, 1)
        return flat if self._index is None else flat.index_select(0, self._index)

    def unpack(self, packed: Tensor) -> Tensor:
        if self._index is not None:
            blank = packed.new_zeros(self.batch * self.length, *packed.shape[1:])
            packed = blank.index_copy_(0, self._index, packed)
        return torch.unflatten(packed, 0, (self.batch, self.length))

    def spread(self, per_row: Tensor) -> Tensor:
        """[batch, ...] to [tokens, ...]: each token gets its row's value."""
        return per_row if self.length == 1 else self.pack(per_row[:, None].expand(-1, self.length, *per_row.shape[1:]))


def attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """All [batch, heads, tokens, size]; `mask` is added to the scores."""
    if keys.shape[-2] <= 3 and mask is None:  # Matrix kernels spend longer setting up than this takes.
        scores = (queries[..., None, :] * keys[..., None, :, :]).sum(-1, keepdim=True) * scale
        return (scores.softmax(-2) * values[..., None, :, :]).sum(-2)
    is_narrow_on_cpu = queries.is_cpu and queries.dtype != torch.float32
    is_small = queries.shape[:-1].numel() * keys.shape[-2] <= _MOST_SCORES
    if is_narrow_on_cpu and is_small and mask is not None and not torch.cpu._is_amx_tile_supported():
        return torch.add(mask, queries @ keys.mT, alpha=scale).softmax(-1) @ values  # See `attend_head_by_head`.
    if is_narrow_on_cpu and torch.is_grad_enabled():
        # The CPU's backward kernel is slower in bfloat16 than in float32.
        wide_mask = None if mask is None else mask.float()
        return attend(queries.float(), keys.float(), values.float(), wide_mask, scale).to(queries.dtype)
    return F.scaled_dot_product_attention(queries, keys, values, mask, scale=scale)


def attend_head_by_head(
    module: nn.Module, queries: Tensor, keys: Tensor, values: Tensor, mask: None, scaling: float, **unused: object
) -> tuple[Tensor, None]:
    """Unmasked attention in transformers' calling convention, for vision towers in bfloat16 on a CPU.

    Without AMX, torch's fused kernel misses the bfloat16 instructions and takes twice as long as this.
    """
    heads = zip((queries * scaling).flatten(0, 1), keys.flatten(0, 1), values.flatten(0, 1), strict=True)
    attended = torch.stack([(query @ key.T).softmax(-1) @ value for query, key, value in heads])
    return attended.view(queries.shape).transpose(1, 2), None
