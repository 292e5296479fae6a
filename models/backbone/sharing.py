"""Copies of a module that share its frozen weights."""

import copy
from collections.abc import Iterable
from typing import TypeVar

from torch import nn

Module = TypeVar("Module", bound=nn.Module)


def fork(module: Module, trained_later: Iterable[nn.Parameter] = ()) -> Module:
    """A copy that costs only the memory of the weights that are being trained, or will be."""
    own = set(trained_later)
    frozen = [weight for weight in module.parameters() if not weight.requires_grad and weight not in own]
    scales = [weight.quant_state for weight in frozen if hasattr(weight, "quant_state")]  # Of 4-bit weights.
    return copy.deepcopy(module, {id(shared): shared for shared in (*frozen, *scales)})
