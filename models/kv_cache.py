"""Keys and values of earlier tokens, for decoding step by step and for whole-sequence passes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .backbone import Backbone

# A segment is the keys and values of a run of prompt tokens: [layers, 2, heads, tokens, size].
Segments = Sequence[Tensor]


def _stack(backbone: Backbone, rows: Sequence[Segments], room: int) -> tuple[Tensor, Tensor]:
    """Left-pad rows into [layers, 2, batch, heads, longest + room, size]; also [batch, longest] real slots."""
    lengths = [sum(segment.shape[-2] for segment in segments) for segments in rows]
    longest = max(lengths)
    shape = (backbone.layer_count, 2, len(rows), backbone.key_heads, longest + room, backbone.head_size)
    stacked = torch.empty(shape, dtype=backbone.dtype, device=backbone.device)
    for row, (segments, length) in enumerate(zip(rows, lengths, strict=True)):
        start = longest - length
        stacked[:, :, row, :, :start] = 0  # Masked out, but a stray NaN would still spread.
        for segment in segments:
            stacked[:, :, row, :, start : start + segment.shape[-2]] = segment
            start += segment.shape[-2]
    real = torch.arange(longest) >= longest - torch.tensor(lengths)[:, None]
    return stacked, real.to(backbone.device)


class FixedPast:
    """A constant past, attended to by one causal pass. Gradients flow through the new tokens."""

    def __init__(self, backbone: Backbone, rows: Sequence[Segments]) -> None:
        self._past, self._real = _stack(backbone, rows, room=0)
        self._new: list[tuple[Tensor, Tensor]] = []

    def visible(self, new_tokens: int) -> Tensor:
        causal = self._real.new_ones(len(self._real), new_tokens, new_tokens).tril()
        return torch.cat([self._real[:, None].expand(-1, new_tokens, -1), causal], -1)

    def extend(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        self._new.append((keys, values))
        return torch.cat([self._past[layer, 0], keys], -2), torch.cat([self._past[layer, 1], values], -2)

    def new_segments(self, lengths: Sequence[int]) -> list[Tensor]:
        """What the pass added, as one segment a row, each with memory of its own."""
        added = torch.stack([torch.stack(pair) for pair in self._new])
        return [added[:, :, row, :, :length].clone() for row, length in enumerate(lengths)]


class GrowingPast:
    """A past with room for `room` more tokens, written in place one step at a time."""

    def __init__(self, backbone: Backbone, rows: Sequence[Segments], room: int) -> None:
        self._past, real = _stack(backbone, rows, room)
        self._filled = real.shape[1]
        self._real = torch.cat([real, real.new_ones(len(real), room)], -1)

    def visible(self, new_tokens: int) -> Tensor:
        return self._real[:, None, : self._filled + new_tokens]

    def extend(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        all_keys, all_values = self._past[layer, :, :, :, : self._filled + 1]
        all_keys[:, :, -1:], all_values[:, :, -1:] = keys, values
        return all_keys, all_values

    def advance(self) -> None:
        self._filled += 1

    def drop(self, leaving: list[bool]) -> list[int]:
        """Fill the places of leaving rows from the end, which moves the least. Return the rows' new order."""
        count = leaving.count(False)
        last = (row for row in range(count, len(leaving)) if not leaving[row])
        order = [next(last) if leaving[place] else place for place in range(count)]
        for place, row in enumerate(order):
            if place != row:
                self._past[:, :, place, :, : self._filled] = self._past[:, :, row, :, : self._filled]
        self._past, self._real = self._past[:, :, :count], self._real[order]
        return order
