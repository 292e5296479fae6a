"""One token's attention over pages, without gathering any keys.

Each page is sent the queries of the rows that read it, and all pages are attended to at once, each alone. A row's
results are then averaged by each page's share of the whole softmax.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .page_pool import PagePool
from .step_memory import StepMemory


class _FusedKernel:
    """torch's memory-efficient attention, called directly because `scaled_dot_product_attention` drops its log-sums."""

    def __init__(self, pools: Sequence[PagePool], asked: Tensor) -> None:
        self._pools, self._queries = pools, _by_page(pools, asked)

    def __call__(self, layer: int, scale: float) -> tuple[Tensor, Tensor]:
        """For each query and page: the result [n, size], and the log-sum-exp of the scores [n]."""
        results, log_sums = [], []
        for pool, asked in zip(self._pools, self._queries, strict=True):
            queries, keys, values = (each.unflatten(0, (pool.span, -1)) for each in (asked, *pool.pages[layer]))
            attended, sums, *_ = torch.ops.aten._scaled_dot_product_efficient_attention.default(
                queries, keys, values, pool.mask.expand(*queries.shape[:3], -1), True, scale=scale
            )
            results.append(attended.flatten(0, 2))
            log_sums.append(sums[..., : queries.shape[2]].flatten())  # The kernel pads them.
        return torch.cat(results), torch.cat(log_sums)


class _Products:
    """The same by two products. Over so few queries, the CPU's fused kernel takes five times as long.

    Calls are the cost here, so all pools share each buffer, and all layers share the views of it.
    """

    def __init__(self, pools: Sequence[PagePool], asked: Tensor) -> None:
        self._results, self._scores = torch.empty_like(asked), asked.new_empty(len(asked), pools[0].page_tokens)
        self._mask = torch.empty_like(self._scores, dtype=torch.float32)
        for pool, mask in zip(pools, _by_page(pools, self._mask), strict=True):
            mask.unflatten(0, (pool.span, -1)).copy_(pool.mask)
        self._views = list(
            zip(pools, *(_by_page(pools, each) for each in (asked, self._scores, self._results)), strict=True)
        )

    def __call__(self, layer: int, scale: float) -> tuple[Tensor, Tensor]:
        for pool, queries, scores, _ in self._views:
            torch.bmm(queries, pool.pages[layer][0].mT, out=scores)
        masked = torch.add(self._mask, self._scores, alpha=scale)
        shares = masked.softmax(-1)
        self._scores.copy_(shares)
        for pool, _, scores, results in self._views:
            torch.bmm(scores, pool.pages[layer][1], out=results)
        return self._results, masked.amax(-1).sub_(shares.amax(-1).log_())


def _by_page(pools: Sequence[PagePool], flat: Tensor) -> list[Tensor]:
    """[n, ...] to each pool's [span * key heads, queries, ...]."""
    parts = flat.split([len(pool.senders) * pool.kind.heads_per_key for pool in pools])
    return [part.unflatten(0, (pool.span * pool.kind.key_heads, -1)) for pool, part in zip(pools, parts, strict=True)]


class PagedAttention:
    """Each slot's attention over its runs in several pools of one kind."""

    def __init__(self, memory: StepMemory, *pools: PagePool) -> None:
        self._memory, self._pools, self._kind = memory, pools, pools[0].kind
        self._tables: list[object] = [None] * len(pools)

    def arrange(self) -> None:
        """Follow the pools, after they were arranged."""
        memory, pools = self._memory, self._pools
        if all(pool.table is table for pool, table in zip(pools, self._tables, strict=True)):
            return
        self._tables = [pool.table for pool in pools]
        offsets = self._kind.heads_per_key * np.cumsum([0, *(len(pool.senders) for pool in pools[:-1])])
        parts = np.hstack([pool.parts + offset for pool, offset in zip(pools, offsets, strict=True)])
        self._senders = memory.put((id(self), "senders"), np.concatenate([pool.senders for pool in pools]))
        self._parts = memory.put((id(self), "parts"), parts.ravel())
        self._starts = memory.put((id(self), "starts"), np.arange(len(parts)) * parts.shape[1])
        # A softmax over a short last axis is slow.
        self._parts_by_page = memory.put((id(self), "parts by page"), parts.T.copy())

    def begin(self) -> None:
        """Start a step, once the pools have their masks."""
        kind, like = self._kind, self._pools[0].pages[0][0]
        self._asked = like.new_empty(len(self._senders), kind.heads_per_key * kind.head_size)
        self._kernel = (_Products if like.is_cpu else _FusedKernel)(self._pools, self._asked.view(-1, kind.head_size))

    def __call__(self, layer: int, queries: Tensor, scale: float) -> Tensor:
        """[slots, ...] to [slots, heads * size]."""
        torch.index_select(queries.reshape(-1, self._asked.shape[1]), 0, self._senders, out=self._asked)
        results, log_sums = self._kernel(layer, scale)
        if len(self._parts_by_page) == 1:
            return results.index_select(0, self._parts).view(len(queries), -1)
        shares = log_sums.take(self._parts_by_page).softmax(0).T.flatten().to(results.dtype)
        attended, *_ = torch.embedding_bag(results, self._parts, self._starts, per_sample_weights=shares)
        return attended.view(len(queries), -1)
