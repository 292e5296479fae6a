"""Linear layers arranged for passes without gradients, where they take most of the time.

On a CPU, torch lays a weight out afresh for every product, which doubles the cost of a decode step. Here it is laid out
once, and projections of one input are one product.
"""

from collections.abc import Sequence
from typing import Any

import psutil
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

_packed: Any = WeakIdKeyDictionary()


def can_pack(model: Any) -> bool:
    """Packed weights are a second copy. It goes by all memory, not what is free, so that all runs round alike."""
    has_kernels = {torch.float32: torch.cpu._is_avx2_supported, torch.bfloat16: torch.cpu._is_avx512_bf16_supported}
    is_native = model.device.type == "cpu" and model.dtype in has_kernels and has_kernels[model.dtype]()
    return is_native and 8 * sum(weight.nbytes for weight in model.parameters()) <= psutil.virtual_memory().total


class PackedLinear:
    """Linear layers of one input as one oneDNN product, with their outputs side by side."""

    def __init__(self, linears: Sequence[nn.Linear]) -> None:
        weight = torch.cat([linear.weight.detach() for linear in linears])
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight, 64)
        self._bias = None
        if any(linear.bias is not None for linear in linears):
            biases: list[Tensor] = [
                weight.new_zeros(each.out_features) if each.bias is None else each.bias for each in linears
            ]
            self._bias = torch.cat(biases).detach()

    @classmethod
    def of(cls, *linears: nn.Linear) -> "PackedLinear":
        """Kept for as long as the weights exist and do not change."""
        versions = [(id(each), each._version) for linear in linears for each in linear.parameters()]
        if _packed.get(linears[0].weight, [None])[0] != versions:
            _packed[linears[0].weight] = versions, cls(linears)
        packed: PackedLinear = _packed[linears[0].weight][1]
        return packed

    def __call__(self, inputs: Tensor) -> Tensor:
        return self._product(inputs, "none", "")

    def with_gelu(self, inputs: Tensor) -> Tensor:
        return self._product(inputs, "gelu", "tanh")

    def added_to(self, other: Tensor, inputs: Tensor) -> Tensor:
        outputs: Tensor = torch.ops.mkldnn._linear_pointwise.binary(inputs, other, self._weight, self._bias, "add")
        return outputs

    def _product(self, inputs: Tensor, then: str, variant: str) -> Tensor:
        outputs: Tensor = torch.ops.mkldnn._linear_pointwise.default(
            inputs, self._weight, self._bias, then, [], variant
        )
        return outputs
