"""The decoder's layers: transformers' own weights and FFNs, with attention and slow paths left to the caller."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

FeedForward = Callable[[Tensor], Tensor]
# Given a layer's number, its FFN's input and the FFN, what takes the place of the FFN's output.
SlowPaths = Callable[[int, Tensor, FeedForward], Tensor]


class Attention(Protocol):
    """Knows which row each token is in, and what came before it."""

    def __call__(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        """Packed [tokens, heads, size] to [tokens, heads * size]."""


@dataclass(frozen=True, eq=False)
class ForwardContext:
    """What all layers share in one pass. With `recompute`, the backward pass remakes each layer's activations."""

    cos: Tensor
    sin: Tensor
    attention: Attention
    slow_paths: SlowPaths | None
    recompute: bool


class DecoderLayer(nn.Module):
    """A Llama-style layer. A family whose layers differ has a subclass."""

    def __init__(self, layer: Any, number: int) -> None:
        super().__init__()
        self.number = number
        self.input_layernorm, self.self_attn = layer.input_layernorm, layer.self_attn
        self.post_attention_layernorm, self.mlp = layer.post_attention_layernorm, layer.mlp

    def forward(self, hidden: Tensor, current: ForwardContext) -> Tensor:
        if current.recompute:
            output: Tensor = checkpoint(self._run, hidden, current, use_reentrant=False, preserve_rng_state=False)
            return output
        return self._run(hidden, current)

    def project(self, normed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values before the rotary embedding, each [tokens, heads, size]."""
        attention, shape = self.self_attn, (len(normed), -1, self.self_attn.head_dim)
        queries, keys, values = (linear(normed) for linear in (attention.q_proj, attention.k_proj, attention.v_proj))
        return queries.view(shape), keys.view(shape), values.view(shape)

    def _run(self, hidden: Tensor, current: ForwardContext) -> Tensor:
        attention, half = self.self_attn, self.self_attn.head_dim // 2
        queries, keys, values = self.project(_norm(self.input_layernorm, hidden))
        queries, keys = (torch.addcmul(x * current.cos, x.roll(half, -1), current.sin) for x in (queries, keys))
        hidden = hidden + attention.o_proj(current.attention(self.number, queries, keys, values, attention.scaling))

        normed = _norm(self.post_attention_layernorm, hidden)
        slow_paths, feed_forward = current.slow_paths, self.mlp
        return torch.add(hidden, slow_paths(self.number, normed, feed_forward) if slow_paths else feed_forward(normed))


class DecoderStack(nn.Module):
    """The part of the base model that `--tune lora` and `--tune full` change."""

    def __init__(self, layers: Iterable[DecoderLayer]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, hidden: Tensor, current: ForwardContext, deep_features: Sequence[Tensor]) -> Tensor:
        for number, layer in enumerate(self.layers):
            hidden = layer(hidden, current)
            if number < len(deep_features):
                hidden = hidden + deep_features[number]
        return hidden


def _norm(module: Any, hidden: Tensor) -> Tensor:
    """The model's RMS norm in one call instead of seven."""
    return F.rms_norm(hidden, hidden.shape[-1:], module.weight, module.variance_epsilon)
