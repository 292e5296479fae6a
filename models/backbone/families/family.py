"""What differs between model families: the vision tower, the positions, and the decoder's layers and their cache."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from ..kv_cache import CacheShape, KeyShape
from ..layers import DecoderLayer, DecoderStack
from ..linears import decoder_linears


@dataclass(frozen=True)
class ImageFeatures:
    """An image as the decoder receives it: `tokens` [rows * columns, hidden], in reading order."""

    tokens: Tensor
    rows: int
    columns: int
    # Qwen3-VL also adds features from inside its vision tower after each of the first decoder layers.
    deep: tuple[Tensor, ...] = ()
    batched: bool = False  # It was encoded beside other images, which can change how it was rounded.

    @property
    def nbytes(self) -> int:
        return self.tokens.nbytes * (1 + len(self.deep))


class Family(ABC):
    """Wraps a transformers model and its processor."""

    # The token that the chat template writes for an image, and that each of its features then replaces.
    image_token: str
    # Tokens that only a prompt may hold, so a response never samples them.
    vision_tokens: tuple[str, ...]
    # What the chat template puts between the generation prompt and a response.
    response_prefix: str = ""
    # The token that ends a response, if it is not the tokenizer's end of text.
    end_of_turn: str | None = None
    batches_images = False  # Whether the encoder gains from being given several.
    caches_trunks = False  # Whether they are most of the encoder's work, and so worth their room on disk.
    patches_per_token = 1
    layer_class = DecoderLayer

    def __init__(self, model: Any, processor: Any) -> None:
        self.model, self.processor = model, processor
        self.decoder, self.config = model.get_decoder(), model.config.get_text_config()
        self.head = model.get_output_embeddings()

    @abstractmethod
    def vision_encoder(self) -> nn.Module:
        """The vision tower, together with the connector that leads from it to the decoder."""

    @abstractmethod
    def encode_trunks(self, images: Sequence[Image.Image]) -> list[ImageFeatures]:
        """The part of encoding that adapters cannot change, for images that already have their final sizes.

        A trunk has a row of `tokens` for each token that the image will get. It may hold no more than the pixels.
        """

    @abstractmethod
    def encode_rest(self, encoder: Any, trunks: Sequence[ImageFeatures]) -> list[ImageFeatures]:
        """The rest of the vision encoder, or of a copy of it with adapters."""

    def image_frame(self) -> tuple[list[str], list[str]]:
        """The tokens that the processor adds before and after an image's features."""
        return [], []

    def image_positions(self, features: ImageFeatures) -> Tensor:
        """[3, tokens] rotary positions (time, row, column), counted from the image's start."""
        return torch.arange(len(features.tokens)).expand(3, -1)

    def embed(self, tokens: Tensor) -> Tensor:
        """[tokens, hidden], and after those columns any that `layer_inputs` needs."""
        embeddings: Tensor = self.decoder.embed_tokens(tokens)
        return embeddings

    def layer_inputs(self, embeddings: Tensor, deep_features: Sequence[Tensor]) -> tuple[Tensor, Sequence[Tensor]]:
        """The first layer's input, and the stack's side inputs."""
        return embeddings, deep_features

    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.head(self.decoder.norm(hidden))
        return logits.float()

    def decoder_stack(self) -> DecoderStack:
        return DecoderStack(self.layer_class(layer, number) for number, layer in enumerate(self.decoder.layers))

    def stack_linears(self, *, vision: bool) -> list[nn.Linear]:
        """The layers of the stack that get adapters, with or without `--lora-vision`."""
        return list(decoder_linears(self.model).values())

    def cache_shape(self) -> CacheShape:
        keys = {number: self.key_shape(layer.self_attn) for number, layer in enumerate(self.decoder.layers)}
        return CacheShape(keys, {}, self.model.dtype, self.model.device)

    def key_shape(self, attention: Any) -> KeyShape:
        heads_per_key = attention.num_key_value_groups
        return KeyShape(self.config.num_attention_heads // heads_per_key, heads_per_key, attention.head_dim)

    def rotary_embedding(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The float32 cosines and signed sines [tokens, 1, rotated size] of `positions` [3, tokens]."""
        frequencies, axes, scale = self._rotary
        return cosines_and_sines(positions[axes].T[:, None].float() * frequencies, scale)

    @cached_property
    def _rotary(self) -> tuple[Tensor, Tensor, float]:
        rotary = self.decoder.rotary_emb
        axes = self.rotary_axes(len(rotary.inv_freq)).to(self.model.device)
        return rotary.inv_freq.float(), axes, rotary.attention_scaling

    def rotary_axes(self, frequencies: int) -> Tensor:
        """[frequencies] which of the three position axes turns each rotary frequency."""
        return torch.zeros(frequencies, dtype=torch.long)


def cosines_and_sines(angles: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    return torch.cat([angles.cos()] * 2, -1) * scale, torch.cat([-angles.sin(), angles.sin()], -1) * scale
