"""What differs between the model families that can be run and trained locally."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor


@dataclass(frozen=True)
class ImageFeatures:
    """An image as the decoder receives it: `tokens` [rows * columns, hidden], in reading order."""

    tokens: Tensor
    rows: int
    columns: int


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
        return ImageFeatures(output.pooler_output[0], rows // merge, columns // merge)

    def image_positions(self, features: ImageFeatures) -> Tensor:
        index = torch.arange(len(features.tokens))
        return torch.stack([torch.zeros_like(index), index // features.columns, index % features.columns])

    def rotary_axes(self, frequencies: int) -> Tensor:
        sections = self.model.config.text_config.rope_parameters["mrope_section"]
        return torch.arange(3).repeat_interleave(torch.tensor(sections))


FAMILIES: dict[str, type[Family]] = {"idefics3": SmolVLM, "smolvlm": SmolVLM, "qwen2_5_vl": Qwen25VL}
