"""A model that can answer: a backbone, with or without GPR modules, and how one is loaded."""

from dataclasses import dataclass
from pathlib import Path

import torch.nn.functional as F
from torch import Tensor

from ..core.environment import read_environment
from ..core.hashing import content_key
from .backbone.feature_cache import FeatureCache
from .backbone.lora import tuned_weights, with_lora
from .backbone.model import Backbone, load_backbone
from .backbone.prefill import PromptReader
from .catalog import ModelSpec
from .checkpoint import DECODER_FILE, WEIGHTS_FILE, read_checkpoint_description
from .devices import free_bytes
from .gpr.modules import GPRModules
from .weights import load_weights

MAX_CACHE_BYTES = 4 << 30


@dataclass(frozen=True)
class Policy:
    """With `sample_routes` off, each controller takes its likeliest route. With `route_shares` [layers, 3],
    routes are drawn from those instead: the control that shows whether the controllers matter."""

    reader: PromptReader
    gpr: GPRModules | None = None
    sample_routes: bool = True
    route_shares: Tensor | None = None

    @property
    def backbone(self) -> Backbone:
        return self.reader.backbone


def tempered(logits: Tensor, temperature: float) -> Tensor:
    """The logits that tokens are both sampled from and scored by. Greedy (0) is scored at 1."""
    return logits if temperature in (0, 1) else logits / temperature


def token_log_probs(logits: Tensor, temperature: float) -> Tensor:
    return F.log_softmax(tempered(logits, temperature), -1)


def uncertainty_of(log_probs: Tensor) -> Tensor:
    """1 - exp(-entropy), in [0, 1). Entropy over log(vocabulary) is too close to 0 to carry a signal."""
    return -log_probs.exp().mul_(log_probs).sum(-1).expm1()


def load_reader(spec: ModelSpec) -> PromptReader:
    """The base model; with a fully tuned checkpoint's layers in place of its own, as two sets might not fit."""
    backbone, folder = load_backbone(spec.base or spec), Path(spec.location)
    if spec.base is not None and read_checkpoint_description(folder).tune == "full":
        load_weights(folder / DECODER_FILE, tuned_weights(backbone, "full"))
    return PromptReader(backbone, min(MAX_CACHE_BYTES, free_bytes(backbone.device) // 4))


def load_policy(spec: ModelSpec, reader: PromptReader) -> Policy:
    """What a checkpoint adds to the model that `reader` holds, which stays as it is."""
    encoder = content_key((spec.base or spec).weights_identity, reader.backbone.device.type, str(reader.backbone.dtype))
    max_bytes = 1e9 * read_environment().feature_cache_gb
    feature_folder = None if spec.is_stock else spec.feature_folder
    reader.images.disk_cache = FeatureCache(feature_folder, encoder, max_bytes) if feature_folder else None
    if spec.base is None:
        return Policy(reader)
    description = read_checkpoint_description(folder := Path(spec.location))
    if description.lora_rank is not None:
        adapted = with_lora(reader.backbone, description.lora_rank, vision=description.lora_vision)
        load_weights(folder / DECODER_FILE, tuned_weights(adapted, "lora"))
        reader = reader.fork(adapted)
    if description.shape is None or not spec.slow_paths:
        return Policy(reader)
    gpr = GPRModules(description.shape).to(reader.backbone.device)
    load_weights(folder / WEIGHTS_FILE, dict(gpr.named_parameters()))
    return Policy(reader, gpr, description.sample_routes)
