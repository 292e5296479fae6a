"""Copies of a module that share its frozen weights."""

import copy
from typing import TypeVar

from torch import nn

Module = TypeVar("Module", bound=nn.Module)


def fork(module: Module) -> Module:
    """A copy that costs only the memory of the weights that are being trained."""
    frozen = [weight for weight in module.parameters() if not weight.requires_grad]
    scales = [weight.quant_state for weight in frozen if hasattr(weight, "quant_state")]  # Of 4-bit weights.
    return copy.deepcopy(module, {id(shared): shared for shared in (*frozen, *scales)})
