"""Loading a base model, and running its embeddings, decoder layers and output layer."""

import copy
import logging
import sys
from collections.abc import Sequence
from typing import Any, Self

import torch
import transformers
from PIL import Image
from safetensors import SafetensorError
from torch import Tensor, nn

from ...core.errors import GproError, first_line
from ..catalog import ModelSpec, family_of
from ..devices import is_out_of_memory, place_model, reuse_freed_memory
from ..hub import model_folder
from .families import FAMILIES, ImageFeatures, Stock
from .four_bit import keep_layout, quantization_settings, weight_bytes
from .layers import Attention, DecoderStack, ForwardContext, SlowPaths
from .linears import decoder_linears

log = logging.getLogger(__name__)


class Backbone:
    """A loaded base model. A stock one runs only as a whole, so it has no `embed`, `run_layers` or GPR modules."""

    def __init__(self, model: Any, processor: Any) -> None:
        model.eval().requires_grad_(False)
        self.family = family = FAMILIES[family_of(model.config.to_dict())](model, processor)
        self.is_stock = isinstance(family, Stock)
        self.processor = processor
        self.tokenizer = processor.tokenizer
        self.device: torch.device = model.device
        self.dtype: torch.dtype = model.dtype
        self.stack = family.decoder_stack()
        self.cache_shape = family.cache_shape()
        self.vision = family.vision_encoder()

        self.hidden_size: int = family.config.hidden_size
        self.layer_count: int = family.config.num_hidden_layers
        self.context_length: int = getattr(family.config, "max_position_embeddings", sys.maxsize)
        if not (linears := decoder_linears(model)):
            raise GproError("The built-in engine cannot run weights in this form, such as FP8. Use the 16-bit model.")
        self.ffn_size = max(linear.out_features for linear in linears.values())
        self.vocabulary_size: int = model.get_output_embeddings().out_features
        self.four_bit: bool = getattr(model, "is_loaded_in_4bit", False)
        self.weight_bytes = weight_bytes(model, self.dtype, four_bit=self.four_bit)

        control = self.tokenizer.get_added_vocab()
        self.end_token: int = control[family.end_of_turn] if family.end_of_turn else self.tokenizer.eos_token_id
        configured = model.generation_config.eos_token_id
        others = configured if isinstance(configured, list) else [configured]
        self.stop_tokens: set[int] = {self.end_token, self.tokenizer.eos_token_id, *others} - {None}
        placeholders = [control[token] for token in family.vision_tokens if token in control]
        # The output layer is padded past the tokenizer's last token; those ids stand for no text.
        self.banned_tokens: list[int] = [
            *(token for token in placeholders if token < self.vocabulary_size),
            *range(len(self.tokenizer), self.vocabulary_size),
        ]
        self._banned = torch.tensor(self.banned_tokens, dtype=torch.long, device=self.device)

    def with_parts(self, stack: DecoderStack, vision: nn.Module | None = None) -> Self:
        """Other decoder layers, and perhaps another vision encoder, with the same embeddings and output layer."""
        other = copy.copy(self)
        other.stack, other.vision = stack, self.vision if vision is None else vision
        return other

    def encode(self, images: Sequence[Image.Image]) -> list[ImageFeatures]:
        return self.encode_rest(self.encode_trunks(images))

    def encode_trunks(self, images: Sequence[Image.Image]) -> list[ImageFeatures]:
        return self.family.encode_trunks(images)

    def encode_rest(self, trunks: Sequence[ImageFeatures]) -> list[ImageFeatures]:
        return self.family.encode_rest(self.vision, trunks)

    def embed(self, tokens: Tensor) -> Tensor:
        return self.family.embed(tokens)

    def logits(self, hidden: Tensor) -> Tensor:
        """Float32 next-token logits from final hidden states. Sampling and scoring share this."""
        return self.family.logits(hidden).index_fill_(-1, self._banned, -1e9)  # Finite, so p * log(p) stays a number.

    def run_layers(
        self,
        embeddings: Tensor,
        positions: Tensor,
        attention: Attention,
        slow_paths: SlowPaths | None = None,
        deep_features: Sequence[Tensor] = (),
        recompute: bool = False,
    ) -> Tensor:
        """Pass packed `embeddings` at `positions` [3, tokens] through every decoder layer.

        `deep_features`, each [tokens, hidden], are added after the first layers.
        """
        cos, sin = (part.to(self.dtype) for part in self.family.rotary_embedding(positions))
        hidden, side_inputs = self.family.layer_inputs(embeddings, deep_features)
        output: Tensor = self.stack(hidden, ForwardContext(cos, sin, attention, slow_paths, recompute), side_inputs)
        return output


def load_backbone(spec: ModelSpec) -> Backbone:
    placement = place_model(spec)
    log.info("Loading %s %s.", spec.name, placement)
    folder, device, dtype = model_folder(spec.location), placement.device, placement.dtype
    transformers.logging.disable_progress_bar()
    options: dict[str, Any] = {}
    if spec.four_bit:
        options["quantization_config"] = transformers.BitsAndBytesConfig(**quantization_settings(str(folder), dtype))
    try:
        processor = transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=False)
        loaded: Any = transformers.AutoModelForImageTextToText.from_pretrained(
            folder,
            dtype=dtype,
            device_map=device,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            **options,
        )
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise GproError(f"{spec.name} does not fit in the memory of {device}. Use a smaller model.") from error
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        raise GproError(f"Cannot load {spec.name}; check its files ({first_line(error)})") from error
    model, report = loaded
    if missing := sorted(report["missing_keys"]):  # transformers fills these in at random, and only warns.
        raise GproError(f"{spec.name} lacks {len(missing)} weights, such as {missing[0]}. Copy the model again.")
    keep_layout(model)
    if device.type == "cpu":
        reuse_freed_memory()
    else:  # cuDNN's attention builds a plan for each new shape, and here nearly every pass has one.
        torch.backends.cuda.enable_cudnn_sdp(False)
    return Backbone(model, processor)
