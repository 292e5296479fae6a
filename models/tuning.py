"""Changing the base model's decoder layers as well: through LoRA adapters, or directly."""

from torch import nn

from .checkpoint_format import Tune
from .layers import DecoderStack, fork

_ADAPTED = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def with_lora(stack: DecoderStack, rank: int) -> DecoderStack:
    """A copy that shares the base's weights, with float32 adapters that start at zero."""
    import peft  # Takes seconds, and most runs never need it.

    adapted = fork(stack)
    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, lora_dropout=0, target_modules=_ADAPTED)
    peft.inject_adapter_in_model(config, adapted)
    for weight in tuned_weights(adapted, "lora").values():
        weight.data = weight.data.float()
    return adapted


def tuned_weights(stack: DecoderStack, tune: Tune) -> dict[str, nn.Parameter]:
    if tune == "gpr":
        return {}
    return {name: weight for name, weight in stack.named_parameters() if tune == "full" or ".lora_" in name}
