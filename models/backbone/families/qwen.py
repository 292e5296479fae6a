"""Qwen2.5-VL and Qwen3-VL: images of any shape, with rotary positions in rows and columns."""

from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from ..layers import DecoderLayer
from .family import Family, ImageFeatures
from .qwen_windows import with_batched_windows


class _Qwen(Family):
    image_token = "<|image_pad|>"
    vision_tokens = ("<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>")
    batches_images = True

    def __init__(self, model: Any, processor: Any) -> None:
        super().__init__(model, processor)
        self._merge: int = model.config.vision_config.spatial_merge_size  # A token's side, in patches.
        self.patches_per_token = self._merge**2

    def vision_encoder(self) -> nn.Module:
        encoder: nn.Module = self.model.model.visual
        return encoder

    def encode_trunks(self, images: Sequence[Image.Image]) -> list[ImageFeatures]:
        inputs = self.processor.image_processor(list(images), do_resize=False, return_tensors="pt")
        grids = inputs["image_grid_thw"]
        patches = inputs["pixel_values"].to(self.model.device, self.model.dtype).split(grids.prod(1).tolist())
        return [
            ImageFeatures(each.reshape(rows * columns, -1), rows, columns)
            for each, (rows, columns) in zip(patches, (grids[:, 1:] // self._merge).tolist(), strict=True)
        ]

    def encode_rest(self, encoder: Any, trunks: Sequence[ImageFeatures]) -> list[ImageFeatures]:
        shapes, counts = [(each.rows, each.columns) for each in trunks], [len(each.tokens) for each in trunks]
        grids = torch.tensor([(1, rows * self._merge, columns * self._merge) for rows, columns in shapes])
        patches = torch.cat([each.tokens for each in trunks]).view(sum(counts) * self.patches_per_token, -1)
        output = encoder(patches, grid_thw=grids.to(self.model.device), return_dict=True)
        levels = (level.split(counts) for level in (output.pooler_output, *output.get("deepstack_features", ())))
        # Copies, so that one image in a cache does not hold the memory of its whole batch.
        return [
            ImageFeatures(tokens.clone(), rows, columns, tuple(level.clone() for level in deep))
            for (rows, columns), tokens, *deep in zip(shapes, *levels, strict=True)
        ]

    def image_positions(self, features: ImageFeatures) -> Tensor:
        index = torch.arange(len(features.tokens))
        return torch.stack([torch.zeros_like(index), index // features.columns, index % features.columns])


class Qwen25VL(_Qwen):
    def vision_encoder(self) -> nn.Module:
        return with_batched_windows(self.model.model.visual)

    def rotary_axes(self, frequencies: int) -> Tensor:
        sections = self.config.rope_parameters["mrope_section"]
        return torch.arange(3).repeat_interleave(torch.tensor(sections))


class Qwen3Layer(DecoderLayer):
    def project(self, normed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        queries, keys, values = super().project(normed)
        return self.self_attn.q_norm(queries), self.self_attn.k_norm(keys), values


class Qwen3VL(_Qwen):
    layer_class = Qwen3Layer

    def rotary_axes(self, frequencies: int) -> Tensor:
        """The axes take turns, until rows and columns have had their shares."""
        sections = torch.tensor(self.config.rope_parameters["mrope_section"])
        index = torch.arange(frequencies)
        return torch.where(index < 3 * sections[index % 3], index % 3, 0)
