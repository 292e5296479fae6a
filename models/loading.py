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


class ModelLoader:
    """Keeps the last base model loaded. Give one loader to several stages, and they share its weights and
    the image features and prompts that it has already read."""

    def __init__(self) -> None:
        self._loaded: dict[str, PromptReader] = {}

    def load(self, spec: ModelSpec, *, to_change: bool = False) -> Policy:
        """A model that is loaded `to_change` is the caller's alone."""
        base, folder = spec.base or spec, Path(spec.location)
        description = None if spec.base is None else read_checkpoint_description(folder)
        # Whole layers are overwritten in place, as two sets of them might not fit.
        overwrites = description is not None and description.tune == "full"
        key = spec.identity if overwrites else base.identity
        if key not in self._loaded:
            self._loaded.clear()  # Frees the memory before it is needed again.
            backbone = load_backbone(base)
            if overwrites:
                load_weights(folder / DECODER_FILE, tuned_weights(backbone.stack, "full"))
            self._loaded[key] = PromptReader(backbone, min(MAX_CACHE_BYTES, free_bytes(backbone.device) // 4))
        reader = self._loaded.pop(key) if to_change else self._loaded[key]
        if description is None:
            return Policy(reader)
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
    return Backbone(model, processor)
