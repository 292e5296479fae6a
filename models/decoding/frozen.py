"""Copies of the decoder that are quicker at a step: its linear layers are packed, and its adapters already cast."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..backbone.lora import SCALE, LoRALinear
from ..backbone.model import Backbone
from ..backbone.packed_linear import PackedLinear, can_pack
from ..backbone.sharing import Module

# Projections that a layer applies to the same input.
_SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


@torch.no_grad()
def frozen(backbone: Backbone) -> Backbone:
    """It computes what the backbone does now, and without gradients."""
    pack = not backbone.four_bit and can_pack(backbone.family.model)
    other = backbone.with_parts(_frozen(backbone.stack, pack, backbone.dtype))
    if pack:
        other.family = copy.copy(backbone.family)
        other.family.head = PackedLinear.of(backbone.family.head)
    return other


def _frozen(module: Module, pack: bool, dtype: torch.dtype) -> Module:
    other, children = copy.copy(module), dict(module.named_children())
    other._modules = dict(module._modules)
    for kind in (LoRALinear, nn.Linear) if pack else (LoRALinear,):
        linears = {name: children.pop(name) for name in list(children) if type(children[name]) is kind}
        for names in [*(_SIBLINGS if pack else ()), *zip(linears)]:
            if group := {name: linears.pop(name) for name in names if name in linears}:
                product = _Product(list(group.values()), pack, dtype)
                other._modules |= {name: _Part(product, number) for number, name in enumerate(group)}
    other._modules |= {name: _frozen(child, pack, dtype) for name, child in children.items()}
    return other


class _Product:
    """Sibling layers and their adapters. The first to be given an input computes the outputs of all."""

    def __init__(self, layers: Sequence[Any], pack: bool, dtype: torch.dtype) -> None:
        bases = [getattr(layer, "base_layer", layer) for layer in layers]
        self._base = PackedLinear.of(*bases) if pack else bases[0]
        self._widths = [base.out_features for base in bases]
        self._adapters: tuple[Tensor, Tensor] | None = None
        if isinstance(layers[0], LoRALinear):
            down = torch.cat([layer.lora_A["default"].weight for layer in layers])
            up = torch.block_diag(*(layer.lora_B["default"].weight for layer in layers))
            self._adapters = down.to(dtype).T, up.to(dtype).T
        self._inputs: Tensor | None = None

    def part(self, number: int, inputs: Tensor) -> Tensor:
        if len(self._widths) == 1:
            return self._whole(inputs)
        if inputs is not self._inputs:
            self._inputs, self._outputs = inputs, self._whole(inputs).split_with_sizes(self._widths, 1)
        return self._outputs[number]

    def _whole(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = self._base(inputs)
        if self._adapters is None:
            return outputs
        down, up = self._adapters
        return outputs.addmm_(inputs @ down, up, alpha=SCALE)


class _Part(nn.Module):
    def __init__(self, product: _Product, number: int) -> None:
        super().__init__()
        self._product, self._number = product, number

    def __call__(self, inputs: Tensor) -> Tensor:
        return self._product.part(self._number, inputs)
