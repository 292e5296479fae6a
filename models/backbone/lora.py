"""LoRA adapters, and which of a base model's weights training changes."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from ..checkpoint import Tune
from .linears import last_vision_linears, plain_linears
from .model import Backbone
from .sharing import Module, fork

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

    @property
    def weight(self) -> Tensor:
        """Some models look at it for its precision."""
        return self.base_layer.weight

    def forward(self, inputs: Tensor) -> Tensor:
        flat, (down, up) = inputs.flatten(0, -2), self._weights
        output = torch.addmm(self.base_layer(flat), flat @ down.to(flat.dtype).T, up.to(flat.dtype).T, alpha=SCALE)
        return output if inputs.dim() == 2 else torch.unflatten(output, 0, inputs.shape[:-1])


def _adapted(module: Module, linears: Iterable[nn.Linear], rank: int) -> Module:
    """A copy that shares the module's weights, with an adapter on each of `linears`. Adapters start at zero."""
    wanted = {id(linear.weight) for linear in linears}
    wanted -= {id(each.weight) for each in module.modules() if isinstance(each, LoRALinear)}
    if not wanted:
        return module
    adapted = fork(module)
    for name, linear in plain_linears(adapted).items():
        if id(linear.weight) in wanted:
            adapted.set_submodule(name, LoRALinear(linear, rank).requires_grad_(False))
    return adapted


def with_lora(backbone: Backbone, rank: int, *, vision: bool) -> Backbone:
    """Adapters on the decoder and, with `vision`, on the end of the vision encoder. Those that it has already stay."""
    family = backbone.family
    return backbone.with_parts(
        _adapted(backbone.stack, family.stack_linears(vision=vision), rank),
        _adapted(backbone.vision, last_vision_linears(family.vision_encoder()) if vision else (), rank),
    )


def tuned_weights(backbone: Backbone, tune: Tune) -> dict[str, nn.Parameter]:
    if tune != "lora":
        return dict(backbone.stack.named_parameters()) if tune == "full" else {}
    return _adapter_weights(backbone.stack) | vision_adapters(backbone)


def vision_adapters(backbone: Backbone) -> dict[str, nn.Parameter]:
    return _adapter_weights(backbone.vision, "vision")


def _adapter_weights(module: nn.Module, prefix: str = "") -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in module.named_parameters(prefix) if ".lora_" in name}
