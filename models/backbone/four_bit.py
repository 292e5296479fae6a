"""Decoder layers stored in 4 bits, as in QLoRA. The vision tower, embeddings and output layer keep their precision."""

from typing import Any

import torch
import transformers
from torch import Tensor, nn

from ..hub import config_file
from .linears import decoder_linears

# Four bits, and an 8-bit scale for every 64 weights.
BYTES_PER_WEIGHT = 0.516


def skeleton(location: str) -> Any:
    """The model without its weights."""
    config = transformers.AutoConfig.from_pretrained(config_file(location), trust_remote_code=False)
    with torch.device("meta"):
        return transformers.AutoModelForImageTextToText.from_config(config)


def weight_bytes(model: Any, dtype: torch.dtype, *, four_bit: bool) -> int:
    """Of a model that is loaded, or of its skeleton."""
    packed = list(decoder_linears(model).values()) if four_bit else []
    rest = sum(weight.numel() for weight in model.parameters()) - sum(each.weight.numel() for each in packed)
    return round(rest * dtype.itemsize + BYTES_PER_WEIGHT * sum(e.in_features * e.out_features for e in packed))


def quantization_settings(location: str, dtype: torch.dtype) -> dict[str, Any]:
    """The arguments of transformers' `BitsAndBytesConfig`."""
    model = skeleton(location)
    return {
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": True,
        "bnb_4bit_compute_dtype": str(dtype).removeprefix("torch."),
        "llm_int8_skip_modules": _left_out(model, set(decoder_linears(model).values()), ""),
    }


def _left_out(module: nn.Module, packed: set[nn.Linear], prefix: str) -> list[str]:
    """The outermost modules that have linear layers, and none of `packed`."""
    names = []
    for name, child in module.named_children():
        linears = {each for each in child.modules() if isinstance(each, nn.Linear)}
        if linears - packed:
            names += _left_out(child, packed, f"{prefix}{name}.") if linears & packed else [prefix + name]
    return names


def keep_layout(model: nn.Module) -> None:
    """On a CPU, bitsandbytes would repack a layer at its first pass without gradients, in a form that has none."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            setattr(module, "support_avx512bf16_for_cpu", False)  # noqa: B010


def unpacked(weight: Tensor) -> Tensor:
    """The values that a weight stands for, whether or not it is in 4 bits."""
    if (scales := getattr(weight, "quant_state", None)) is None:
        return weight
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(weight.data, scales)


def as_in_four_bits(weight: Tensor) -> Tensor:
    """The values that it has once it is loaded in 4 bits."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    return dequantize_4bit(*quantize_4bit(weight, compress_statistics=True, quant_type="nf4"))
