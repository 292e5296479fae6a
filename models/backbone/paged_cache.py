"""What the decode loop keeps of earlier tokens. Its memory follows real lengths, and rollouts share their prompt."""

from collections.abc import Hashable, Sequence

import numpy as np
from torch import Tensor

from .kv_cache import CacheShape
from .layers import Recurrence
from .page_pool import PagePool, shared_by_context
from .paged_attention import PagedAttention
from .prefill import Context
from .step_memory import StepMemory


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
                prompts.fill(slot, [segment.keys[kind] for segment in contexts[slot].segments])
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
            self._attention[kind].begin()

    def __call__(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        kind, place = self._places[layer]
        self._responses[kind].write(place, keys, values)
        return self._attention[kind](place, queries, scale)

    def recur(self, layer: int, inputs: Tensor, recurrence: Recurrence) -> Tensor:
        return recurrence.step(inputs, self._states[layer])
