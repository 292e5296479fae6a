"""The GPR modules, one token a row at a time.

The same arithmetic as `modules.py`, arranged for a step, where the number of calls is the cost: projections of one
input are merged, and what does not change between steps is laid out once. On a GPU nothing here waits for a
result, and the modules run beside the FFN.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...core.records import Route
from ..backbone.kv_cache import KeyShape
from ..backbone.layers import FeedForward
from ..backbone.model import Backbone
from ..backbone.paged_cache import PagedAttention, PagePool, shared_by_context
from ..backbone.prefill import Context
from ..backbone.step_memory import StepMemory
from ..checkpoint import HEAD_SIZE
from ..devices import alongside
from .modules import CLOSED, GPRLayer, GPRModules, TransformerBlock, normalise, window_bias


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
    def __init__(self, layer: GPRLayer) -> None:
        controller, perception, reasoning = layer.controller, layer.perception, layer.reasoning
        inputs = [controller.state]
        self._first, self._second = _Block(controller.first), _Block(controller.second)
        self._uncertainty = _Linear(controller.uncertainty)
        self._head = _NormedLinear(controller.norm, controller.head)
        if perception is not None:
            inputs.append(perception.query)
            self.perception_out = _Linear(perception.out)
        if reasoning is not None:
            inputs.append(reasoning.down)
            self._reasoning, self._reasoning_out = _Block(reasoning.block), _Linear(reasoning.out)
        self.project, self.widths = _Linear(*inputs), [each.out_features for each in inputs]

    def route_logits(self, state: Tensor, uncertainty: Tensor, image_summary: Tensor) -> Tensor:
        rows, width = state.shape
        states = torch.cat([state, self._uncertainty(uncertainty), image_summary], 1).view(-1, width)
        queries, keys, values = (
            self._first.project(states).view(rows, 3, 3, -1, HEAD_SIZE).permute(2, 0, 3, 1, 4).unbind()
        )
        states = self._first.finish(states, F.scaled_dot_product_attention(queries, keys, values).transpose(1, 2))
        queries, keys, values = (
            self._second.project(states).view(rows, 3, 3, -1, HEAD_SIZE).permute(2, 0, 3, 1, 4).unbind()
        )
        summary = self._second.finish(states[::3], F.scaled_dot_product_attention(queries[:, :, :1], keys, values))
        return self._head(summary)

    def remember(self, state: Tensor, recent: Tensor, places: Tensor) -> Tensor:
        """Put this token in the reasoning path's ring of `recent` tokens, and return its queries."""
        projected = self._reasoning.project(state).view(len(state), 3, -1, 1, HEAD_SIZE)
        recent.scatter_(3, places, projected[:, 1:])
        return projected[:, 0]

    def reason(self, state: Tensor, queries: Tensor, recent: Tensor, bias: Tensor) -> Tensor:
        keys, values = recent.unbind(1)
        attended = F.scaled_dot_product_attention(queries, keys, values, bias)
        return self._reasoning_out(self._reasoning.finish(state, attended))


def _image_dtype(backbone: Backbone) -> torch.dtype:
    """Of the perception path's keys. They are read whole at every step, so on a GPU their size is their cost."""
    return torch.float32 if backbone.device.type == "cpu" else backbone.dtype


def image_bytes_per_token(gpr: GPRModules, backbone: Backbone) -> int:
    return 2 * len(gpr.layers) * gpr.shape.path_width * _image_dtype(backbone).itemsize


class DecodeStep:
    """A batch's way through the GPR layers. At each step call `begin`, then give it to `Backbone.run_layers`.

    With `shares` [layers, 3], routes are drawn from those and the controllers are not asked.
    """

    def __init__(
        self, gpr: GPRModules, backbone: Backbone, page_tokens: int, memory: StepMemory, shares: Tensor | None = None
    ) -> None:
        self._gpr, self._memory, device = gpr, memory, backbone.device
        self._perceives, self._reasons = "perception" in gpr.shape.paths, "reasoning" in gpr.shape.paths
        with torch.no_grad():
            self._layers = [_Layer(layer) for layer in gpr.each_layer()]
        self._places = {number: place for place, number in enumerate(gpr.shape.layers)}
        self._fixed_logits = None if shares is None else shares.clamp(min=1e-12).log().to(device)
        heads = KeyShape(gpr.shape.path_width // HEAD_SIZE, 1, HEAD_SIZE)
        self._images = PagePool(heads, len(gpr.layers), _image_dtype(backbone), page_tokens, memory)
        self._look = PagedAttention(memory, self._images)
        self._ring = torch.arange(gpr.shape.window, device=device)
        self._gates = torch.eye(len(Route), device=device)

    def arrange(self, contexts: Sequence[Context], joining: Sequence[int]) -> None:
        """Each slot's prompt, and the slots whose rows are new."""
        memory, shape, layers = self._memory, self._gpr.shape, self._gpr.each_layer()
        counts = [sum(map(len, context.images)) for context in contexts]
        closed = [(False, not (count and self._perceives), not self._reasons) for count in counts]
        self._route_mask = memory.put_rows("route mask", CLOSED * np.array(closed), np.float32)
        self._image_tokens = memory.put_rows("image tokens", counts, np.int64)
        # A ring needs no clearing, since a row sees only the places that it has written.
        ring = (2, shape.path_width // HEAD_SIZE, shape.window, HEAD_SIZE)
        self._recent = memory.row_state("recent tokens", len(layers), *ring).unbind(1)
        summaries = memory.row_state("image summaries", len(layers), shape.controller_width)
        self._summaries = summaries.unbind(1)

        unseen = self._images.arrange(shared_by_context(contexts), counts) if self._perceives else []
        firsts: dict[int, int] = {}
        for slot in joining:
            if (first := firsts.setdefault(id(contexts[slot]), slot)) != slot:
                summaries[slot] = summaries[first]
            else:
                pooled = self._image_of(contexts[slot]).sum(0) / max(1, counts[slot])
                summaries[slot] = torch.stack([layer.controller.image(pooled) for layer in layers])
        for slot in filter(counts.__getitem__, unseen):
            image = self._image_of(contexts[slot])
            keys = (layer.perception.key_value(image) for layer in layers if layer.perception)
            heads = (each.view(len(image), 2, -1, HEAD_SIZE).permute(1, 2, 0, 3) for each in keys)
            self._images.fill(slot, (each.to(self._images.dtype) for each in heads))
        if self._perceives:
            self._look.arrange()

    def _image_of(self, context: Context) -> Tensor:
        blank = self._gates.new_zeros(1, self._gpr.shape.hidden_size)
        return normalise(torch.cat(context.images)) if context.images else blank

    def begin(self, decoded: Tensor, uncertainty: Tensor, noise: Tensor | None, may_wait: bool) -> None:
        """`noise` is [rows, layers, 3]. With `may_wait`, the routes are read, to skip a path that no row takes."""
        self._uncertainty, self._may_wait = uncertainty[:, None], may_wait
        self._noise = None if noise is None else noise.unbind(1)
        decoded, window, heads = decoded[:, None, None, None], len(self._ring), self._recent[0].shape[2]
        self._ring_places = (decoded[..., None] % window).expand(-1, 2, heads, 1, HEAD_SIZE)
        distance = (decoded - self._ring) % window
        self._bias = window_bias(distance, distance <= decoded, heads)
        if self._perceives:
            self._images.reveal(self._image_tokens)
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
            logits = layer.route_logits(inputs[0], self._uncertainty, self._summaries[place]).add_(self._route_mask)
        else:
            logits = self._fixed_logits[place] + self._route_mask
        routes = (logits if self._noise is None else logits + self._noise[place]).argmax(-1)
        self._routes.append(routes)
        self._logits.append(logits)

        taken = routes.tolist() if self._may_wait else list(Route)
        outputs: dict[Route, Tensor] = {}
        if self._perceives and Route.PERCEPTION in taken:
            seen = self._look(place, inputs[1].to(self._images.dtype), HEAD_SIZE**-0.5)
            outputs[Route.PERCEPTION] = layer.perception_out(seen.float())
        if self._reasons:
            queries = layer.remember(inputs[-1], self._recent[place], self._ring_places)
            if Route.REASONING in taken:
                outputs[Route.REASONING] = layer.reason(inputs[-1], queries, self._recent[place], self._bias)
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
