"""What differs between the model families that can be run and trained locally."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from transformers import AttentionInterface

from .attention import attend_head_by_head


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

    def __init__(self, model: Any, processor: Any) -> None:
        self.model = model
        self.processor = processor

    @abstractmethod
    def encode(self, image: Image.Image) -> ImageFeatures:
        """Run the vision tower on an image that already has its final size."""

    def image_frame(self) -> tuple[list[str], list[str]]:
        """The tokens that the processor adds before and after an image's features."""
        return [], []

    def image_positions(self, features: ImageFeatures) -> Tensor:
        """[3, tokens] rotary positions (time, row, column), counted from the image's start."""
        return torch.arange(len(features.tokens)).expand(3, -1)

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

    def encode(self, image: Image.Image) -> ImageFeatures:
        inputs = self.processor.image_processor(
            [[image]], do_resize=False, do_image_splitting=False, return_tensors="pt"
        )
        pixels = inputs["pixel_values"][0].to(self.model.device, self.model.dtype)
        tokens = self.model.model.connector(self.model.model.vision_model(pixels).last_hidden_state)[0]
        side = round(len(tokens) ** 0.5)
        return ImageFeatures(tokens, side, side)

    def image_frame(self) -> tuple[list[str], list[str]]:
        return ["<fake_token_around_image>", "<global-img>"], ["<fake_token_around_image>"]


class Qwen25VL(Family):
    image_token = "<|image_pad|>"
    vision_tokens = ("<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>")

    def encode(self, image: Image.Image) -> ImageFeatures:
        inputs = self.processor.image_processor([image], do_resize=False, return_tensors="pt")
        _, rows, columns = inputs["image_grid_thw"][0].tolist()
        merge = self.model.config.vision_config.spatial_merge_size
        output = self.model.model.get_image_features(**inputs.to(self.model.device))
        # Each level is split by image in some releases of transformers, and whole in others.
        deep = (level if isinstance(level, Tensor) else level[0] for level in output.get("deepstack_features", ()))
        return ImageFeatures(output.pooler_output[0], rows // merge, columns // merge, tuple(deep))

    def image_positions(self, features: ImageFeatures) -> Tensor:
        index = torch.arange(len(features.tokens))
        return torch.stack([torch.zeros_like(index), index // features.columns, index % features.columns])

    def rotary_axes(self, frequencies: int) -> Tensor:
        sections = self.model.config.text_config.rope_parameters["mrope_section"]
        return torch.arange(3).repeat_interleave(torch.tensor(sections))


class Qwen3VL(Qwen25VL):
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
