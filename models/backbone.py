"""A frozen vision-language model, opened up so that its decoder can be run layer by layer."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from .attention import attend
from .families import FAMILIES
from .packing import Packing


class Past(Protocol):
    """The keys and values that new tokens attend to."""

    def visible(self, new_tokens: int) -> Tensor:
        """[batch, new, past + new] which keys each new token may see."""

    def extend(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Add one layer's new keys and values [batch, heads, new, size] and return all of that layer's."""


# Given a layer's number and its FFN's packed input, what to add to the FFN's output, if anything.
SlowPaths = Callable[[int, Tensor], Tensor | None]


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

        config = model.config.text_config
        self.hidden_size: int = config.hidden_size
        self.layer_count: int = config.num_hidden_layers
        self.context_length: int = config.max_position_embeddings
        self.key_heads: int = config.num_key_value_heads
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
        packing: Packing,
        past: Past,
        slow_paths: SlowPaths | None = None,
        deep_features: Sequence[Tensor] = (),
    ) -> Tensor:
        """Pass packed embeddings [tokens, hidden] at `positions` [3, tokens] through every decoder layer.

        `deep_features`, each [tokens, hidden], are added after the first layers.
        """
        angles = positions[self._rotary_axes].T[:, None].float() * self._frequencies
        cos = (torch.cat([angles.cos()] * 2, -1) * self._rotary_scale).to(self.dtype)
        sin = (torch.cat([-angles.sin(), angles.sin()], -1) * self._rotary_scale).to(self.dtype)
        # Query heads that share a key head are laid end to end, so that keys are never copied per head.
        group = self._decoder.layers[0].self_attn.num_key_value_groups
        visible = past.visible(packing.length).repeat(1, group, 1)[:, None]
        mask = torch.zeros_like(visible, dtype=self.dtype).masked_fill_(~visible, -torch.inf)

        def heads(projected: Tensor, rotate: bool, norm: Callable[[Tensor], Tensor] | None = None) -> Tensor:
            states = projected.unflatten(-1, (-1, self.head_size))
            if norm is not None:
                states = norm(states)
            if rotate:
                states = torch.addcmul(states * cos, states.roll(self.head_size // 2, -1), sin)
            return packing.unpack(states).transpose(1, 2)  # [batch, heads, length, size]

        for number, layer in enumerate(self._decoder.layers):
            attention, normed = layer.self_attn, _norm(layer.input_layernorm, hidden)
            queries = heads(attention.q_proj(normed), rotate=True, norm=getattr(attention, "q_norm", None))
            keys = heads(attention.k_proj(normed), rotate=True, norm=getattr(attention, "k_norm", None))
            keys, values = past.extend(number, keys, heads(attention.v_proj(normed), rotate=False))
            grouped = queries.reshape(len(queries), self.key_heads, -1, self.head_size)
            attended = attend(grouped, keys, values, mask, attention.scaling)
            attended = attended.reshape(queries.shape).transpose(1, 2).flatten(2)
            hidden = hidden + attention.o_proj(packing.pack(attended))

            normed = _norm(layer.post_attention_layernorm, hidden)
            update = layer.mlp(normed)
            if slow_paths is not None and (slow := slow_paths(number, normed)) is not None:
                update = update + slow.to(update.dtype)
            hidden = hidden + update
            if number < len(deep_features):
                hidden = hidden + deep_features[number]
        return hidden


def _norm(module: Any, hidden: Tensor) -> Tensor:
    """The model's RMS norm in one call instead of seven."""
    return F.rms_norm(hidden, hidden.shape[-1:], module.weight, module.variance_epsilon)
