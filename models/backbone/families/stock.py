"""Any other image-text model of transformers, which runs through its own forward pass and `generate`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from transformers import GenerationConfig

from ..chat_template import TEXT_SLOT, render_chat
from ..kv_cache import CacheShape, KeyShape
from ..layers import DecoderStack
from ..linears import decoder_linears, plain_linears
from .family import Family, ImageFeatures

_PLACEHOLDERS = ("image_token_id", "video_token_id", "audio_token_id", "vision_start_token_id", "vision_end_token_id")


class WholeModel(DecoderStack):
    """A stock model is never taken apart, so its adapters all go on one copy of the whole."""

    def __init__(self, model: Any) -> None:
        super().__init__(())
        self.model = model


def _plain_template(processor: Any) -> str:
    """For models with no chat template, such as PaliGemma. BLIP's processors put in the image token themselves."""
    image = "" if hasattr(processor, "num_query_tokens") else str(getattr(processor, "image_token", ""))
    part = f"{{{{ {image!r} if part.type == 'image' else part.text }}}}"
    return f"{{% for turn in messages %}}{{% for part in turn.content %}}{part}{{% endfor %}}{{% endfor %}}"


class Stock(Family):
    def __init__(self, model: Any, processor: Any) -> None:
        super().__init__(model, processor)
        tokenizer, own = processor.tokenizer, model.generation_config
        processor.chat_template = processor.chat_template or tokenizer.chat_template or _plain_template(processor)
        tokenizer.padding_side, tokenizer.pad_token = "left", tokenizer.pad_token or tokenizer.eos_token
        # Without the model's own sampling settings and penalties.
        model.generation_config = GenerationConfig(
            eos_token_id=own.eos_token_id,
            pad_token_id=tokenizer.pad_token_id,
            bos_token_id=own.bos_token_id,
            decoder_start_token_id=own.bos_token_id
            if own.decoder_start_token_id is None
            else own.decoder_start_token_id,
        )
        ids = (getattr(model.config, name, None) for name in _PLACEHOLDERS)
        self.vision_tokens = tuple(tokenizer.convert_ids_to_tokens([each for each in ids if each is not None]))
        self.image_token = getattr(processor, "image_token", "")

        question = {"role": "user", "content": [{"type": "text", "text": "?"}]}
        answer = {"role": "assistant", "content": [{"type": "text", "text": TEXT_SLOT}]}
        prompt = render_chat(processor, [question])
        before, _, after = render_chat(processor, [question, answer], prompt=False).partition(TEXT_SLOT)
        between = before.removeprefix(prompt)
        self.response_prefix = between if between.isspace() else ""
        endings = (token for token in tokenizer.get_added_vocab() if token.strip() and after.lstrip().startswith(token))
        self.end_of_turn = max(endings, key=len, default=None)

    def vision_encoder(self) -> nn.Module:
        return nn.Module()

    def encode_trunks(self, images: Sequence[Image.Image]) -> list[ImageFeatures]:
        """The model encodes its images again in every pass, so their features here are only their pixels."""
        return [ImageFeatures(torch.tensor(np.array(each)).flatten(0, 1), each.height, each.width) for each in images]

    def encode_rest(self, encoder: Any, trunks: Sequence[ImageFeatures]) -> list[ImageFeatures]:
        return list(trunks)

    def logits(self, hidden: Tensor) -> Tensor:
        """Its own forward pass has made them already."""
        return hidden.to(torch.float32, copy=True)

    def decoder_stack(self) -> DecoderStack:
        return WholeModel(self.model)

    def stack_linears(self, *, vision: bool) -> list[nn.Linear]:
        head = self.model.get_output_embeddings()
        every = [each for each in plain_linears(self.model).values() if each is not head]
        return every if vision else super().stack_linears(vision=vision)

    def cache_shape(self) -> CacheShape:
        """Only to estimate the memory of the model's own cache."""
        widths = [each.out_features for name, each in decoder_linears(self.model).items() if name.endswith(".k_proj")]
        widths = widths or [self.config.hidden_size] * self.config.num_hidden_layers
        keys = {number: KeyShape(1, 1, width) for number, width in enumerate(widths)}
        return CacheShape(keys, {}, self.model.dtype, self.model.device)
