"""Sending a batch's response tokens down the GPR paths."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..core.records import Route
from .contexts import Context
from .gpr import GPRModules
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


def _normalise(states: Tensor) -> Tensor:
    """Unit scale, so that one learning rate suits every layer of every model."""
    return F.rms_norm(states.float(), states.shape[-1:], eps=1e-6)


class Router:
    """One batch's way through the GPR layers. Call `begin`, then give it to `Backbone.run_layers`."""

    def __init__(self, gpr: GPRModules, contexts: Sequence[Context], device: torch.device) -> None:
        self._layers = gpr.each_layer()
        self._slots = {number: slot for slot, number in enumerate(gpr.shape.layers)}
        # Rollouts of a question, and questions about an image, hold the very same tensors.
        keys = [tuple(map(id, context.images)) for context in contexts]
        distinct = dict(zip(keys, (context.images for context in contexts), strict=True))
        places = {key: place for place, key in enumerate(distinct)}
        blank = torch.zeros(1, gpr.shape.hidden_size, device=device)
        images = pad_sequence([_normalise(torch.cat(each)) if each else blank for each in distinct.values()], True)
        counts = torch.tensor([sum(map(len, each)) for each in distinct.values()], device=device)
        real = torch.arange(images.shape[1], device=device) < counts[:, None]
        image_of_row = torch.tensor([places[key] for key in keys], device=device)
        self._memories = [layer.look(images, real, image_of_row) for layer in self._layers]

    def begin(self, packing: Packing, choice: RouteChoice) -> None:
        self._packing, self._choice = packing, choice
        self._routes: list[Tensor] = []
        self._log_probs: list[Tensor] = []

    def __call__(self, number: int, ffn_input: Tensor) -> Tensor | None:
        if (slot := self._slots.get(number)) is None:
            return None
        layer, memory, packing, choice = self._layers[slot], self._memories[slot], self._packing, self._choice
        hidden = _normalise(ffn_input)
        log_probs = layer.route_log_probs(hidden, choice.uncertainty, packing, memory)
        if choice.replay is not None:
            routes = choice.replay[:, slot]
        else:
            routes = (log_probs if choice.noise is None else log_probs + choice.noise[:, slot]).argmax(-1)
        gates = torch.zeros_like(log_probs).scatter(-1, routes[:, None], 1.0)
        if choice.straight_through:
            probabilities = log_probs.exp()
            gates = gates + (probabilities - probabilities.detach())
        self._routes.append(routes)
        self._log_probs.append(log_probs)
        added: Tensor | None = layer(hidden, gates, packing, memory)
        return added

    def routes(self) -> Tensor:
        """[tokens, layers] what the last pass chose."""
        return torch.stack(self._routes, 1)

    def log_probs(self) -> Tensor:
        """[tokens, layers, 3] what the controllers gave each route in the last pass."""
        return torch.stack(self._log_probs, 1)

    def keep(self, rows: Tensor) -> None:
        for memory in self._memories:
            memory.keep(rows)
