"""What layers keep of earlier tokens, and passes of whole prompts or responses over it.

Most layers keep each token's keys and values. A recurrent layer keeps one state of a fixed size for each row.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from .attention import Packing, attend
from .layers import Recurrence, State

# For each row, where each of its images starts and ends among its new tokens.
ImageSpans = Sequence[Sequence[tuple[int, int]]]


@dataclass(frozen=True)
class KeyShape:
    """One kind of attention layer."""

    key_heads: int
    heads_per_key: int
    head_size: int
    window: int | None = None  # A token sees only so many tokens, itself included.
    sees_whole_images: bool = False  # An image's tokens also see the rest of that image.


@dataclass(frozen=True)
class CacheShape:
    """By layer. One that borrows another layer's keys is in neither mapping. States are in float32."""

    keys: Mapping[int, KeyShape]
    states: Mapping[int, tuple[tuple[int, ...], ...]]
    dtype: torch.dtype
    device: torch.device

    @cached_property
    def kinds(self) -> dict[KeyShape, list[int]]:
        """The layers of each kind, whose keys and values are stored as one tensor."""
        return {kind: [layer for layer in self.keys if self.keys[layer] == kind] for kind in self.keys.values()}

    def place(self, layer: int) -> tuple[KeyShape, int]:
        return self.keys[layer], self.kinds[self.keys[layer]].index(layer)

    @cached_property
    def bytes_per_token(self) -> int:
        return sum(2 * kind.key_heads * kind.head_size for kind in self.keys.values()) * self.dtype.itemsize

    @cached_property
    def bytes_per_row(self) -> int:
        return 4 * sum(math.prod(size) for sizes in self.states.values() for size in sizes)

    def blank_state(self, layer: int) -> State:
        return tuple(torch.zeros(size, device=self.device) for size in self.states[layer])


@dataclass(frozen=True, eq=False)
class Segment:
    """What a run of prompt tokens leaves behind."""

    shape: CacheShape
    tokens: int
    keys: Mapping[KeyShape, Tensor]  # [layers of the kind, 2, heads, tokens, size]
    states: Mapping[int, State]  # By layer, after the last token.

    def __getitem__(self, layer: int) -> Tensor:
        """The layer's keys and values, [2, heads, tokens, size]."""
        kind, place = self.shape.place(layer)
        return self.keys[kind][place]

    @property
    def nbytes(self) -> int:
        return self.tokens * self.shape.bytes_per_token + self.shape.bytes_per_row


Segments = Sequence[Segment]


def _stack(shape: CacheShape, rows: Sequence[Segments]) -> tuple[dict[KeyShape, Tensor], Tensor]:
    """Left-pad rows into [layers, 2, batch, heads, longest, size]; also [batch, longest] real slots."""
    lengths = [sum(segment.tokens for segment in segments) for segments in rows]
    longest, stacks = max(lengths), {}
    for kind, layers in shape.kinds.items():
        size = (len(layers), 2, len(rows), kind.key_heads, longest, kind.head_size)
        stacks[kind] = stacked = torch.empty(size, dtype=shape.dtype, device=shape.device)
        for row, (segments, length) in enumerate(zip(rows, lengths, strict=True)):
            start = longest - length
            stacked[:, :, row, :, :start] = 0  # Masked out, but a stray NaN would still spread.
            for segment in segments:
                stacked[:, :, row, :, start : start + segment.tokens] = segment.keys[kind]
                start += segment.tokens
    real = torch.arange(longest) >= longest - torch.tensor(lengths)[:, None]
    return stacks, real.to(shape.device)


def _states_after(shape: CacheShape, rows: Sequence[Segments], layer: int) -> State:
    states = (segments[-1].states[layer] if segments else shape.blank_state(layer) for segments in rows)
    return tuple(torch.stack(parts) for parts in zip(*states, strict=True))


def _of_rows(state: State, rows: Tensor) -> State:
    return tuple(part.index_select(0, rows) for part in state)


def _additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)


class _CausalRows:
    """Rows of new tokens. Each sees the slots of its cache that `real` [batch, slots] marks, and itself so far."""

    def __init__(self, shape: CacheShape, packing: Packing, real: Tensor, images: ImageSpans) -> None:
        self.packing, self._masks = packing, {}
        for kind in shape.kinds:
            own = real.new_ones(len(real), packing.length, packing.length).tril()
            for row, spans in enumerate(images if kind.sees_whole_images else ()):
                for start, end in spans:
                    own[row, start:end, start:end] = True
            visible = torch.cat([real[:, None].expand(-1, packing.length, -1), own], -1)
            if kind.window is not None:
                places = torch.cat([real, real.new_ones(len(real), packing.length)], 1).cumsum(1)
                visible &= places[:, None] > places[:, -packing.length :, None] - kind.window
            # Query heads that share a key head are laid end to end, so that keys are never copied per head.
            self._masks[kind] = _additive(visible, shape.dtype).repeat(1, kind.heads_per_key, 1)[:, None]

    def padded(self, states: Tensor) -> Tensor:
        """[tokens, heads, size] to [batch, heads, length, size]."""
        return self.packing.unpack(states).transpose(1, 2)

    def attend(self, kind: KeyShape, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        """Packed queries, and the padded keys and values of the cache and the new tokens together."""
        queries = self.padded(queries)
        grouped = queries.reshape(*keys.shape[:2], -1, keys.shape[-1])
        attended = attend(grouped, keys, values, self._masks[kind], scale)
        return self.packing.pack(attended.reshape(queries.shape).transpose(1, 2).flatten(2))


class PrefixCache:
    """One pass over new tokens after constant prefixes; row r follows `prefixes[prefix_of_row[r]]`."""

    def __init__(
        self,
        shape: CacheShape,
        packing: Packing,
        prefixes: Sequence[Segments],
        prefix_of_row: Tensor,
        images: ImageSpans = (),
    ) -> None:
        self._shape, self._prefixes, self._prefix_of_row = shape, prefixes, prefix_of_row
        self._stacks, real = _stack(shape, prefixes)
        self._rows = _CausalRows(shape, packing, real[prefix_of_row], images)

    def __call__(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        kind, place = self._shape.place(layer)
        cache = self._stacks[kind][place].index_select(1, self._prefix_of_row)
        keys, values = (
            torch.cat([old, self._rows.padded(new)], 2) for old, new in zip(cache, (keys, values), strict=True)
        )
        return self._rows.attend(kind, queries, keys, values, scale)

    def recur(self, layer: int, inputs: Tensor, recurrence: Recurrence) -> Tensor:
        return self._scan(layer, inputs, recurrence)[0]

    def _scan(self, layer: int, inputs: Tensor, recurrence: Recurrence) -> tuple[Tensor, State]:
        before = _of_rows(_states_after(self._shape, self._prefixes, layer), self._prefix_of_row)
        return recurrence.scan(inputs, self._rows.packing, before)


class Prefill(PrefixCache):
    """A pass that keeps what its tokens leave behind. Each row has a prefix of its own."""

    def __init__(self, shape: CacheShape, packing: Packing, prefixes: Sequence[Segments], images: ImageSpans) -> None:
        super().__init__(shape, packing, prefixes, torch.arange(len(prefixes), device=shape.device), images)
        self._keys: dict[int, Tensor] = {}
        self._states: dict[int, State] = {}

    def __call__(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        self._keys[layer] = torch.stack([keys, values])
        return super().__call__(layer, queries, keys, values, scale)

    def recur(self, layer: int, inputs: Tensor, recurrence: Recurrence) -> Tensor:
        outputs, self._states[layer] = self._scan(layer, inputs, recurrence)
        return outputs

    def segments(self) -> list[Segment]:
        """One a row, each with memory of its own."""
        lengths = self._rows.packing.lengths
        by_row = {
            kind: torch.stack([self._keys[layer] for layer in layers]).transpose(2, 3).split(lengths, 3)
            for kind, layers in self._shape.kinds.items()
        }
        return [
            Segment(
                self._shape,
                length,
                {kind: rows[row].clone(memory_format=torch.contiguous_format) for kind, rows in by_row.items()},
                {layer: tuple(part[row].clone() for part in state) for layer, state in self._states.items()},
            )
            for row, length in enumerate(lengths)
        ]


class PrefixTree:
    """One pass over images, the questions about them and the responses to those, for when the prompts' keys depend
    on trained weights. Each image and each question is still run once.

    A level is a packing of rows, and for each row the row of the level before that it continues. `images` are those
    of the first level.
    """

    def __init__(self, shape: CacheShape, levels: Sequence[tuple[Packing, Tensor]], images: ImageSpans) -> None:
        self._shape = shape
        self._levels: list[tuple[_CausalRows, Tensor]] = []
        self._sizes = [sum(packing.lengths) for packing, _ in levels]
        real = torch.ones(1, 0, dtype=torch.bool, device=shape.device)
        for packing, parents in levels:
            rows = _CausalRows(shape, packing, real := real[parents], () if self._levels else images)
            self._levels.append((rows, parents))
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
            attended.append(rows.attend(self._shape.keys[layer], asking, seen[0], seen[1], scale))
        return torch.cat(attended)

    def recur(self, layer: int, inputs: Tensor, recurrence: Recurrence) -> Tensor:
        state, outputs = _states_after(self._shape, [()], layer), []
        for (rows, parents), part in zip(self._levels, inputs.split(self._sizes), strict=True):
            output, state = recurrence.scan(part, rows.packing, _of_rows(state, parents))
            outputs.append(output)
        return torch.cat(outputs)
