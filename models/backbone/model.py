"""Loading a base model, and running its embeddings, decoder layers and output layer."""

import copy
import logging
from collections.abc import Sequence
from typing import Any, Self

import torch
import transformers
from PIL import Image
from safetensors import SafetensorError
from torch import Tensor, nn

from ...core.errors import GproError, first_line
from ..catalog import ModelSpec
from ..devices import place_model, reuse_freed_memory
from ..hub import model_folder
from .families import FAMILIES, ImageFeatures
from .layers import Attention, DecoderStack, ForwardContext, SlowPaths

log = logging.getLogger(__name__)


class Backbone:
    def __init__(self, model: Any, processor: Any) -> None:
        model.eval().requires_grad_(False)
        self.family = FAMILIES[model.config.model_type](model, processor)
        self.processor = processor
        self.tokenizer = processor.tokenizer
        self.device: torch.device = model.device
        self.dtype: torch.dtype = model.dtype
        self._decoder = model.get_decoder()
        self._head = model.get_output_embeddings()
        self.stack = self.family.decoder_stack()
        self.cache_shape = self.family.cache_shape()
        self.vision = self.family.vision_encoder()

        config = model.config.text_config
        self.hidden_size: int = config.hidden_size
        self.layer_count: int = config.num_hidden_layers
        self.context_length: int = config.max_position_embeddings
        self.ffn_size: int = config.intermediate_size
        self.vocabulary_size: int = self._head.out_features

        self.end_token: int = self.tokenizer.eos_token_id
        configured = model.generation_config.eos_token_id or []
        self.stop_tokens = {self.end_token, *([configured] if isinstance(configured, int) else configured)}
        # The output layer is padded past the tokenizer's last token; those ids stand for no text.
        self.banned_tokens: list[int] = [
            *self.tokenizer.convert_tokens_to_ids(list(self.family.vision_tokens)),
            *range(len(self.tokenizer), self._head.out_features),
        ]
        self._banned = torch.tensor(self.banned_tokens, device=self.device)

    def with_parts(self, stack: DecoderStack, vision: nn.Module | None = None) -> Self:
        """Other decoder layers, and perhaps another vision encoder, with the same embeddings and output layer."""
        other = copy.copy(self)
        other.stack, other.vision = stack, self.vision if vision is None else vision
        return other

    def encode(self, image: Image.Image) -> ImageFeatures:
        return self.family.encode(self.vision, image)

    def embed(self, tokens: Tensor) -> Tensor:
        embeddings: Tensor = self._decoder.embed_tokens(tokens)
        return embeddings

    def logits(self, hidden: Tensor) -> Tensor:
        """Float32 next-token logits from final hidden states. Sampling and scoring share this."""
        logits: Tensor = self._head(self._decoder.norm(hidden))
        return logits.float().index_fill_(-1, self._banned, -1e9)  # Finite, so that p * log(p) stays a number.

    def run_layers(
        self,
        hidden: Tensor,
        positions: Tensor,
        attention: Attention,
        slow_paths: SlowPaths | None = None,
        deep_features: Sequence[Tensor] = (),
        recompute: bool = False,
    ) -> Tensor:
        """Pass packed embeddings [tokens, hidden] at `positions` [3, tokens] through every decoder layer.

        `deep_features`, each [tokens, hidden], are added after the first layers.
        """
        cos, sin = (part.to(self.dtype) for part in self.family.rotary_embedding(positions))
        output: Tensor = self.stack(hidden, ForwardContext(cos, sin, attention, slow_paths, recompute), deep_features)
        return output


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
