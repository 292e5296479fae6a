from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


class _Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        results = operation(*args, **kwargs or {})
        assert all(isinstance(each, torch.Tensor | None) for each in tree_leaves(results)), f"{operation} reads back"
        assert torch.Tag.dynamic_output_shape not in operation.tags or "index" in operation.name(), operation
        self.calls.append((operation, (args, kwargs or {}), tree_leaves(results)))
        return results

    def replay(self):
        remade = {}
        for operation, given, results in self.calls:
            args, kwargs = tree_map_only(torch.Tensor, lambda tensor: remade.get(id(tensor), tensor), given)
            remade.update(zip(map(id, results), tree_leaves(operation(*args, **kwargs)), strict=True))


def recorded(step):
    """Stands in for a CUDA graph: only the first call's tensor operations run again, on the same tensors, and
    reading a value back to the host is an error."""
    tape = _Tape()

    def run():
        if tape.calls:
            return tape.replay()
        with tape, mock.patch.multiple(torch.Tensor, tolist=None, numpy=None):
            return step()

    return run
