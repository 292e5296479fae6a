"""Sending whole responses down the GPR paths. `stepping.py` does the same a token at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..core.iterables import distinct_by
from ..core.records import Route
from .contexts import Context
from .gpr import GPRModules, LayerMemory
from .layers import FeedForward
from .packing import Packing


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
    return F.rms_norm(states.float(), states.shape[-1:], eps=1e-6)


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
