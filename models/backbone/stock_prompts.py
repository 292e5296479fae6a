"""Prompts for stock models. The model's own processor writes them, again for each batch that they are in."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jinja2 import TemplateError
from PIL import Image
from transformers import BatchFeature

from ...core.errors import RowError, first_line
from ...core.records import Message, Picture
from .chat_template import template_options
from .families import ImageFeatures
from .model import Backbone
from .tokenizer import REFUSED, ChatTokenizer, PromptTokens

Conversation = list[dict[str, Any]]


@dataclass(frozen=True)
class StockPrompt(PromptTokens):
    """It has no `images`: they are in the conversation."""

    conversation: Conversation


class StockTokenizer(ChatTokenizer):
    def prompt(self, message: Message, features: Mapping[str, ImageFeatures]) -> StockPrompt:
        conversation = [
            {"role": turn.role, "content": [self._part(part, features) for part in turn.parts()]}
            for turn in message.turns
        ]
        try:
            ids = _processed(self._backbone, [conversation])["input_ids"][0].tolist()
        except (ValueError, TemplateError) as error:
            raise RowError(REFUSED, first_line(error)) from error
        placeholder = getattr(self._backbone.family.model.config, "image_token_id", None)
        if message.all_pictures and placeholder is not None and placeholder not in ids:
            raise RowError(REFUSED, "its chat template leaves out the images")
        return StockPrompt(ids, torch.arange(len(ids)).expand(3, -1), [], conversation)

    def _part(self, part: str | Picture, features: Mapping[str, ImageFeatures]) -> dict[str, Any]:
        if isinstance(part, Picture):
            pixels = features[part.digest]
            return {
                "type": "image",
                "image": Image.fromarray(pixels.tokens.view(pixels.rows, pixels.columns, 3).numpy()),
            }
        # The processor would read a control token in the text as that token, so a space breaks it.
        placeholders = filter(None, (str(self._backbone.family.image_token), *self._backbone.family.vision_tokens))
        pattern = "|".join([self._control_pattern.pattern, *map(re.escape, placeholders)])
        return {"type": "text", "text": re.sub(pattern, lambda token: f"{token[0][0]} {token[0][1:]}", part)}

    def _plain(self, text: str) -> list[int]:
        """As it is written after other text. At the start of one, some tokenizers would add a space."""
        line, both = super()._plain("\n"), super()._plain("\n" + text)
        return both[len(line) :] if both[: len(line)] == line else super()._plain(text)


def _conversation(prompt: PromptTokens) -> Conversation:
    assert isinstance(prompt, StockPrompt)
    return prompt.conversation


def image_count(prompt: PromptTokens) -> int:
    return sum(part["type"] == "image" for turn in _conversation(prompt) for part in turn["content"])


def model_inputs(backbone: Backbone, prompts: Sequence[PromptTokens]) -> BatchFeature:
    """Padded on the left. Some processors need the prompts to have equally many images."""
    return _processed(backbone, [_conversation(prompt) for prompt in prompts]).to(backbone.device, backbone.dtype)


def _processed(backbone: Backbone, conversations: list[Conversation]) -> BatchFeature:
    inputs: BatchFeature = backbone.processor.apply_chat_template(
        conversations,
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs={"padding": True},
        **template_options(backbone.processor),
    )
    inputs.pop("labels", None)  # Or the model would compute a loss.
    return inputs
