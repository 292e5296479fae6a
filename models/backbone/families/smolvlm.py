"""SmolVLM and SmolVLM2, with image splitting off: one tile an image."""

from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch import nn
from transformers import AttentionInterface

from ..attention import attend_head_by_head
from ..packed_linear import can_pack
from .family import Family, ImageFeatures
from .siglip_on_cpu import run_vision_model


class SmolVLM(Family):
    image_token = "<image>"
    vision_tokens = ("<image>", "<fake_token_around_image>", "<global-img>")
    response_prefix = " "
    batches_images = True

    def __init__(self, model: Any, processor: Any) -> None:
        super().__init__(model, processor)
        if model.device.type == "cpu" and model.dtype == torch.bfloat16 and not torch.cpu._is_amx_tile_supported():
            AttentionInterface.register("head_by_head", attend_head_by_head)
            model.model.vision_model.config._attn_implementation = "head_by_head"
        self._fuses = can_pack(model) and model.config.vision_config.hidden_act == "gelu_pytorch_tanh"

    def vision_encoder(self) -> nn.Module:
        return nn.ModuleDict({"vision_model": self.model.model.vision_model, "connector": self.model.model.connector})

    def encode(self, encoder: Any, images: Sequence[Image.Image]) -> list[ImageFeatures]:
        inputs = self.processor.image_processor(
            [list(images)], do_resize=False, do_image_splitting=False, return_tensors="pt"
        )
        pixels = inputs["pixel_values"][0].to(self.model.device, self.model.dtype)
        vision = encoder.vision_model
        fuses = self._fuses and vision is self.model.model.vision_model  # And not a copy with adapters.
        tokens = encoder.connector(run_vision_model(vision, pixels) if fuses else vision(pixels).last_hidden_state)
        side = round(tokens.shape[1] ** 0.5)
        return [ImageFeatures(each.clone(), side, side) for each in tokens]

    def image_frame(self) -> tuple[list[str], list[str]]:
        return ["<fake_token_around_image>", "<global-img>"], ["<fake_token_around_image>"]
