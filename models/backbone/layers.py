"""The decoder's layers: transformers' own weights and FFNs, with attention and slow paths left to the caller."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .attention import Packing

T = TypeVar("T")

FeedForward = Callable[[Tensor], Tensor]
# Given a layer's number, its FFN's input and the FFN, what takes the place of the FFN's output.
SlowPaths = Callable[[int, Tensor, FeedForward], Tensor]
State = tuple[Tensor, ...]


class Recurrence(Protocol):
    """What a recurrent layer has in place of attention. Each tensor of a state has one entry a row."""

    def scan(self, inputs: Tensor, packing: Packing, state: State) -> tuple[Tensor, State]:
        """The outputs for packed rows of tokens, and the state after each row's last."""

    def step(self, inputs: Tensor, state: State) -> Tensor:
        """The outputs for one token a row. The state is changed in place."""


class Attention(Protocol):
    """Knows which row each token is in, and what came before it."""

    def __call__(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        """Packed [tokens, heads, size] to [tokens, heads * size]."""

    def recur(self, layer: int, inputs: Tensor, recurrence: Recurrence) -> Tensor:
        """Packed inputs to packed outputs, from the state that each row's earlier tokens left."""


@dataclass(frozen=True, eq=False)
class ForwardContext:
    """What all layers share in one pass. With `recompute`, the backward pass remakes each layer's activations."""

    cos: Tensor
    sin: Tensor
    attention: Attention
    slow_paths: SlowPaths | None
    recompute: bool

    def run(self, layer: Callable[..., T], *inputs: object) -> T:
        if self.recompute:
            output: T = checkpoint(layer, *inputs, use_reentrant=False, preserve_rng_state=False)
            return output
        return layer(*inputs)

    def feed_forward(self, layer: int, normed: Tensor, feed_forward: FeedForward) -> Tensor:
        return self.slow_paths(layer, normed, feed_forward) if self.slow_paths else feed_forward(normed)


class Layer(nn.Module):
    """A transformers layer's modules, under their own names."""

    input_layernorm: Any
    self_attn: Any
    post_attention_layernorm: Any
    mlp: Any

    def __init__(self, stock: nn.Module, number: int) -> None:
        super().__init__()
        self.number = number
        for name, module in stock.named_children():
            self.add_module(name, module)


class DecoderLayer(Layer):
    """A Llama-style layer. A family whose layers differ has a subclass."""

    def forward(self, hidden: Tensor, current: ForwardContext) -> Tensor:
        return current.run(self._run, hidden, current)

    def norm(self, module: Any, hidden: Tensor) -> Tensor:
        """The model's RMS norm in one call instead of seven."""
        return F.rms_norm(hidden, hidden.shape[-1:], module.weight, module.variance_epsilon)

    def project(self, normed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values before the rotary embedding, each [tokens, heads, size]."""
        attention, shape = self.self_attn, (len(normed), -1, self.self_attn.head_dim)
        queries, keys, values = (linear(normed) for linear in (attention.q_proj, attention.k_proj, attention.v_proj))
        return queries.view(shape), keys.view(shape), values.view(shape)

    def attend(self, normed: Tensor, current: ForwardContext) -> Tensor:
        queries, keys, values = self.project(normed)
        queries, keys = (rotate(states, current.cos, current.sin) for states in (queries, keys))
        attended = current.attention(self.number, queries, keys, values, self.self_attn.scaling)
        output: Tensor = self.self_attn.o_proj(attended)
        return output

    def _run(self, hidden: Tensor, current: ForwardContext) -> Tensor:
        hidden = hidden + self.attend(self.norm(self.input_layernorm, hidden), current)
        return hidden + current.feed_forward(self.number, self.norm(self.post_attention_layernorm, hidden), self.mlp)


class DecoderStack(nn.Module):
    """The part of the base model that `--tune lora` and `--tune full` change."""

    def __init__(self, layers: Iterable[nn.Module]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, hidden: Tensor, current: ForwardContext, side_inputs: Sequence[Tensor]) -> Tensor:
        """`side_inputs` are added after the first layers, one each."""
        for number, layer in enumerate(self.layers):
            hidden = layer(hidden, current)
            if number < len(side_inputs):
                hidden = hidden + side_inputs[number]
        return hidden


def rotate(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The rotary embedding, given signed sines."""
    return torch.addcmul(states * cos, states.roll(states.shape[-1] // 2, -1), sin)
