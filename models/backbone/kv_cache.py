"""Key-value caches, and attention over them: for passes over whole responses, and for decoding step by step."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .attention import Packing, attend

# A segment is the keys and values of a run of prompt tokens: [layers, 2, heads, tokens, size].
Segments = Sequence[Tensor]


@dataclass(frozen=True)
class CacheShape:
    """What a family's layers keep of each token."""

    layers: int
    key_heads: int
    heads_per_key: int
    head_size: int
    dtype: torch.dtype
    device: torch.device

    @property
    def bytes_per_token(self) -> int:
        return 2 * self.layers * self.key_heads * self.head_size * self.dtype.itemsize


def _stack(shape: CacheShape, rows: Sequence[Segments], room: int) -> tuple[Tensor, Tensor]:
    """Left-pad rows into [layers, 2, batch, heads, longest + room, size]; also [batch, longest] real slots."""
    lengths = [sum(segment.shape[-2] for segment in segments) for segments in rows]
    longest = max(lengths)
    size = (shape.layers, 2, len(rows), shape.key_heads, longest + room, shape.head_size)
    stacked = torch.empty(size, dtype=shape.dtype, device=shape.device)
    for row, (segments, length) in enumerate(zip(rows, lengths, strict=True)):
        start = longest - length
        stacked[:, :, row, :, :start] = 0  # Masked out, but a stray NaN would still spread.
        for segment in segments:
            stacked[:, :, row, :, start : start + segment.shape[-2]] = segment
            start += segment.shape[-2]
    real = torch.arange(longest) >= longest - torch.tensor(lengths)[:, None]
    return stacked, real.to(shape.device)


def _additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)


class _CausalRows:
    """Rows of new tokens. Each sees the slots of its cache that `real` [batch, slots] marks, and itself so far."""

    def __init__(self, shape: CacheShape, packing: Packing, real: Tensor) -> None:
        self._packing = packing
        causal = real.new_ones(len(real), packing.length, packing.length).tril()
        visible = torch.cat([real[:, None].expand(-1, packing.length, -1), causal], -1)
        # Query heads that share a key head are laid end to end, so that keys are never copied per head.
        self._mask = _additive(visible, shape.dtype).repeat(1, shape.heads_per_key, 1)[:, None]

    def padded(self, states: Tensor) -> Tensor:
        """[tokens, heads, size] to [batch, heads, length, size]."""
        return self._packing.unpack(states).transpose(1, 2)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        """Packed queries, and the padded keys and values of the cache and the new tokens together."""
        queries = self.padded(queries)
        grouped = queries.reshape(*keys.shape[:2], -1, keys.shape[-1])
        attended = attend(grouped, keys, values, self._mask, scale)
        return self._packing.pack(attended.reshape(queries.shape).transpose(1, 2).flatten(2))


class PrefixCache:
    """One pass over new tokens after constant prefixes; row r follows `prefixes[prefix_of_row[r]]`."""

    def __init__(
        self, shape: CacheShape, packing: Packing, prefixes: Sequence[Segments], prefix_of_row: Tensor
    ) -> None:
        self._cache, real = _stack(shape, prefixes, room=0)
        self._prefix_of_row = prefix_of_row
        self._rows = _CausalRows(shape, packing, real[prefix_of_row])

    def __call__(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        cache = self._cache[layer].index_select(1, self._prefix_of_row)
        keys, values = (
            torch.cat([old, self._rows.padded(new)], 2) for old, new in zip(cache, (keys, values), strict=True)
        )
        return self._rows.attend(queries, keys, values, scale)


class PrefixTree:
    """One pass over images, the questions about them and the responses to those, for when the prompts' keys depend
    on trained weights. Each image and each question is still run once.

    A level is a packing of rows, and for each row the row of the level before that it continues.
    """

    def __init__(self, shape: CacheShape, levels: Sequence[tuple[Packing, Tensor]]) -> None:
        self._levels: list[tuple[_CausalRows, Tensor]] = []
        self._sizes = [sum(packing.lengths) for packing, _ in levels]
        real = torch.ones(1, 0, dtype=torch.bool, device=shape.device)
        for packing, parents in levels:
            self._levels.append((_CausalRows(shape, packing, real := real[parents]), parents))
            lengths = torch.tensor(packing.lengths, device=shape.device)
            real = torch.cat([real, torch.arange(packing.length, device=shape.device) < lengths[:, None]], 1)

    def __call__(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        seen, attended = [keys.new_zeros(1, keys.shape[1], 0, keys.shape[2])] * 2, []
        parts = (states.split(self._sizes) for states in (queries, keys, values))
        for (rows, parents), asking, *new in zip(self._levels, *parts, strict=True):
            seen = [
                torch.cat([old.index_select(0, parents), rows.padded(own)], 2)
                for old, own in zip(seen, new, strict=True)
            ]
            attended.append(rows.attend(asking, seen[0], seen[1], scale))
        return torch.cat(attended)


class StaticCache:
    """A static cache with room for `room` more tokens. Between calls of `reach` and `drop`, a step changes no
    shape or address and takes its place from a tensor, so that it can be recorded once and replayed."""

    def __init__(self, shape: CacheShape, rows: Sequence[Segments], room: int) -> None:
        self._cache, real = _stack(shape, rows, room)
        self._start = self._span = real.shape[1]
        self._real = torch.cat([real, real.new_ones(len(real), room)], -1)
        self._slots = torch.arange(self._real.shape[1], device=real.device)

    def reach(self, steps: int) -> None:
        """Attend over enough slots for so many steps in all."""
        self._cache[..., self._span : self._start + steps, :] = 0
        self._span = self._start + steps
        self._views = self._cache[..., : self._span, :].flatten(0, 1).unbind()

    def begin(self, step: Tensor) -> None:
        self._slot = self._start + step
        visible = self._real[:, : self._span] & (self._slots[: self._span] <= self._slot)
        self._mask = _additive(visible, self._cache.dtype)[:, None, None]

    def __call__(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        all_keys = self._views[2 * layer].index_copy_(2, self._slot, keys[:, :, None])
        all_values = self._views[2 * layer + 1].index_copy_(2, self._slot, values[:, :, None])
        grouped = queries.view(*keys.shape[:2], -1, keys.shape[-1])
        return attend(grouped, all_keys, all_values, self._mask, scale).reshape(len(queries), -1)

    def drop(self, leaving: list[bool]) -> list[int]:
        """Fill the places of leaving rows from the end, which moves the least. Return the rows' new order."""
        count = leaving.count(False)
        last = (row for row in range(count, len(leaving)) if not leaving[row])
        order = [next(last) if leaving[place] else place for place in range(count)]
        for place, row in enumerate(order):
            if place != row:
                self._cache[:, :, place, :, : self._span] = self._cache[:, :, row, :, : self._span]
        self._cache, self._real = self._cache[:, :, :count], self._real[order]
        self.reach(self._span - self._start)
        return order
