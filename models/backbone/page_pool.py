"""Keys and values in pages of a fixed size, and the tables that say which rows read each page."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .kv_cache import KeyShape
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
        self.kind, self.dtype, self.page_tokens, self._memory = kind, dtype, page_tokens, memory
        size = (2, 0, kind.key_heads, page_tokens, kind.head_size)
        self._layers = [torch.zeros(size, dtype=dtype, device=memory.device) for _ in range(layers)]
        self._runs: dict[Hashable, list[int]] = {}
        self._arranged: object = None
        self.span = 0  # The pages that a step reads.
        self.pages: list[tuple[Tensor, ...]] = []  # Each layer's keys and values, [span * heads, page, size].

    @property
    def nbytes(self) -> int:
        return sum(layer.nbytes for layer in self._layers)

    def arrange(self, runs: Sequence[Hashable], tokens: Sequence[int]) -> list[int]:
        """Give each row the run that it names, with room for its tokens. Runs that no row names are freed.

        Returns a row for each run that is new.
        """
        counts = [math.ceil(count / self.page_tokens) for count in tokens]
        if self._arranged == (arranged := (runs, counts, self._memory.slots)):
            return []
        new = {run: row for row, run in enumerate(runs) if run not in self._runs}
        self._allot(dict(zip(runs, counts, strict=True)))
        self._index(runs)
        self._arranged = arranged
        return list(new.values())

    def fill(self, row: int, parts: Sequence[Tensor]) -> None:
        """Store a row's whole run from its consecutive parts, each [layers, 2, heads, tokens, size]."""
        pages = self.table[row][self.table[row] != _BLANK]
        places = torch.from_numpy(pages).to(self._memory.device)
        spare = len(pages) * self.page_tokens - sum(part.shape[3] for part in parts)
        run = torch.cat([*parts, parts[0].new_zeros(*parts[0].shape[:3], spare, self.kind.head_size)], 3)
        by_page = torch.unflatten(run, 3, (-1, self.page_tokens)).transpose(2, 3)
        for layer, states in zip(self._layers, by_page, strict=True):
            layer.index_copy_(1, places, states)

    def reveal(self, tokens: Tensor, asking: Tensor | None = None) -> None:
        """Let each slot see so many `tokens` [slots] of its run. A window ends at the `asking` token's place."""
        hidden = self._token_places >= tokens[self._readers[:, :1, None]]
        if self.kind.window is not None and asking is not None:
            hidden = hidden | (self._token_places <= asking[self._readers[..., None]] - self.kind.window)
            hidden = hidden[:, :, None].expand(-1, -1, self.kind.heads_per_key, -1).flatten(1, 2)
        dtype = torch.float32 if hidden.is_cpu else self.dtype  # That of the scores which it is added to.
        self.mask = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, _HIDDEN)[:, None]

    def aim(self, places: Tensor) -> None:
        """Choose where in its run each slot writes, `places` [slots]."""
        pages = self._memory_table.gather(1, places[:, None] // self.page_tokens)
        heads = torch.arange(self.kind.key_heads, device=places.device)
        self._targets = (pages * len(heads) + heads).mul_(self.page_tokens).add_(places[:, None] % self.page_tokens)
        self._targets = self._targets.flatten()

    def write(self, layer: int, keys: Tensor, values: Tensor) -> None:
        """One token a slot, each [slots, heads, size]."""
        for stored, states in zip(self._tokens[layer], (keys, values), strict=True):
            stored.index_copy_(0, self._targets, states.flatten(0, 1))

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

        capacity = roomy_size(present := self._layers[0].shape[1], end, multiple=16)
        if capacity != present:
            self.pages, self._tokens = [], []  # Then layer by layer, so that the cache is never held twice.
            for number, layer in enumerate(self._layers):
                self._layers[number] = F.pad(layer, (0, 0, 0, 0, 0, 0, 0, capacity - present))
            self._tokens = [layer.flatten(1, 3).unbind() for layer in self._layers]
        span = self._memory.setting((id(self), "pages"), capacity if self._memory.stable else end)
        if not self.pages or span != self.span:
            self.span, self.pages = span, [layer[:, :span].flatten(1, 2).unbind() for layer in self._layers]

    def _index(self, runs: Sequence[Hashable]) -> None:
        memory, heads = self._memory, self.kind.key_heads
        width = memory.size((id(self), "width"), max(1, *map(len, self._runs.values())), multiple=4)
        self.table = np.full((memory.slots, width), _BLANK)  # Each slot's pages.
        turns = np.zeros((memory.slots, 1), int)  # Its place among the readers of those.
        seen: Counter[Hashable] = Counter()
        for row, run in enumerate(runs):
            self.table[row, : len(self._runs[run])], turns[row] = self._runs[run], seen[run]
            seen[run] += 1
        readers = np.zeros((self.span, memory.size((id(self), "readers"), max(seen.values()))), int)
        readers[self.table, turns] = np.arange(memory.slots)[:, None]
        starts = np.zeros(self.span, int)
        starts[self.table] = np.arange(width) * self.page_tokens
        starts[_BLANK] = 1 << 40

        self._memory_table = memory.put((id(self), "table"), self.table)
        self._readers = memory.put((id(self), "readers"), readers)
        self._token_places = memory.put((id(self), "places"), starts[:, None, None] + np.arange(self.page_tokens))

        # Queries go to [span, key heads, readers, heads per key]. `senders` says from which slot and key head, and
        # `parts` [slots * heads, width] says where each slot's and head's are.
        group, key_heads = self.kind.heads_per_key, np.arange(heads)[:, None]
        self.senders = (readers[:, None] * heads + key_heads).ravel()
        firsts = (self.table[:, None] * heads + key_heads) * readers.shape[1] + turns[:, None]
        self.parts = (firsts[:, :, None] * group + np.arange(group)[:, None]).reshape(-1, width)
