"""The decode loop's keys and values, in pages, so that memory follows real lengths and rollouts share their prompt.

Keys are never gathered. Each page is sent the queries of the rows that read it, one batched attention
covers all pages, and a row's results are then averaged by each page's share of the softmax.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .kv_cache import CacheShape, KeyShape
from .layers import Recurrence
from .prefill import Context
from .step_memory import StepMemory, roomy_size

# Every page gets as many queries as the most read one. So further rows read a second copy.
MOST_READERS = 8
# Finite, so that a page with nothing to see gives a number, which then has no weight.
_HIDDEN = -1e9
# No row sees this page. It pads their tables, and takes what empty slots write.
_BLANK = 0


def shared_by_context(contexts: Iterable[Context]) -> list[Hashable]:
    """For each row, a name for the copy of its prompt that it reads. It holds while the context is alive."""
    readers: Counter[int] = Counter()
    names: list[Hashable] = []
    for context in map(id, contexts):
        names.append((context, readers[context] // MOST_READERS))
        readers[context] += 1
    return names


class PagePool:
    """Runs of tokens, each in pages of its own. The pages in use are always the first, so none is read in vain."""

    def __init__(self, kind: KeyShape, layers: int, dtype: torch.dtype, page_tokens: int, memory: StepMemory) -> None:
        self.kind, self.dtype, self._page_tokens, self._memory = kind, dtype, page_tokens, memory
        size = (2, 0, kind.key_heads, page_tokens, kind.head_size)
        self._layers = [torch.zeros(size, dtype=dtype, device=memory.device) for _ in range(layers)]
        self._runs: dict[Hashable, list[int]] = {}
        self._arranged: object = None

    @property
    def nbytes(self) -> int:
        return sum(layer.nbytes for layer in self._layers)

    def arrange(self, runs: Sequence[Hashable], tokens: Sequence[int]) -> list[int]:
        """Give each row the run that it names, with room for its tokens. Runs that no row names are freed.

        Returns a row for each run that is new.
        """
        counts = [math.ceil(count / self._page_tokens) for count in tokens]
        if self._arranged == (arranged := (runs, counts, self._memory.slots)):
            return []
        new = {run: row for row, run in enumerate(runs) if run not in self._runs}
        self._allot(dict(zip(runs, counts, strict=True)))
        self._index(runs)
        self._arranged = arranged
        return list(new.values())

    def fill(self, row: int, layers: Iterable[Tensor]) -> None:
        """Store a row's whole run from each layer's keys and values, [2, heads, tokens, size]."""
        pages = self.table[row][self.table[row] != _BLANK]
        places = torch.from_numpy(pages).to(self._memory.device)
        for layer, states in zip(self._layers, layers, strict=True):
            padded = F.pad(states, (0, 0, 0, len(pages) * self._page_tokens - states.shape[2]))
            layer.index_copy_(1, places, padded.unflatten(2, (-1, self._page_tokens)).transpose(1, 2))

    def reveal(self, tokens: Tensor, asking: Tensor | None = None) -> None:
        """Let each slot see so many `tokens` [slots] of its run. A window ends at the `asking` token's place."""
        hidden = self._token_places >= tokens[self._readers[:, :1, None]]
        if self.kind.window is not None and asking is not None:
            hidden = hidden | (self._token_places <= asking[self._readers[..., None]] - self.kind.window)
            hidden = hidden[:, :, None].expand(-1, -1, self.kind.heads_per_key, -1).flatten(1, 2)
        dtype = torch.float32 if hidden.is_cpu else self.dtype  # That of the scores which it is added to.
        self._mask = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, _HIDDEN)[:, None]

    def aim(self, places: Tensor) -> None:
        """Choose where in its run each slot writes, `places` [slots]."""
        pages = self._memory_table.gather(1, places[:, None] // self._page_tokens)
        heads = torch.arange(self.kind.key_heads, device=places.device)
        self._targets = ((pages * len(heads) + heads) * self._page_tokens + places[:, None] % self._page_tokens).view(
            -1
        )

    def write(self, layer: int, keys: Tensor, values: Tensor) -> None:
        """One token a slot, each [slots, heads, size]."""
        for stored, states in zip(self._tokens[layer], (keys, values), strict=True):
            stored.index_copy_(0, self._targets, states.flatten(0, 1))

    def attend(self, layer: int, queries: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        """`queries` [slots * key heads, heads per key * size] against each page alone.

        Returns the results [n, size] and their scores' log-sum-exps [n], ordered by page, key head, reader and
        head of the key's group.
        """
        keys, values = self._pages[layer]
        asked = queries.index_select(0, self._queries).view(*keys.shape[:2], -1, keys.shape[-1])
        attended, log_sums = _attend_with_log_sums(asked, keys, values, self._mask, scale)
        return attended.flatten(0, 2), log_sums.flatten()

    def _allot(self, counts: dict[Hashable, int]) -> None:
        self._runs = {run: self._runs.get(run, [])[:count] for run, count in counts.items()}
        end = 1 + sum(counts.values())
        held = {page for pages in self._runs.values() for page in pages}
        free = (page for page in range(1, end) if page not in held)
        moves = {page: next(free) for page in sorted(held) if page >= end}
        for run, pages in self._runs.items():
            pages[:] = [moves.get(page, page) for page in pages] + [next(free) for _ in range(counts[run] - len(pages))]
        if moves:
            sources, targets = torch.tensor([*moves.items()], device=self._memory.device).unbind(1)
            for layer in self._layers:
                layer.index_copy_(1, targets, layer.index_select(1, sources))

        present = self._layers[0].shape[1]
        capacity = roomy_size(present, end, multiple=16)
        if capacity != present:
            for number, layer in enumerate(self._layers):  # One at a time, so that the cache is never held twice.
                self._layers[number] = F.pad(layer, (0, 0, 0, 0, 0, 0, 0, capacity - present))
                self._pages = self._tokens = []
        self._span = self._memory.setting((id(self), "pages"), capacity if self._memory.stable else end)
        self._pages = [layer[:, : self._span].unbind() for layer in self._layers]
        self._tokens = [layer.flatten(1, 3).unbind() for layer in self._layers]

    def _index(self, runs: Sequence[Hashable]) -> None:
        memory, heads = self._memory, self.kind.key_heads
        width = memory.size((id(self), "width"), max(1, *map(len, self._runs.values())), multiple=4)
        self.table = np.full((memory.slots, width), _BLANK)  # Each slot's pages.
        turns = np.zeros((memory.slots, 1), int)  # Its place among the readers of those.
        seen: Counter[Hashable] = Counter()
        for row, run in enumerate(runs):
            self.table[row, : len(self._runs[run])], turns[row] = self._runs[run], seen[run]
            seen[run] += 1
        readers = np.zeros((self._span, memory.size((id(self), "readers"), max(seen.values()))), int)
        readers[self.table, turns] = np.arange(memory.slots)[:, None]
        starts = np.zeros(self._span, int)
        starts[self.table] = np.arange(width) * self._page_tokens
        starts[_BLANK] = 1 << 40

        group, key_heads = self.kind.heads_per_key, np.arange(heads)[:, None, None]
        firsts = (self.table[:, None, None] * heads + key_heads) * readers.shape[1] + turns[:, None, None]
        # Where `attend` puts each slot's and head's results, and how many it gives.
        self.parts = (firsts * group + np.arange(group)[:, None]).reshape(-1, width)
        self.results = readers.size * heads * group
        self._memory_table = memory.put((id(self), "table"), self.table)
        self._readers = memory.put((id(self), "readers"), readers)
        self._queries = memory.put(
            (id(self), "queries"), (readers[:, None] * heads + np.arange(heads)[:, None]).ravel()
        )
        self._token_places = memory.put((id(self), "places"), starts[:, None, None] + np.arange(self._page_tokens))


def _attend_with_log_sums(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """Attention [pages, heads, queries, size], and its scores' log-sum-exps [pages, heads, queries]."""
    if queries.is_cpu:  # The CPU's fused kernel takes several times as long over so few queries.
        scores = torch.add(mask, queries @ keys.mT, alpha=scale)
        shares = scores.softmax(-1)
        return shares.to(values.dtype) @ values, scores.amax(-1).sub_(shares.amax(-1).log_())
    # The kernel behind `scaled_dot_product_attention`, which drops the log-sum-exps.
    attended, log_sums, *_ = torch.ops.aten._scaled_dot_product_efficient_attention.default(
        queries, keys, values, mask.expand(*queries.shape[:3], -1), True, scale=scale
    )
    return attended, log_sums[..., : queries.shape[2]]  # The kernel pads them.


class PagedAttention:
    """Each slot's attention over its runs in several pools of one shape."""

    def __init__(self, memory: StepMemory, *pools: PagePool) -> None:
        self._memory, self._pools = memory, pools
        self._tables: list[object] = [None] * len(pools)

    def arrange(self) -> None:
        """Follow the pools, after they were arranged."""
        if all(pool.table is table for pool, table in zip(self._pools, self._tables, strict=True)):
            return
        self._tables = [pool.table for pool in self._pools]
        offsets = np.cumsum([0, *(pool.results for pool in self._pools)])
        parts = np.hstack([pool.parts + offset for pool, offset in zip(self._pools, offsets, strict=False)])
        self._parts = self._memory.put((id(self), "parts"), parts)
        # A softmax over a short last axis is slow.
        self._parts_by_page = self._memory.put((id(self), "parts by page"), parts.T.copy())

    def __call__(self, layer: int, queries: Tensor, scale: float) -> Tensor:
        """[slots, ...] to [slots, heads * size]."""
        grouped = queries.reshape(len(queries) * self._pools[0].kind.key_heads, -1)
        results, log_sums = zip(*(pool.attend(layer, grouped, scale) for pool in self._pools), strict=True)
        if self._parts.shape[1] == 1:
            return torch.index_select(results[0], 0, self._parts[:, 0]).view(len(queries), -1)
        shares = torch.cat(log_sums).take(self._parts_by_page).softmax(0).T.contiguous().to(queries.dtype)
        attended = F.embedding_bag(self._parts, torch.cat(results), per_sample_weights=shares, mode="sum")
        return attended.view(len(queries), -1)


class PagedCache:
    """The prompts and responses of the rows being decoded. Between calls of `arrange`, a step changes no shape or
    address and takes its place from a tensor, so that it can be recorded once and replayed."""

    def __init__(self, shape: CacheShape, page_tokens: int, memory: StepMemory) -> None:
        self._shape, self._memory = shape, memory
        self._prompts, self._responses = (
            {
                kind: PagePool(kind, len(layers), shape.dtype, page_tokens, memory)
                for kind, layers in shape.kinds.items()
            }
            for _ in range(2)
        )
        self._attention = {k: PagedAttention(memory, self._prompts[k], self._responses[k]) for k in shape.kinds}
        self._places = {layer: shape.place(layer) for layer in shape.keys}

    @property
    def nbytes(self) -> int:
        return sum(pool.nbytes for pools in (self._prompts, self._responses) for pool in pools.values())

    def arrange(
        self, rows: Sequence[Hashable], contexts: Sequence[Context], room: Sequence[int], joining: Sequence[int]
    ) -> None:
        """By slot: the row, its prompt, and the tokens of its response that must fit. `joining` slots' rows are new."""
        lengths, copies = [context.length - 1 for context in contexts], shared_by_context(contexts)
        self._prompt_lengths = self._memory.put_rows("prompt lengths", lengths, np.int64)
        for kind, prompts in self._prompts.items():
            self._responses[kind].arrange(rows, room)
            for slot in prompts.arrange(copies, lengths):
                layers = zip(*(segment.keys[kind] for segment in contexts[slot].segments), strict=True)
                prompts.fill(slot, (torch.cat(segments, 2) for segments in layers))
            self._attention[kind].arrange()
        self._states = {
            layer: tuple(self._memory.row_state(f"state {layer}.{n}", *size) for n, size in enumerate(sizes))
            for layer, sizes in self._shape.states.items()
        }
        for slot in joining:
            for layer, state in self._states.items():
                for part, start in zip(state, contexts[slot].segments[-1].states[layer], strict=True):
                    part[slot] = start

    def begin(self, decoded: Tensor) -> None:
        """Start a step, before which each slot has `decoded` so many tokens."""
        for kind, responses in self._responses.items():
            self._prompts[kind].reveal(self._prompt_lengths, self._prompt_lengths + decoded)
            responses.reveal(decoded + 1, decoded)
            responses.aim(decoded)

    def __call__(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        kind, place = self._places[layer]
        self._responses[kind].write(place, keys, values)
        return self._attention[kind](place, queries, scale)

    def recur(self, layer: int, inputs: Tensor, recurrence: Recurrence) -> Tensor:
        return recurrence.step(inputs, self._states[layer])
