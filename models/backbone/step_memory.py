"""The tensors that a decode step works on. A recorded step holds only while their shapes and addresses do."""

import math
from collections.abc import Hashable

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor


def roomy_size(present: int, needed: int, multiple: int, headroom: float = 0.25) -> int:
    """The present size, until it is too small or twice too large."""
    wanted = math.ceil(needed * (1 + headroom) / multiple) * multiple
    return present if needed <= present < 2 * wanted else wanted


class StepMemory:
    """With `stable`, sizes are rounded up and change seldom, so that one recording of a step serves for long.

    A row is decoded in a slot. Live rows fill the first slots, and the rest compute nonsense that nothing reads.
    """

    def __init__(self, device: torch.device, most_rows: int, stable: bool) -> None:
        self.device, self.stable, self._most_rows = device, stable, most_rows
        self.slots = self._capacity = 0
        self.changed = True  # Since the step was last recorded.
        self._settings: dict[Hashable, int] = {}
        self._inputs: dict[Hashable, Tensor] = {}
        self._row_states: dict[str, Tensor] = {}

    def seat(self, rows: int) -> None:
        self.slots = min(self._most_rows, self.size("slots", rows, multiple=8))
        capacity = min(self._most_rows, roomy_size(self._capacity, self.slots, multiple=8))
        if capacity != self._capacity:
            for name, state in self._row_states.items():
                self._row_states[name] = F.pad(state, (0, 0) * (state.dim() - 1) + (0, capacity - self._capacity))
            self._capacity, self.changed = capacity, True

    def setting(self, name: Hashable, value: int) -> int:
        """Note a value that decides which operations a step runs."""
        self.changed |= self._settings.get(name) != value
        self._settings[name] = value
        return value

    def size(self, name: Hashable, needed: int, multiple: int = 1) -> int:
        rounded = roomy_size(self._settings.get(name, 0), needed, multiple, headroom=0)
        return self.setting(name, rounded if self.stable else needed)

    def put(self, name: Hashable, values: NDArray[np.generic]) -> Tensor:
        """Send values to the device, into the tensor that had this name before if they fit it."""
        new, old = torch.from_numpy(values), self._inputs.get(name)
        if old is not None and old.shape == new.shape:
            return old.copy_(new)
        self._inputs[name], self.changed = new.to(self.device, copy=True), True
        return self._inputs[name]

    def put_rows(self, name: Hashable, values: object, dtype: type[np.generic]) -> Tensor:
        """One value or array for each live row. The other slots get zeros."""
        live = np.asarray(values, dtype)
        padded = np.zeros((self.slots, *live.shape[1:]), dtype)
        padded[: len(live)] = live
        return self.put(name, padded)

    def row_state(self, name: str, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """[slots, *shape], kept between steps. It follows a row that moves; its user resets it for one that joins."""
        if name not in self._row_states:
            self._row_states[name] = torch.zeros(self._capacity, *shape, dtype=dtype, device=self.device)
        return self._row_states[name][: self.slots]

    def move_row(self, source: int, target: int) -> None:
        for state in self._row_states.values():
            state[target] = state[source]
