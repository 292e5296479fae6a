"""The GPR modules, one token a row at a time.

The same arithmetic as `modules.py`, arranged for a step, where the number of calls is the cost: projections of one
input are merged, and what does not change between steps is laid out once. On a GPU nothing here waits for a
result, and the modules run beside the FFN.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...core.records import Route
from ..backbone.layers import FeedForward
from ..backbone.prefill import Context
from ..checkpoint import HEAD_SIZE
from ..devices import alongside
from .modules import GPRLayer, GPRModules, LayerMemory, TransformerBlock, look_at_images, normalise, window_bias


class _Linear:
    """Several linear layers of one input, as one product."""

    def __init__(self, *layers: nn.Linear) -> None:
        self._weight = torch.cat([layer.weight for layer in layers]).T.contiguous()
        self._bias = torch.cat([layer.bias for layer in layers])

    def __call__(self, inputs: Tensor) -> Tensor:
        return torch.addmm(self._bias, inputs, self._weight)


class _NormedLinear(_Linear):
    """A layer norm and then linear layers. The norm's scale and shift are folded into the product."""

    def __init__(self, norm: nn.LayerNorm, *layers: nn.Linear) -> None:
        super().__init__(*layers)
        self._bias = self._bias + norm.bias @ self._weight
        self._weight = norm.weight[:, None] * self._weight
        self._shape = norm.normalized_shape

    def __call__(self, inputs: Tensor) -> Tensor:
        return torch.addmm(self._bias, torch.layer_norm(inputs, self._shape), self._weight)


class _Block:
    def __init__(self, block: TransformerBlock) -> None:
        self.project = _NormedLinear(block.norm, block.query, block.key_value)
        self._out = _Linear(block.out)
        mlp: list[Any] = list(block.mlp)
        self._up, self._down = _NormedLinear(mlp[0], mlp[1]), _Linear(mlp[3])

    def finish(self, states: Tensor, attended: Tensor) -> Tensor:
        states = self._out(attended.reshape(states.shape)).add_(states)
        return self._down(F.gelu(self._up(states))).add_(states)


class _Layer:
    def __init__(self, layer: GPRLayer, memory: LayerMemory, window: int, image_dtype: torch.dtype) -> None:
        controller, perception, reasoning = layer.controller, layer.perception, layer.reasoning
        inputs = [controller.state]
        self._first, self._second = _Block(controller.first), _Block(controller.second)
        self._uncertainty = _Linear(controller.uncertainty)
        self._head = _NormedLinear(controller.norm, controller.head)
        self.route_mask, self._image_summary = memory.route_mask, memory.image_summary
        self._image_mask = memory.image_mask.to(image_dtype)
        rows = len(memory.route_mask)
        self._image = self._recent = memory.route_mask.new_empty(rows, 2, 0)  # Each [rows, 2, heads, slots, size].
        if perception is not None:
            inputs.append(perception.query)
            self._perception_out = _Linear(perception.out)
            image = memory.image_keys.view(rows, memory.image_keys.shape[1], 2, -1, HEAD_SIZE)
            self._image = image.permute(0, 2, 3, 1, 4).to(image_dtype).contiguous()
        if reasoning is not None:
            inputs.append(reasoning.down)
            self._reasoning, self._reasoning_out = _Block(reasoning.block), _Linear(reasoning.out)
            self._recent = self._recent.new_zeros(rows, 2, reasoning.down.out_features // HEAD_SIZE, window, HEAD_SIZE)
        self.perceives, self.reasons = perception is not None, reasoning is not None
        self.project, self.widths = _Linear(*inputs), [each.out_features for each in inputs]

    def route_logits(self, state: Tensor, uncertainty: Tensor) -> Tensor:
        rows, width = state.shape
        states = torch.cat([state, self._uncertainty(uncertainty), self._image_summary], 1).view(-1, width)
        queries, keys, values = (
            self._first.project(states).view(rows, 3, 3, -1, HEAD_SIZE).permute(2, 0, 3, 1, 4).unbind()
        )
        states = self._first.finish(states, F.scaled_dot_product_attention(queries, keys, values).transpose(1, 2))
        queries, keys, values = (
            self._second.project(states).view(rows, 3, 3, -1, HEAD_SIZE).permute(2, 0, 3, 1, 4).unbind()
        )
        summary = self._second.finish(states[::3], F.scaled_dot_product_attention(queries[:, :, :1], keys, values))
        return self._head(summary).add_(self.route_mask)

    def perceive(self, query: Tensor) -> Tensor:
        queries = query.view(len(query), -1, 1, HEAD_SIZE).to(self._image.dtype)
        keys, values = self._image.unbind(1)
        seen = F.scaled_dot_product_attention(queries, keys, values, self._image_mask)
        return self._perception_out(seen.reshape(query.shape).float())

    def remember(self, state: Tensor, slot: Tensor) -> Tensor:
        """Put this token in the reasoning path's ring of recent tokens, and return its queries."""
        projected = self._reasoning.project(state).view(len(state), 3, -1, 1, HEAD_SIZE)
        self._recent.index_copy_(3, slot, projected[:, 1:])
        return projected[:, 0]

    def reason(self, state: Tensor, queries: Tensor, bias: Tensor) -> Tensor:
        keys, values = self._recent.unbind(1)
        attended = F.scaled_dot_product_attention(queries, keys, values, bias)
        return self._reasoning_out(self._reasoning.finish(state, attended))

    def keep(self, rows: Tensor) -> None:
        for name in ("route_mask", "_image_summary", "_image_mask", "_image", "_recent"):
            setattr(self, name, getattr(self, name)[rows])


class DecodeStep:
    """One batch's way through the GPR layers. At each step call `begin`, then give it to `Backbone.run_layers`.

    With `shares` [layers, 3], routes are drawn from those and the controllers are not asked.
    """

    def __init__(
        self,
        gpr: GPRModules,
        contexts: Sequence[Context],
        device: torch.device,
        dtype: torch.dtype,
        shares: Tensor | None = None,
    ) -> None:
        self._shape = gpr.shape
        # Image keys are read whole at every step, so on a GPU their size is their cost.
        image_dtype = torch.float32 if device.type == "cpu" else dtype
        memories = zip(gpr.each_layer(), look_at_images(gpr, contexts, device), strict=True)
        self._layers = [_Layer(layer, memory, gpr.shape.window, image_dtype) for layer, memory in memories]
        self._places = {number: place for place, number in enumerate(gpr.shape.layers)}
        self._fixed_logits = None if shares is None else shares.clamp(min=1e-12).log().to(device)
        self._ring = torch.arange(gpr.shape.window, device=device)
        self._gates = torch.eye(len(Route), device=device)

    def begin(self, step: Tensor, uncertainty: Tensor, noise: Tensor | None, may_wait: bool) -> None:
        """`noise` is [rows, layers, 3]. With `may_wait`, the routes are read, to skip a path that no row takes."""
        self._uncertainty, self._may_wait = uncertainty[:, None], may_wait
        self._noise = None if noise is None else noise.unbind(1)
        self._slot, distance = step % len(self._ring), (step - self._ring) % len(self._ring)
        self._bias = window_bias(distance[None], distance[None] <= step, self._shape.path_width // HEAD_SIZE)
        self._routes: list[Tensor] = []
        self._logits: list[Tensor] = []

    def __call__(self, number: int, hidden: Tensor, feed_forward: FeedForward) -> Tensor:
        if (place := self._places.get(number)) is None:
            return feed_forward(hidden)
        update, added = alongside(hidden, feed_forward, lambda states: self._slow_paths(place, states))
        return update if added is None else update.add_(added)

    def _slow_paths(self, place: int, hidden: Tensor) -> Tensor | None:
        layer = self._layers[place]
        inputs = layer.project(normalise(hidden)).split_with_sizes(layer.widths, 1)
        if self._fixed_logits is None:
            logits = layer.route_logits(inputs[0], self._uncertainty)
        else:
            logits = self._fixed_logits[place] + layer.route_mask
        routes = (logits if self._noise is None else logits + self._noise[place]).argmax(-1)
        self._routes.append(routes)
        self._logits.append(logits)

        taken = routes.tolist() if self._may_wait else list(Route)
        outputs: dict[Route, Tensor] = {}
        if layer.perceives and Route.PERCEPTION in taken:
            outputs[Route.PERCEPTION] = layer.perceive(inputs[1])
        if layer.reasons:
            queries = layer.remember(inputs[-1], self._slot)
            if Route.REASONING in taken:
                outputs[Route.REASONING] = layer.reason(inputs[-1], queries, self._bias)
        if not outputs:
            return None
        gates, added = self._gates.index_select(0, routes).split(1, 1), None
        for route, output in outputs.items():
            added = output.mul_(gates[route]) if added is None else added.addcmul_(output, gates[route])
        return None if added is None else added.to(hidden.dtype)

    def chosen(self) -> tuple[Tensor, Tensor]:
        """The last step's routes [rows, layers], and the log-probability of each."""
        routes = torch.stack(self._routes, 1)
        return routes, torch.stack(self._logits, 1).log_softmax(-1).gather(-1, routes[..., None])[..., 0]

    def keep(self, rows: Tensor) -> None:
        for layer in self._layers:
            layer.keep(rows)
