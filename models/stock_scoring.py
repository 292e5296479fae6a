"""Logits for given responses from a stock model's own forward pass."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from ..core.errors import GproError
from .backbone.model import Backbone
from .backbone.stock_prompts import model_inputs
from .backbone.tokenizer import PromptTokens

_CHECKED_TOKENS = 8
# The mean KL, in nats, past which two passes differ by more than rounding.
_ROUNDING_KL = {torch.float32: 1e-4, torch.bfloat16: 0.1}


def own_logits(backbone: Backbone, prompt: PromptTokens, response: Sequence[int], recompute: bool = False) -> Tensor:
    """[tokens, vocabulary]. One row a pass, because no rule of padding holds for every model."""
    model: Any = backbone.stack.model
    inputs = dict(model_inputs(backbone, [prompt]))
    written = torch.tensor([response[:-1]], dtype=torch.long, device=backbone.device)
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = F.pad(written, (1, 0), value=model.generation_config.decoder_start_token_id)
    else:
        inputs = _continued(inputs, written, model.config.model_type)
    if "logits_to_keep" in inspect.signature(model.forward).parameters:
        inputs["logits_to_keep"] = len(response)
    with _recomputing(model if recompute else nn.Module()):
        logits: Tensor = model(**inputs, use_cache=False).logits
    return logits[0, -len(response) :]


def _continued(inputs: dict[str, Any], written: Tensor, model_type: str) -> dict[str, Any]:
    """Masks and token types go on as they were at the prompt's last token."""
    prompt, count = inputs["input_ids"], written.shape[1]
    tails = {
        name: value[:, -1:].repeat_interleave(count, 1)
        for name, value in inputs.items()
        if isinstance(value, Tensor) and value.shape[:2] == prompt.shape and not name.startswith(("pixel", "image"))
    }
    tails["input_ids"] = written
    if model_type == "paligemma":  # Its prompt is read both ways, and only tokens of type 1 from left to right.
        tails["token_type_ids"] = torch.ones_like(written)
    return inputs | {name: torch.cat([inputs[name], tail], 1) for name, tail in tails.items()}


@contextmanager
def _recomputing(model: nn.Module) -> Iterator[None]:
    """transformers' own gradient checkpointing works only in training mode, which would also switch on dropout."""
    layers = [each for each in model.modules() if isinstance(each, GradientCheckpointingLayer)]
    for layer in layers:
        vars(layer)["forward"] = partial(checkpoint, layer.forward, use_reentrant=False)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]


@torch.no_grad()
def check_trainable(backbone: Backbone, prompt: PromptTokens) -> None:
    """A model whose inputs go on by another rule than `_continued` would learn from logits that it never gives."""
    model: Any = backbone.stack.model
    output = model.generate(
        **model_inputs(backbone, [prompt]),
        min_new_tokens=_CHECKED_TOKENS,
        max_new_tokens=_CHECKED_TOKENS,
        suppress_tokens=backbone.banned_tokens or None,
        output_logits=True,
        return_dict_in_generate=True,
    )
    scored = own_logits(backbone, prompt, output.sequences[0, -_CHECKED_TOKENS:].tolist())
    scored, generated = (backbone.logits(each).log_softmax(-1) for each in (scored, torch.cat(output.logits)))
    if F.kl_div(scored, generated, reduction="batchmean", log_target=True) > _ROUNDING_KL[backbone.dtype]:
        raise GproError(
            f"This {model.config.model_type} model scores a whole response differently from how it writes one, so it "
            "cannot be trained here. Export the curriculum for another trainer with `build-curriculum --format trl`."
        )
