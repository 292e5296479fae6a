"""Loading models."""

import logging
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError

from ..core.errors import GproError, first_line
from .backbone import Backbone
from .catalog import ModelSpec
from .checkpoint_format import DECODER_FILE, WEIGHTS_FILE, read_checkpoint_description
from .checkpoints import load_weights
from .contexts import PromptReader
from .devices import free_bytes, reuse_freed_memory
from .gpr import GPRModules
from .hub import model_folder
from .placement import place_model
from .policy import Policy
from .tuning import tuned_weights, with_lora

log = logging.getLogger(__name__)

MAX_CACHE_BYTES = 4 << 30


def load_reader(spec: ModelSpec) -> PromptReader:
    """The base model; with a fully tuned checkpoint's layers in place of its own, as two sets might not fit."""
    backbone, folder = load_backbone(spec.base or spec), Path(spec.location)
    if spec.base is not None and read_checkpoint_description(folder).tune == "full":
        load_weights(folder / DECODER_FILE, tuned_weights(backbone.stack, "full"))
    return PromptReader(backbone, min(MAX_CACHE_BYTES, free_bytes(backbone.device) // 4))


def load_policy(spec: ModelSpec, reader: PromptReader) -> Policy:
    """What a checkpoint adds to the model that `reader` holds, which stays as it is."""
    if spec.base is None:
        return Policy(reader)
    description = read_checkpoint_description(folder := Path(spec.location))
    if description.lora_rank is not None:
        stack = with_lora(reader.backbone.stack, description.lora_rank).requires_grad_(False)
        load_weights(folder / DECODER_FILE, tuned_weights(stack, "lora"))
        reader = reader.fork(reader.backbone.with_stack(stack, in_training=False))
    gpr = GPRModules(description.shape).to(reader.backbone.device)
    load_weights(folder / WEIGHTS_FILE, dict(gpr.named_parameters()))
    return Policy(reader, gpr, description.sample_routes)


def load_backbone(spec: ModelSpec) -> Backbone:
    placement = place_model(spec)
    log.info("Loading %s %s.", spec.name, placement)
    folder, device, dtype = model_folder(spec.location), placement.device, placement.dtype
    transformers.logging.disable_progress_bar()
    try:
        processor = transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=False)
        loaded: Any = transformers.AutoModelForImageTextToText.from_pretrained(
            folder,
            dtype=dtype,
            device_map=device,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    except torch.OutOfMemoryError as error:
        raise GproError(f"{spec.name} does not fit in the memory of {device}. Use a smaller model.") from error
    except (OSError, ValueError, SafetensorError) as error:
        raise GproError(f"Cannot load {spec.name}; check its files ({first_line(error)})") from error
    model, report = loaded
    if missing := sorted(report["missing_keys"]):  # transformers fills these in at random, and only warns.
        raise GproError(f"{spec.name} lacks {len(missing)} weights, such as {missing[0]}. Copy the model again.")
    if device.type == "cpu":
        reuse_freed_memory()
    else:  # cuDNN's attention builds a plan for each new shape, and here nearly every pass has one.
        torch.backends.cuda.enable_cudnn_sdp(False)
    return Backbone(model, processor)
