"""Sequences of unequal length without paying for padding."""

from collections.abc import Sequence

import torch
from torch import Tensor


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
