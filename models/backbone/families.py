"""What differs between model families: the vision tower, the positions, and the decoder's layers and their cache."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from transformers import AttentionInterface

from .attention import attend_head_by_head
from .kv_cache import CacheShape
from .layers import DecoderLayer, DecoderStack


@dataclass(frozen=True)
class ImageFeatures:
    """An image as the decoder receives it: `tokens` [rows * columns, hidden], in reading order."""

    tokens: Tensor
    rows: int
    columns: int
    # Qwen3-VL also adds features from inside its vision tower after each of the first decoder layers.
    deep: tuple[Tensor, ...] = ()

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
    layer_class = DecoderLayer

    def __init__(self, model: Any, processor: Any) -> None:
        self.model = model
        self.processor = processor

    @abstractmethod
    def vision_encoder(self) -> nn.Module:
        """The vision tower, together with the connector that leads from it to the decoder."""

    @abstractmethod
    def encode(self, encoder: Any, image: Image.Image) -> ImageFeatures:
        """Run the vision encoder, or a copy of it with adapters, on an image that already has its final size."""

    def image_frame(self) -> tuple[list[str], list[str]]:
        """The tokens that the processor adds before and after an image's features."""
        return [], []

    def image_positions(self, features: ImageFeatures) -> Tensor:
        """[3, tokens] rotary positions (time, row, column), counted from the image's start."""
        return torch.arange(len(features.tokens)).expand(3, -1)

    def decoder_stack(self) -> DecoderStack:
        layers = self.model.get_decoder().layers
        return DecoderStack(self.layer_class(layer, number) for number, layer in enumerate(layers))

    def cache_shape(self) -> CacheShape:
        config, layers = self.model.config.text_config, self.model.get_decoder().layers
        return CacheShape(
            layers=len(layers),
            key_heads=config.num_key_value_heads,
            heads_per_key=config.num_attention_heads // config.num_key_value_heads,
            head_size=layers[0].self_attn.head_dim,
            dtype=self.model.dtype,
            device=self.model.device,
        )

    def rotary_embedding(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The float32 cosines and signed sines [tokens, 1, head size] of `positions` [3, tokens]."""
        frequencies, axes, scale = self._rotary
        angles = positions[axes].T[:, None].float() * frequencies
        return torch.cat([angles.cos()] * 2, -1) * scale, torch.cat([-angles.sin(), angles.sin()], -1) * scale

    @cached_property
    def _rotary(self) -> tuple[Tensor, Tensor, float]:
        rotary = self.model.get_decoder().rotary_emb
        axes = self.rotary_axes(len(rotary.inv_freq)).to(self.model.device)
        return rotary.inv_freq.float(), axes, rotary.attention_scaling

    def rotary_axes(self, frequencies: int) -> Tensor:
        """[frequencies] which of the three position axes turns each rotary frequency."""
        return torch.zeros(frequencies, dtype=torch.long)


class SmolVLM(Family):
    """SmolVLM and SmolVLM2, with image splitting off: one tile an image."""

    image_token = "<image>"
    vision_tokens = ("<image>", "<fake_token_around_image>", "<global-img>")
    response_prefix = " "

    def __init__(self, model: Any, processor: Any) -> None:
        super().__init__(model, processor)
        if model.device.type == "cpu" and model.dtype == torch.bfloat16 and not torch.cpu._is_amx_tile_supported():
            AttentionInterface.register("head_by_head", attend_head_by_head)
            model.model.vision_model.config._attn_implementation = "head_by_head"

    def vision_encoder(self) -> nn.Module:
        return nn.ModuleDict({"vision_model": self.model.model.vision_model, "connector": self.model.model.connector})

    def encode(self, encoder: Any, image: Image.Image) -> ImageFeatures:
        inputs = self.processor.image_processor(
            [[image]], do_resize=False, do_image_splitting=False, return_tensors="pt"
        )
        pixels = inputs["pixel_values"][0].to(self.model.device, self.model.dtype)
        tokens = encoder.connector(encoder.vision_model(pixels).last_hidden_state)[0]
        side = round(len(tokens) ** 0.5)
        return ImageFeatures(tokens, side, side)

    def image_frame(self) -> tuple[list[str], list[str]]:
        return ["<fake_token_around_image>", "<global-img>"], ["<fake_token_around_image>"]


class Qwen25VL(Family):
    image_token = "<|image_pad|>"
    vision_tokens = ("<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>")

    def vision_encoder(self) -> nn.Module:
        encoder: nn.Module = self.model.model.visual
        return encoder

    def encode(self, encoder: Any, image: Image.Image) -> ImageFeatures:
        inputs = self.processor.image_processor([image], do_resize=False, return_tensors="pt")
        _, rows, columns = inputs["image_grid_thw"][0].tolist()
        merge = self.model.config.vision_config.spatial_merge_size
        pixels, grid = inputs["pixel_values"].to(self.model.device, self.model.dtype), inputs["image_grid_thw"]
        output = encoder(pixels, grid_thw=grid.to(self.model.device), return_dict=True)
        deep = tuple(output.get("deepstack_features", ()))
        return ImageFeatures(output.pooler_output, rows // merge, columns // merge, deep)

    def image_positions(self, features: ImageFeatures) -> Tensor:
        index = torch.arange(len(features.tokens))
        return torch.stack([torch.zeros_like(index), index // features.columns, index % features.columns])

    def rotary_axes(self, frequencies: int) -> Tensor:
        sections = self.model.config.text_config.rope_parameters["mrope_section"]
        return torch.arange(3).repeat_interleave(torch.tensor(sections))


class Qwen3Layer(DecoderLayer):
    def project(self, normed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        queries, keys, values = super().project(normed)
        return self.self_attn.q_norm(queries), self.self_attn.k_norm(keys), values


class Qwen3VL(Qwen25VL):
    layer_class = Qwen3Layer

    def rotary_axes(self, frequencies: int) -> Tensor:
        """The axes take turns, until rows and columns have had their shares."""
        sections = torch.tensor(self.model.config.text_config.rope_parameters["mrope_section"])
        index = torch.arange(frequencies)
        return torch.where(index < 3 * sections[index % 3], index % 3, 0)


FAMILIES: dict[str, type[Family]] = {
    "idefics3": SmolVLM,
    "smolvlm": SmolVLM,
    "qwen2_5_vl": Qwen25VL,
    "qwen3_vl": Qwen3VL,
}
