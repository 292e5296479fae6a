"""Gated Perception-Reasoning modules: a controller and two slow paths beside a layer's own FFN.

The paper's slow paths (equations 2 and 3) replace the FFN. Here they add to it and start at zero, so an
untrained GPR model equals its base. `Router` sends whole responses through them, and `decode_step.py` does the same
one token at a time. Shapes: B rows of T tokens, N image tokens, H hidden size.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ...core.iterables import distinct_by
from ...core.records import Route
from ..backbone.attention import Packing, attend
from ..backbone.layers import FeedForward
from ..backbone.prefill import Context
from ..checkpoint import HEAD_SIZE, GPRShape

CLOSED = -1e9  # Added to the score of what may not be chosen.
NORM_EPSILON = 1e-6
INITIAL_SHARES = (0.73, 0.17, 0.10)  # The paper's fast, perception and reasoning shares.


def _heads(states: Tensor) -> Tensor:
    """[B, T, width] to [B, heads, T, HEAD_SIZE]."""
    return torch.unflatten(states, -1, (-1, HEAD_SIZE)).transpose(1, 2)


def _attend(queries: Tensor, keys_and_values: Tensor, mask: Tensor | None = None) -> Tensor:
    keys, values = map(_heads, keys_and_values.chunk(2, -1))
    attended = attend(_heads(queries), keys, values, mask, HEAD_SIZE**-0.5)
    return attended.transpose(1, 2).flatten(2)


def zero_linear(inputs: int, outputs: int) -> nn.Linear:
    linear = nn.Linear(inputs, outputs)
    nn.init.zeros_(linear.weight)
    nn.init.zeros_(linear.bias)
    return linear


class TransformerBlock(nn.Module):
    """A pre-norm block whose keys are computed apart, so that fewer tokens may ask than answer."""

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
        self.head = zero_linear(width, len(Route))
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
        self.out = zero_linear(width, hidden_size)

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
        self.out = zero_linear(width, hidden_size)

    def forward(self, hidden: Tensor, packing: Packing) -> Tensor:
        states = packing.unpack(self.down(hidden))
        slots = torch.arange(packing.length, device=hidden.device)
        distance = slots[:, None] - slots
        bias = window_bias(distance, (distance >= 0) & (distance < self.window), states.shape[-1] // HEAD_SIZE)
        output: Tensor = self.out(packing.pack(self.block(states, self.block.keys(states), bias)))
        return output


def window_bias(distance: Tensor, visible: Tensor, heads: int) -> Tensor:
    """[1 or rows, heads, queries, keys]. A penalty on distance, steeper for some heads, tells the block the order."""
    slopes = torch.logspace(0, -6, heads, base=2, device=distance.device)[None, :, None, None]
    return (-slopes * distance).masked_fill(~visible, -torch.inf)


@dataclass(frozen=True)
class LayerMemory:
    """What one GPR layer knows of a batch's images."""

    route_mask: Tensor  # [B, 3], added to the route logits
    image_mask: Tensor  # [B, 1, 1, N], added to the attention scores
    image_summary: Tensor  # [B, controller width]
    image_keys: Tensor  # [B, N, 2 * path width]


class GPRLayer(nn.Module):
    def __init__(self, shape: GPRShape) -> None:
        super().__init__()
        self.controller = Controller(shape.hidden_size, shape.controller_width)
        # Both are made, so that an ablation starts from the same weights as the whole model.
        perception = PerceptionPath(shape.hidden_size, shape.path_width)
        reasoning = ReasoningPath(shape.hidden_size, shape.path_width, shape.window)
        self.perception = perception if "perception" in shape.paths else None
        self.reasoning = reasoning if "reasoning" in shape.paths else None

    def look(self, images: Tensor, real: Tensor, image_of_row: Tensor) -> LayerMemory:
        """Begin a batch from its distinct images' zero-padded tokens [I, N, H]; `real` [I, N] marks the rest."""
        pooled = images.sum(1) / real.sum(1, keepdim=True).clamp(min=1)
        image_keys = images[..., :0] if self.perception is None else self.perception.key_value(images)
        real = real[image_of_row]
        is_open = real.new_ones(len(real), len(Route))
        is_open[:, Route.PERCEPTION] = real.any(-1) & (self.perception is not None)
        is_open[:, Route.REASONING] = self.reasoning is not None
        # Finite, so that a row without images attends to its padding; it cannot then pick the result.
        return LayerMemory(
            route_mask=CLOSED * ~is_open,
            image_mask=CLOSED * ~real[:, None, None],
            image_summary=self.controller.image(pooled).index_select(0, image_of_row),
            image_keys=image_keys.index_select(0, image_of_row),
        )

    def route_log_probs(self, hidden: Tensor, uncertainty: Tensor, packing: Packing, memory: LayerMemory) -> Tensor:
        """[tokens, 3]. The state is detached: the paths should serve the answer, not steer later controllers."""
        logits = self.controller(hidden.detach(), uncertainty, packing.spread(memory.image_summary))
        return F.log_softmax(logits + packing.spread(memory.route_mask), -1)

    def forward(self, hidden: Tensor, gates: Tensor, packing: Packing, memory: LayerMemory) -> Tensor:
        """What the chosen slow paths add to the FFN, [tokens, H], given one-hot `gates` [tokens, 3].

        Every path runs on every token, so each weight gets a gradient, if only of zeros.
        """
        added = hidden.new_zeros(1, 1)
        if self.perception is not None:
            seen = self.perception(hidden, packing, memory.image_keys, memory.image_mask)
            added = gates[:, Route.PERCEPTION, None] * seen
        if self.reasoning is not None:
            added = torch.addcmul(added, gates[:, Route.REASONING, None], self.reasoning(hidden, packing))
        return added


class GPRModules(nn.Module):
    """The modules of every GPR layer, in float32 whatever the base is in."""

    def __init__(self, shape: GPRShape) -> None:
        super().__init__()
        self.shape = shape
        self.layers = nn.ModuleList(GPRLayer(shape) for _ in shape.layers)

    def each_layer(self) -> list[GPRLayer]:
        return [layer for layer in self.layers if isinstance(layer, GPRLayer)]


def route_noise(seed: int, tokens: int, layers: int) -> Tensor:
    """[tokens, layers, 3] Gumbel noise. A value depends on the seed, position and layer, never on the batch."""
    noise = np.random.default_rng([seed, 1]).gumbel(size=(tokens, layers, len(Route)))
    return torch.from_numpy(noise).float()


@dataclass(frozen=True)
class RouteChoice:
    """How one pass picks routes: `replay` [tokens, layers] if given, else the best after adding `noise`.

    `uncertainty` [tokens] is that of the previous step. With `straight_through`, the pass is still hard
    but the loss's gradient reaches the controller as if the gates were its probabilities.
    """

    uncertainty: Tensor
    noise: Tensor | None = None
    replay: Tensor | None = None
    straight_through: bool = False


def normalise(states: Tensor) -> Tensor:
    """Unit scale, so that one learning rate suits every layer of every model."""
    return F.rms_norm(states.float(), states.shape[-1:], eps=NORM_EPSILON)


def look_at_images(gpr: GPRModules, contexts: Sequence[Context], device: torch.device) -> Iterator[LayerMemory]:
    """Each GPR layer's view of the rows' images."""
    # Rollouts of a question, and questions about an image, hold the very same tensors.
    distinct, image_of_row = distinct_by([context.images for context in contexts], lambda each: tuple(map(id, each)))
    blank = torch.zeros(1, gpr.shape.hidden_size, device=device)
    images = pad_sequence([normalise(torch.cat(each)) if each else blank for each in distinct], batch_first=True)
    counts = torch.tensor([sum(map(len, each)) for each in distinct], device=device)
    real = torch.arange(images.shape[1], device=device) < counts[:, None]
    return (layer.look(images, real, torch.tensor(image_of_row, device=device)) for layer in gpr.each_layer())


class Router:
    """One pass of whole responses through the GPR layers, for `Backbone.run_layers`.

    The responses are the pass's last tokens. Any before them are prompts, which take the fast path.
    """

    def __init__(self, gpr: GPRModules, contexts: Sequence[Context], packing: Packing, choice: RouteChoice) -> None:
        self._packing, self._choice = packing, choice
        self._layers = list(
            zip(gpr.each_layer(), look_at_images(gpr, contexts, choice.uncertainty.device), strict=True)
        )
        self._places = {number: place for place, number in enumerate(gpr.shape.layers)}
        self._routes: dict[int, Tensor] = {}
        self._log_probs: dict[int, Tensor] = {}

    def __call__(self, number: int, ffn_input: Tensor, feed_forward: FeedForward) -> Tensor:
        update = feed_forward(ffn_input)
        if (place := self._places.get(number)) is None:
            return update
        (layer, memory), packing, choice = self._layers[place], self._packing, self._choice
        prompt_tokens = len(ffn_input) - len(choice.uncertainty)
        hidden = normalise(ffn_input[prompt_tokens:])
        log_probs = layer.route_log_probs(hidden, choice.uncertainty, packing, memory)
        if place not in self._routes:  # Or else the backward pass is recomputing, and must take the same routes.
            ranks = log_probs.detach() if choice.noise is None else log_probs.detach() + choice.noise[:, place]
            self._routes[place] = ranks.argmax(-1) if choice.replay is None else choice.replay[:, place]
            self._log_probs[place] = log_probs
        gates = torch.zeros_like(log_probs).scatter(-1, self._routes[place][:, None], 1.0)
        if choice.straight_through:
            probabilities = log_probs.exp()
            gates = gates + (probabilities - probabilities.detach())
        added = layer(hidden, gates, packing, memory).to(update.dtype)
        return update + (F.pad(added.expand_as(hidden), (0, 0, prompt_tokens, 0)) if prompt_tokens else added)

    def finish(self) -> tuple[Tensor, Tensor]:
        """The routes taken [tokens, layers], and each route's log-probability [tokens, layers, 3]."""
        log_probs = torch.stack(list(self._log_probs.values()), 1)
        self._log_probs.clear()  # A recomputed layer's graph holds this router, which must not hold the graph.
        return torch.stack(list(self._routes.values()), 1), log_probs
