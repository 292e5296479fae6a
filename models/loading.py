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
from .checkpoint_format import read_checkpoint_description
from .checkpoints import load_gpr
from .contexts import PromptReader
from .devices import free_bytes, reuse_freed_memory
from .hub import model_folder
from .placement import place_model
from .policy import Policy

log = logging.getLogger(__name__)

MAX_CACHE_BYTES = 4 << 30


class ModelLoader:
    """Keeps the last base model loaded. Give one loader to several stages, and they share its weights and
    the image features and prompts that it has already read."""

    def __init__(self) -> None:
        self._loaded: dict[str, PromptReader] = {}

    def load(self, spec: ModelSpec) -> Policy:
        base = spec.base or spec
        if base.identity not in self._loaded:
            self._loaded.clear()  # Frees the memory before it is needed again.
            backbone = load_backbone(base)
            cache_bytes = min(MAX_CACHE_BYTES, free_bytes(backbone.device) // 4)
            self._loaded[base.identity] = PromptReader(backbone, cache_bytes)
        reader = self._loaded[base.identity]
        if spec.base is None:
            return Policy(reader)
        description = read_checkpoint_description(Path(spec.location))
        gpr = load_gpr(Path(spec.location), description.shape).to(reader.backbone.device)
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
