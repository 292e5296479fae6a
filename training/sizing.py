"""Estimating the memory that training needs, and choosing the runtime settings that fit the device."""

from dataclasses import dataclass

import psutil
import torch

from ..core.downloads import size_text
from ..core.errors import GproError
from ..core.records import Route
from ..core.settings import AskSettings
from ..models.backbone.linears import last_vision_linears
from ..models.backbone.model import Backbone
from ..models.backbone.prefill import typical_prompt_tokens
from ..models.devices import FOUR_BIT_ADVICE
from ..models.gpr.modules import GPRModules
from ..models.scoring import LOGITS_AT_ONCE
from .config import TrainConfig

_USABLE_SHARE = 0.92
# Micro-batch tokens and sequences decoded at once, past which a device gains nothing; and the prompt cache's bytes.
_LARGEST = {"cpu": (1024, 128, 4e9), "cuda": (32768, 256, 16e9)}
# A token of prompt that is only attended to takes about this much less memory than one that is run.
_PROMPT_DISCOUNT = 8
# The rest is for the pages that are allocated ahead, and for the prompts that wait.
_DECODE_CACHE_SHARE = 0.7


@dataclass(frozen=True)
class Footprint:
    """Bytes, apart from the two lengths."""

    device_type: str
    device_total: int
    resident: int  # Weights, optimiser state, the KL reference, image features and one chunk of logits.
    cached_token: int  # Keys and values of one token.
    trained_token: int  # Activations of one token, with every layer's kept for the backward pass.
    recomputed_token: int  # The same with gradient checkpointing.
    row_state: int  # What recurrent layers keep of one sequence.
    prompt_tokens: int
    response_tokens: int
    four_bit: bool


def device_bytes(device: torch.device) -> int:
    """The total, not what is free just now, so that a resumed run gets the same settings."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return int(psutil.virtual_memory().total)


def footprint(
    backbone: Backbone, gpr: GPRModules | None, tuned: int, ask: AskSettings, config: TrainConfig, processes: int
) -> Footprint:
    """All but the device's own size, from shapes alone. `tuned` counts the decoder weights being trained."""
    size = backbone.dtype.itemsize
    # In float32: the weight, its gradient, two moments, the KL reference, and a copy for summing over processes.
    each_weight = 4 * (4 + (config.ppo.kl_weight != 0) + (processes > 1))
    resident = backbone.weight_bytes + 3 * 4 * LOGITS_AT_ONCE
    resident += tuned * (16 // processes + 1 + size if config.tune == "full" else each_weight)
    vision = 0  # For one token of an image.
    if config.lora_vision and not backbone.is_stock:
        linears = last_vision_linears(backbone.family.vision_encoder())
        vision = size * backbone.family.patches_per_token * sum(e.in_features + e.out_features for e in linears)
    layer = size * (3 * backbone.ffn_size + 10 * backbone.hidden_size)
    if config.base_tune == "lora":  # Each adapter keeps its input.
        layer += size * (backbone.ffn_size + 3 * backbone.hidden_size)
    gpr_layers = gpr_layer = 0
    if gpr is not None:
        resident += each_weight * sum(weight.numel() for weight in gpr.parameters())
        gpr_layers, gpr_layer = len(gpr.layers), 4 * (2 * len(Route) * backbone.hidden_size + 16 * gpr.shape.path_width)
    remade = max(2 * (layer + gpr_layer), vision)
    logits = size * backbone.vocabulary_size * backbone.is_stock  # Its own forward pass makes them all at once.
    return Footprint(
        device_type=backbone.device.type,
        device_total=device_bytes(backbone.device),
        resident=resident,
        cached_token=backbone.cache_shape.bytes_per_token,
        trained_token=backbone.layer_count * layer + gpr_layers * gpr_layer + logits + vision,
        recomputed_token=backbone.layer_count * backbone.hidden_size * size + remade + logits,
        row_state=backbone.cache_shape.bytes_per_row,
        prompt_tokens=typical_prompt_tokens(ask.image_fit),
        response_tokens=ask.max_new_tokens,
        four_bit=backbone.four_bit,
    )


def pass_tokens(rows: int, prompts_run: int, prompt: int, response: int) -> int:
    """The size of a micro-batch, in tokens of activations, from the lengths of its longest prompt and response."""
    return rows * (response + prompt // _PROMPT_DISCOUNT) + prompts_run * prompt


def longest_row(config: TrainConfig, footprint: Footprint) -> int:
    """The longest prompt that can be trained on at all: alone, with gradient checkpointing."""
    room = _USABLE_SHARE * footprint.device_total - footprint.resident - 1e9 * (config.runtime.prompt_cache_gb or 0)
    per_token = 1 / _PROMPT_DISCOUNT + (config.tune != "gpr")
    longest = int((room / footprint.recomputed_token - footprint.response_tokens) / per_token)
    return max(longest, footprint.prompt_tokens)


def fit_to_device(config: TrainConfig, footprint: Footprint) -> TrainConfig:
    """Decoding and training take turns, so each may use all that the resident part and the cache leave."""
    prompt, response = footprint.prompt_tokens, footprint.response_tokens
    longest = pass_tokens(1, config.tune != "gpr", prompt, response)
    # A prompt's keys are held twice while it is decoded, and shared by its rollouts. Few responses near the cap.
    sequence = footprint.cached_token * (prompt + response) // 3 + 2 * footprint.row_state
    longest_sequence = footprint.cached_token * (2 * prompt + response) + 3 * footprint.row_state
    least = max(longest * footprint.recomputed_token, longest_sequence)
    room = _USABLE_SHARE * footprint.device_total - footprint.resident
    if room < least and config.runtime.micro_batch_tokens is None:
        advice = "Use a smaller model" if config.tune == "gpr" else "Use --tune gpr, more GPUs or a smaller model"
        packing = "" if config.tune == "full" or footprint.four_bit else FOUR_BIT_ADVICE
        raise GproError(
            f"Training needs about {size_text((footprint.resident + least) / _USABLE_SHARE)} on each device, which has "
            f"{size_text(footprint.device_total)}. {advice}, or mine with a lower --max-new-tokens.{packing}"
        )
    most_tokens, most_sequences, most_cached = _LARGEST[footprint.device_type]
    # A decoder in training changes at every update, so its keys and values are never worth keeping.
    cache = 0 if config.tune != "gpr" else max(0, min(0.25 * (room - least), most_cached))
    cache = cache if config.runtime.prompt_cache_gb is None else 1e9 * config.runtime.prompt_cache_gb
    room -= cache
    recompute = config.runtime.gradient_checkpointing
    if recompute is None:
        recompute = room < footprint.trained_token * max(longest, min(4096, most_tokens))
    tokens = room / (footprint.recomputed_token if recompute else footprint.trained_token)
    return config.with_defaults(
        runtime={
            "micro_batch_tokens": max(256, min(most_tokens, int(tokens) // 256 * 256)),
            "decode_batch_size": max(1, min(most_sequences, int(room / sequence))),
            "decode_cache_gb": round(max(0, _DECODE_CACHE_SHARE * room) / 1e9, 2),
            "gradient_checkpointing": recompute,
            "prompt_cache_gb": round(cache / 1e9, 2),
        },
    )
