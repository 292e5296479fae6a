"""The decoder's layers: transformers' own weights and FFNs, with attention and slow paths left to the caller."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

Module = TypeVar("Module", bound=nn.Module)
FeedForward = Callable[[Tensor], Tensor]
# Given a layer's number, its FFN's input and the FFN, what takes the place of the FFN's output.
SlowPaths = Callable[[int, Tensor, FeedForward], Tensor]


class Attention(Protocol):
    """Knows which row each token is in, and what came before it."""

    def __call__(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        """Packed [tokens, heads, size] to [tokens, heads * size]."""


@dataclass(frozen=True, eq=False)
class Pass:
    """What all layers share in one pass. With `recompute`, the backward pass remakes each layer's activations."""

    cos: Tensor
    sin: Tensor
    attention: Attention
    slow_paths: SlowPaths | None
    recompute: bool


class DecoderLayer(nn.Module):
    def __init__(self, layer: Any, number: int) -> None:
        super().__init__()
        self.number = number
        self.input_layernorm, self.self_attn = layer.input_layernorm, layer.self_attn
        self.post_attention_layernorm, self.mlp = layer.post_attention_layernorm, layer.mlp
        self._normalises_heads = hasattr(layer.self_attn, "q_norm")

    def forward(self, hidden: Tensor, current: Pass) -> Tensor:
        if current.recompute:
            output: Tensor = checkpoint(self._run, hidden, current, use_reentrant=False, preserve_rng_state=False)
            return output
        return self._run(hidden, current)

    def _run(self, hidden: Tensor, current: Pass) -> Tensor:
        attention, normed = self.self_attn, _norm(self.input_layernorm, hidden)
        size = attention.head_dim
        queries, keys, values = (
            project(normed).view(len(hidden), -1, size)
            for project in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        if self._normalises_heads:
            queries, keys = attention.q_norm(queries), attention.k_norm(keys)
        queries, keys = (torch.addcmul(x * current.cos, x.roll(size // 2, -1), current.sin) for x in (queries, keys))
        hidden = hidden + attention.o_proj(current.attention(self.number, queries, keys, values, attention.scaling))

        normed = _norm(self.post_attention_layernorm, hidden)
        slow_paths, feed_forward = current.slow_paths, self.mlp
        return torch.add(hidden, slow_paths(self.number, normed, feed_forward) if slow_paths else feed_forward(normed))


class DecoderStack(nn.Module):
    """The part of the base model that `--tune lora` and `--tune full` change."""

    def __init__(self, layers: Sequence[Any]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(DecoderLayer(layer, number) for number, layer in enumerate(layers))

    def forward(self, hidden: Tensor, current: Pass, deep_features: Sequence[Tensor]) -> Tensor:
        for number, layer in enumerate(self.layers):
            hidden = layer(hidden, current)
            if number < len(deep_features):
                hidden = hidden + deep_features[number]
        return hidden


def fork(module: Module) -> Module:
    """A copy that shares the frozen weights, and so costs only the memory of those being trained."""
    return copy.deepcopy(module, {id(weight): weight for weight in module.parameters() if not weight.requires_grad})


def _norm(module: Any, hidden: Tensor) -> Tensor:
    """The model's RMS norm in one call instead of seven."""
    return F.rms_norm(hidden, hidden.shape[-1:], module.weight, module.variance_epsilon)
