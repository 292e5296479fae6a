"""Choosing the settings that a config leaves unset.

Those that decide the weights follow from the curriculum and the model alone, so that a run can move to other
hardware. The rest follow from the device's memory.
"""

from dataclasses import dataclass

from ..core.downloads import size_text
from ..core.errors import GproError
from .config import TrainConfig

# The learning rates were chosen at this hidden size. Adam's step has an effect that grows with the width.
_TUNED_WIDTH = 576
_DECODER_RATES = {"gpr": (None, None), "lora": (2e-4, 1e-5), "full": (1e-5, 1e-6)}  # Warm start, PPO.
# Paths that start at zero are still learning after fewer steps, so a small curriculum gets more epochs.
_WARM_STEPS = 400
_USABLE_SHARE = 0.92
# Micro-batch tokens and sequences decoded at once, past which a device gains nothing; and the prompt cache's bytes.
_LARGEST = {"cpu": (1024, 64, 4e9), "cuda": (32768, 256, 16e9)}
# A token of prompt that is only attended to takes about this much less memory than one that is run.
PROMPT_DISCOUNT = 8


@dataclass(frozen=True)
class Footprint:
    """Bytes, apart from the two lengths."""

    device_type: str
    device_total: int
    resident: int  # Weights, optimiser state, the KL reference, image features and one chunk of logits.
    cached_token: int  # Keys and values of one token.
    trained_token: int  # Activations of one token, with every layer's kept for the backward pass.
    recomputed_token: int  # The same with gradient checkpointing.
    prompt_tokens: int
    response_tokens: int


def _batch_size(rows: int, steps: int, least: int, most: int) -> int:
    """The largest power of two that leaves an epoch so many steps."""
    return max(least, min(most, 1 << max(rows // steps, 1).bit_length() - 1))


def _with_defaults(config: TrainConfig, **sections: dict[str, object]) -> TrainConfig:
    unset = {
        section: {name: value for name, value in values.items() if getattr(getattr(config, section), name) is None}
        for section, values in sections.items()
    }
    return config.changed(**unset)


def fit_to_curriculum(config: TrainConfig, rows: int, hidden_size: int) -> TrainConfig:
    def scaled(rate: float) -> float:
        return float(f"{rate * min(1, _TUNED_WIDTH / hidden_size):.2g}")

    warm_rate, ppo_rate = _DECODER_RATES[config.tune]
    warm_batch = config.warm_start.batch_size or _batch_size(rows, steps=_WARM_STEPS, least=16, most=128)
    return _with_defaults(
        config,
        warm_start={
            "epochs": round(min(4.0, max(2.0, _WARM_STEPS * warm_batch / max(rows, 1))), 1),
            "batch_size": warm_batch,
            "learning_rate": scaled(1e-3),
            "decoder_learning_rate": warm_rate,
        },
        ppo={
            "batch_size": _batch_size(rows, steps=200, least=8, most=512),
            "learning_rate": scaled(3e-5),
            "controller_learning_rate": scaled(3e-4),
            "decoder_learning_rate": ppo_rate,
        },
    )


def fit_to_device(config: TrainConfig, footprint: Footprint) -> TrainConfig:
    """Decoding and training take turns, so each may use all that the resident part and the cache leave."""
    prompt, response = footprint.prompt_tokens, footprint.response_tokens
    longest = response + prompt // PROMPT_DISCOUNT + (0 if config.tune == "gpr" else prompt)
    # A sequence's own cache, and its share of the prompts and of the perception path's keys.
    sequence = footprint.cached_token * (prompt + response + prompt * 5 // 8)
    least = max(longest * footprint.recomputed_token, sequence)
    room = _USABLE_SHARE * footprint.device_total - footprint.resident
    if room < least and config.runtime.micro_batch_tokens is None:
        advice = "Use a smaller model" if config.tune == "gpr" else "Use --tune gpr, more GPUs or a smaller model"
        raise GproError(
            f"Training needs about {size_text((footprint.resident + least) / _USABLE_SHARE)} on each device, which has "
            f"{size_text(footprint.device_total)}. {advice}, or mine with a lower --max-new-tokens."
        )
    most_tokens, most_sequences, most_cached = _LARGEST[footprint.device_type]
    # A decoder in training changes at every update, so its keys and values are never worth keeping.
    cache = 0 if config.tune != "gpr" else max(0, min(0.25 * (room - least), most_cached))
    room -= cache
    recompute = config.runtime.gradient_checkpointing
    if recompute is None:
        recompute = room < footprint.trained_token * max(longest, 4096)
    tokens = room / (footprint.recomputed_token if recompute else footprint.trained_token)
    return _with_defaults(
        config,
        runtime={
            "micro_batch_tokens": max(256, min(most_tokens, int(tokens) // 256 * 256)),
            "decode_batch_size": max(1, min(most_sequences, int(room / sequence))),
            "gradient_checkpointing": recompute,
            "prompt_cache_gb": round(cache / 1e9, 2),
        },
    )
