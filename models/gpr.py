"""Gated Perception-Reasoning modules: a controller and two slow paths beside a layer's own FFN.

The paper's slow paths (equations 2 and 3) replace the FFN. Here they add to it and start at zero, so an
untrained GPR model equals its base. Shapes: B rows of T tokens, N image tokens, H hidden size.
"""

from dataclasses import dataclass, fields
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..core.records import Route
from .attention import attend
from .checkpoint_format import HEAD_SIZE, GPRShape
from .packing import Packing

_CLOSED = -1e9
INITIAL_SHARES = (0.73, 0.17, 0.10)  # The paper's fast, perception and reasoning shares.


def _heads(states: Tensor) -> Tensor:
    """[B, T, width] to [B, heads, T, HEAD_SIZE]."""
    return torch.unflatten(states, -1, (-1, HEAD_SIZE)).transpose(1, 2)


def _attend(queries: Tensor, keys_and_values: Tensor, mask: Tensor | None = None) -> Tensor:
    keys, values = map(_heads, keys_and_values.chunk(2, -1))
    attended = attend(_heads(queries), keys, values, mask, HEAD_SIZE**-0.5)
    return attended.transpose(1, 2).flatten(2)


def _zero_linear(inputs: int, outputs: int) -> nn.Linear:
    linear = nn.Linear(inputs, outputs)
    nn.init.zeros_(linear.weight)
    nn.init.zeros_(linear.bias)
    return linear


class TransformerBlock(nn.Module):
    """A pre-norm block whose keys are computed apart, so that a caller can keep them between steps."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.query = nn.Linear(width, width)
        self.key_value = nn.Linear(width, 2 * width)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def keys(self, states: Tensor) -> Tensor:
        keys: Tensor = self.key_value(self.norm(states))
        return keys

    def forward(self, states: Tensor, keys: Tensor, mask: Tensor | None = None) -> Tensor:
        states = states + self.out(_attend(self.query(self.norm(states)), keys, mask))
        output: Tensor = states + self.mlp(states)
        return output


class Controller(nn.Module):
    """A 2-layer transformer over three tokens: hidden state, uncertainty and pooled image."""

    def __init__(self, hidden_size: int, width: int) -> None:
        super().__init__()
        self.state = nn.Linear(hidden_size, width)
        self.uncertainty = nn.Linear(1, width)
        self.image = nn.Linear(hidden_size, width)
        self.first, self.second = TransformerBlock(width), TransformerBlock(width)
        self.norm = nn.LayerNorm(width)
        self.head = _zero_linear(width, len(Route))
        self.head.bias.data = torch.tensor(INITIAL_SHARES).log()

    def forward(self, hidden: Tensor, uncertainty: Tensor, image: Tensor) -> Tensor:
        """[tokens, H], [tokens] and the embedded image [tokens, width] to route logits [tokens, 3]."""
        states = torch.stack([self.state(hidden), self.uncertainty(uncertainty[:, None]), image], 1)
        states = self.first(states, self.first.keys(states))
        summary = self.second(states[:, :1], self.second.keys(states))
        logits: Tensor = self.head(self.norm(summary[:, 0]))
        return logits


class PerceptionPath(nn.Module):
    """Equation 2: cross-attention from the hidden state to the image tokens."""

    def __init__(self, hidden_size: int, width: int) -> None:
        super().__init__()
        self.query = nn.Linear(hidden_size, width)
        self.key_value = nn.Linear(hidden_size, 2 * width)
        self.out = _zero_linear(width, hidden_size)

    def forward(self, hidden: Tensor, packing: Packing, image_keys: Tensor, image_mask: Tensor) -> Tensor:
        seen = _attend(packing.unpack(self.query(hidden)), image_keys, image_mask)
        output: Tensor = self.out(packing.pack(seen))
        return output


class ReasoningPath(nn.Module):
    """Equation 3: a transformer block over a window of this layer's recent hidden states."""

    def __init__(self, hidden_size: int, width: int, window: int) -> None:
        super().__init__()
        self.window = window
        self.down = nn.Linear(hidden_size, width)
        self.block = TransformerBlock(width)
        self.out = _zero_linear(width, hidden_size)

    def forward(self, states: Tensor, packing: Packing, keys: Tensor) -> Tensor:
        """`states` [B, T, width] are the last T of the tokens that `keys` [B, S, 2 * width] stand for."""
        heads = states.shape[-1] // HEAD_SIZE
        mask = _window_mask(states.shape[1], keys.shape[1], self.window, heads, keys.device)
        output: Tensor = self.out(packing.pack(self.block(states, keys, mask)))
        return output


@lru_cache(maxsize=1)  # Every layer of a pass asks for the same one.
def _window_mask(queries: int, keys: int, window: int, heads: int, device: torch.device) -> Tensor:
    """[1, heads, queries, keys]. A penalty on distance, steeper for some heads, tells the block the order."""
    slots = torch.arange(keys, device=device)
    distance = slots[-queries:, None] - slots
    slopes = torch.logspace(0, -6, heads, base=2, device=device)[None, :, None, None]
    return (-slopes * distance).masked_fill((distance < 0) | (distance >= window), -torch.inf)


@dataclass
class LayerMemory:
    """What one GPR layer keeps about a batch from token to token."""

    route_mask: Tensor  # [B, 3], added to the route logits
    image_mask: Tensor  # [B, 1, 1, N], added to the attention scores
    image_summary: Tensor  # [B, controller width]
    image_keys: Tensor  # [B, N, 2 * path width]
    recent_keys: Tensor  # [B, under window, 2 * path width]

    def keep(self, rows: Tensor) -> None:
        for field in fields(self):
            setattr(self, field.name, getattr(self, field.name)[rows])


class GPRLayer(nn.Module):
    def __init__(self, shape: GPRShape) -> None:
        super().__init__()
        self.controller = Controller(shape.hidden_size, shape.controller_width)
        self.perception = PerceptionPath(shape.hidden_size, shape.path_width)
        self.reasoning = ReasoningPath(shape.hidden_size, shape.path_width, shape.window)

    def look(self, images: Tensor, real: Tensor, image_of_row: Tensor) -> LayerMemory:
        """Begin a batch from its distinct images' zero-padded tokens [I, N, H]; `real` [I, N] marks the rest."""
        pooled = images.sum(1) / real.sum(1, keepdim=True).clamp(min=1)
        image_keys = self.perception.key_value(images).index_select(0, image_of_row)
        real = real[image_of_row]
        is_perception = torch.arange(len(Route), device=real.device) == Route.PERCEPTION
        # Finite, so that a row without images attends to its padding; it cannot then pick the result.
        return LayerMemory(
            route_mask=_CLOSED * (~real.any(-1, keepdim=True) & is_perception),
            image_mask=_CLOSED * ~real[:, None, None],
            image_summary=self.controller.image(pooled).index_select(0, image_of_row),
            image_keys=image_keys,
            recent_keys=image_keys[:, :0],
        )

    def route_log_probs(self, hidden: Tensor, uncertainty: Tensor, packing: Packing, memory: LayerMemory) -> Tensor:
        """[tokens, 3]. The state is detached: the paths should serve the answer, not steer later controllers."""
        logits = self.controller(hidden.detach(), uncertainty, packing.spread(memory.image_summary))
        return F.log_softmax(logits + packing.spread(memory.route_mask), -1)

    def forward(self, hidden: Tensor, gates: Tensor, packing: Packing, memory: LayerMemory) -> Tensor | None:
        """What the chosen slow paths add to the FFN, [tokens, H], given one-hot `gates` [tokens, 3]."""
        states = packing.unpack(self.reasoning.down(hidden))
        keys = torch.cat([memory.recent_keys, self.reasoning.block.keys(states)], 1)
        memory.recent_keys = keys[:, 1 - self.reasoning.window :]

        # Skipping an unchosen path pays on a CPU. On a GPU, finding out would cost a synchronisation,
        # and in training every path needs its gradient.
        may_skip = hidden.device.type == "cpu" and not torch.is_grad_enabled()
        used = gates.any(0).tolist() if may_skip else [True] * len(Route)
        output: Tensor | None = None
        if used[Route.PERCEPTION]:
            seen = self.perception(hidden, packing, memory.image_keys, memory.image_mask)
            output = gates[:, Route.PERCEPTION, None] * seen
        if used[Route.REASONING]:
            thought = gates[:, Route.REASONING, None] * self.reasoning(states, packing, keys)
            output = thought if output is None else output + thought
        return output


class GPRModules(nn.Module):
    """All of a model's trainable weights."""

    def __init__(self, shape: GPRShape) -> None:
        super().__init__()
        self.shape = shape
        self.layers = nn.ModuleList(GPRLayer(shape) for _ in shape.layers)

    def each_layer(self) -> list[GPRLayer]:
        return [layer for layer in self.layers if isinstance(layer, GPRLayer)]
