"""Which linear layers get adapters, and are stored in 4 bits."""

from typing import Any

from torch import nn

# Adapters on so many blocks cut misreadings, and the backward pass stops before the rest of the tower.
ADAPTED_VISION_BLOCKS = 2


def plain_linears(module: nn.Module) -> dict[str, nn.Linear]:
    """Other subclasses, such as an expert router, do more than multiply."""
    return {
        name: each
        for name, each in module.named_modules()
        if isinstance(each, nn.Linear) and (type(each) is nn.Linear or hasattr(each.weight, "quant_state"))
    }


def decoder_linears(model: Any) -> dict[str, nn.Linear]:
    """Those inside the decoder's layers, by their names in the whole model."""
    stacks = (each for each in model.get_decoder().modules() if isinstance(each, nn.ModuleList))
    inside = {each for layers in stacks for each in layers.modules()}
    return {name: linear for name, linear in plain_linears(model).items() if linear in inside}


def last_vision_linears(encoder: nn.Module) -> list[nn.Linear]:
    """Those of the vision tower's last blocks and of the connector after them. An encoder may have no blocks."""
    modules = list(encoder.modules())
    blocks = next((each for each in modules if isinstance(each, nn.ModuleList)), [encoder])
    later = set(modules[modules.index(blocks[-ADAPTED_VISION_BLOCKS:][0]) :])
    return [linear for linear in plain_linears(encoder).values() if linear in later]
