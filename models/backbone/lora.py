"""LoRA adapters, and which of a base model's weights training changes."""

import copy
from typing import TypeVar

import torch
from torch import Tensor, nn

from ..checkpoint import Tune
from .model import Backbone

Module = TypeVar("Module", bound=nn.Module)

SCALE = 2  # LoRA's alpha, divided by its rank.


class LoRALinear(nn.Module):
    """Standard LoRA under PEFT's weight names. It keeps float32 weights and multiplies in the base's precision.

    PEFT's own layer casts every activation to float32 and back, which took a quarter of a training step on a CPU.
    """

    def __init__(self, base: nn.Linear, rank: int) -> None:
        super().__init__()
        self.base_layer = base
        down, up = nn.Linear(base.in_features, rank, bias=False), nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(up.weight)
        self.lora_A = nn.ModuleDict({"default": down.to(base.weight.device)})
        self.lora_B = nn.ModuleDict({"default": up.to(base.weight.device)})
        self._weights = down.weight, up.weight

    def forward(self, inputs: Tensor) -> Tensor:
        flat, (down, up) = inputs.flatten(0, -2), self._weights
        output = torch.addmm(self.base_layer(flat), flat @ down.to(flat.dtype).T, up.to(flat.dtype).T, alpha=SCALE)
        return output if inputs.dim() == 2 else torch.unflatten(output, 0, inputs.shape[:-1])


def fork(module: Module) -> Module:
    """A copy that shares the frozen weights, and so costs only the memory of those being trained."""
    return copy.deepcopy(module, {id(weight): weight for weight in module.parameters() if not weight.requires_grad})


def _adapted(module: Module, rank: int) -> Module:
    """A copy that shares the module's weights, with an adapter on each linear layer. Adapters start at zero."""
    if any(isinstance(each, LoRALinear) for each in module.modules()):
        return module
    adapted = fork(module)
    for name, linear in list(adapted.named_modules()):
        if isinstance(linear, nn.Linear):
            adapted.set_submodule(name, LoRALinear(linear, rank).requires_grad_(False))
    return adapted


def with_lora(backbone: Backbone, rank: int, *, vision: bool) -> Backbone:
    """Adapters on the decoder and, with `vision`, on the vision tower and connector. Those that it has already stay."""
    return backbone.with_parts(_adapted(backbone.stack, rank), _adapted(backbone.vision, rank) if vision else None)


def tuned_weights(backbone: Backbone, tune: Tune) -> dict[str, nn.Parameter]:
    if tune != "lora":
        return dict(backbone.stack.named_parameters()) if tune == "full" else {}
    weights = [*backbone.stack.named_parameters(), *backbone.vision.named_parameters("vision")]
    return {name: weight for name, weight in weights if ".lora_" in name}
