"""SmolVLM and SmolVLM2, with image splitting off: one tile an image."""

from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from transformers import AttentionInterface

from ..attention import attend_head_by_head
from ..linears import ADAPTED_VISION_BLOCKS
from ..packed_linear import can_pack
from .family import Family, ImageFeatures
from .siglip_on_cpu import run_fused

_TRUNK, _REST = slice(-ADAPTED_VISION_BLOCKS), slice(-ADAPTED_VISION_BLOCKS, None)


class SmolVLM(Family):
    image_token = "<image>"
    vision_tokens = ("<image>", "<fake_token_around_image>", "<global-img>")
    response_prefix = " "
    batches_images = True
    caches_trunks = True

    def __init__(self, model: Any, processor: Any) -> None:
        super().__init__(model, processor)
        self._tower, self.patches_per_token = model.model.vision_model, model.config.scale_factor**2
        if model.device.type == "cpu" and model.dtype == torch.bfloat16 and not torch.cpu._is_amx_tile_supported():
            AttentionInterface.register("head_by_head", attend_head_by_head)
            self._tower.config._attn_implementation = "head_by_head"
        # With a thousand rows to a product, packing gains nothing in float32.
        packs = model.dtype == torch.bfloat16 and can_pack(model)
        self._fuses = packs and model.config.vision_config.hidden_act == "gelu_pytorch_tanh"

    def vision_encoder(self) -> nn.Module:
        return nn.ModuleDict({"vision_model": self._tower, "connector": self.model.model.connector})

    def encode_trunks(self, images: Sequence[Image.Image]) -> list[ImageFeatures]:
        inputs = self.processor.image_processor(
            [list(images)], do_resize=False, do_image_splitting=False, return_tensors="pt"
        )
        pixels, vision = inputs["pixel_values"][0].to(self.model.device, self.model.dtype), self._tower
        grid = (len(pixels), *(side // vision.patch_size for side in pixels.shape[2:]))
        hidden = vision.embeddings(pixels, pixels.new_ones(grid, dtype=torch.bool)).contiguous()
        side = grid[1] // self.model.config.scale_factor
        return [ImageFeatures(each.reshape(side**2, -1), side, side) for each in self._run(vision, _TRUNK, hidden)]

    def encode_rest(self, encoder: Any, trunks: Sequence[ImageFeatures]) -> list[ImageFeatures]:
        vision, side = encoder.vision_model, trunks[0].rows
        hidden = torch.stack([each.tokens for each in trunks]).view(len(trunks), -1, vision.config.hidden_size)
        tokens = encoder.connector(vision.post_layernorm(self._run(vision, _REST, hidden)))
        return [ImageFeatures(each.clone(), side, side) for each in tokens]

    def _run(self, vision: Any, blocks: slice, hidden: Tensor) -> Tensor:
        fuses = self._fuses and vision is self._tower  # And not a copy with adapters.
        for block in vision.encoder.layers[blocks]:
            hidden = run_fused(block, hidden) if fuses else block(hidden, None)
        return hidden

    def image_frame(self) -> tuple[list[str], list[str]]:
        return ["<fake_token_around_image>", "<global-img>"], ["<fake_token_around_image>"]
