"""A vision-language model, opened up so that its decoder can be run layer by layer."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from .families import FAMILIES
from .layers import Attention, DecoderStack, Pass, SlowPaths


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
        self.stack = DecoderStack(self._decoder.layers)
        # Whether the layers are being trained, so that no prompt's keys and values are constants.
        self.in_training = False

        config = model.config.text_config
        self.hidden_size: int = config.hidden_size
        self.layer_count: int = config.num_hidden_layers
        self.context_length: int = config.max_position_embeddings
        self.key_heads: int = config.num_key_value_heads
        self.heads_per_key: int = config.num_attention_heads // self.key_heads
        self.ffn_size: int = config.intermediate_size
        self.vocabulary_size: int = self._head.out_features
        self.head_size: int = self._decoder.layers[0].self_attn.head_dim

        rotary = self._decoder.rotary_emb
        self._frequencies: Tensor = rotary.inv_freq.float()
        self._rotary_scale: float = rotary.attention_scaling
        self._rotary_axes = self.family.rotary_axes(len(self._frequencies)).to(self.device)

        self.end_token: int = self.tokenizer.eos_token_id
        configured = model.generation_config.eos_token_id or []
        self.stop_tokens = {self.end_token, *([configured] if isinstance(configured, int) else configured)}
        # The output layer is padded past the tokenizer's last token; those ids stand for no text.
        self.banned_tokens: list[int] = [
            *self.tokenizer.convert_tokens_to_ids(list(self.family.vision_tokens)),
            *range(len(self.tokenizer), self._head.out_features),
        ]
        self._banned = torch.tensor(self.banned_tokens, device=self.device)

    @property
    def cache_bytes_per_token(self) -> int:
        return 2 * self.layer_count * self.key_heads * self.head_size * self.dtype.itemsize

    def with_stack(self, stack: DecoderStack, *, in_training: bool) -> Self:
        """Other decoder layers between the same vision tower, embeddings and output layer."""
        other = copy.copy(self)
        other.stack, other.in_training = stack, in_training
        return other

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
        angles = positions[self._rotary_axes].T[:, None].float() * self._frequencies
        cos = (torch.cat([angles.cos()] * 2, -1) * self._rotary_scale).to(self.dtype)
        sin = (torch.cat([-angles.sin(), angles.sin()], -1) * self._rotary_scale).to(self.dtype)
        output: Tensor = self.stack(hidden, Pass(cos, sin, attention, slow_paths, recompute), deep_features)
        return output
