"""The GPR modules, one token a row at a time.

The same arithmetic as `modules.py`, arranged for a step, where the number of calls is the cost: projections of one
input are merged, constants are folded into weights, and all layers share their buffers and the views of those.
On a GPU nothing here waits for a result, and the modules run beside the FFN.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...core.records import Route
from ..backbone.kv_cache import KeyShape
from ..backbone.layers import FeedForward
from ..backbone.model import Backbone
from ..backbone.page_pool import PagePool, shared_by_context
from ..backbone.paged_attention import PagedAttention
from ..backbone.prefill import Context
from ..backbone.step_memory import StepMemory
from ..checkpoint import HEAD_SIZE
from ..devices import alongside
from .modules import CLOSED, NORM_EPSILON, GPRLayer, GPRModules, TransformerBlock, normalise, window_bias

_SCALE = HEAD_SIZE**-0.5


class _Linear:
    """Several linear layers of one input, as one product. The scale and shift of a `norm` before them are folded in."""

    def __init__(self, *layers: nn.Linear, norm: nn.LayerNorm | None = None) -> None:
        self.weight = torch.cat([layer.weight for layer in layers]).T.contiguous()
        self.bias = torch.cat([layer.bias for layer in layers])
        self._norm_shape = norm.normalized_shape if norm else None
        if norm is not None:
            self.weight, self.bias = norm.weight[:, None] * self.weight, self.bias + norm.bias @ self.weight

    def __call__(self, inputs: Tensor, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        inputs = inputs if self._norm_shape is None else torch.layer_norm(inputs, self._norm_shape)
        return torch.addmm(self.bias if bias is None else bias, inputs, self.weight, out=out)


class _Block:
    def __init__(self, block: TransformerBlock) -> None:
        # To [heads, 3, HEAD_SIZE]: each head's scaled query, key and value.
        self.project = project = _Linear(block.query, block.key_value, norm=block.norm)
        for name in ("weight", "bias"):
            parts = torch.unflatten(getattr(project, name), -1, (3, -1, HEAD_SIZE))
            parts[..., 0, :, :] *= _SCALE
            setattr(project, name, parts.transpose(-3, -2).flatten(-3))
        self._out = _Linear(block.out)
        mlp: list[Any] = list(block.mlp)
        self._up, self._down = _Linear(mlp[1], norm=mlp[0]), _Linear(mlp[3])
        # GELU(x) is (h + h * erf(h)) / sqrt(2), for h = x / sqrt(2). On so few numbers, that is the quicker form.
        for each in (self._up.weight, self._up.bias, self._down.weight):
            each *= 0.5**0.5

    def finish(self, states: Tensor, attended: Tensor) -> Tensor:
        states = self._out(attended).add_(states)
        widened = self._up(states)
        return self._down(widened.addcmul_(widened, widened.erf())).add_(states)


class _Layer:
    def __init__(self, layer: GPRLayer) -> None:
        controller, perception, reasoning = layer.controller, layer.perception, layer.reasoning
        inputs = [controller.state]
        self.first, self.second = _Block(controller.first), _Block(controller.second)
        self.head = _Linear(controller.head, norm=controller.norm)
        if perception is not None:
            inputs.append(perception.query)
            self.perception_out = _Linear(perception.out)
        if reasoning is not None:
            inputs.append(reasoning.down)
            self.reasoning, self.reasoning_out = _Block(reasoning.block), _Linear(reasoning.out)
        self.project, self.widths = _Linear(*inputs), [each.out_features for each in inputs]
        self.project.weight *= len(self.project.weight) ** 0.5  # Its input has unit length, not unit RMS.


class _Controllers:
    """One step's buffers for the controllers. Tokens are [3 * rows, width]: states, uncertainties and images."""

    def __init__(self, uncertainties: Tensor, images: Tensor) -> None:
        """Both are embedded, [layers, rows, width]."""
        _, rows, width = images.shape
        tokens = torch.cat([images, uncertainties, images], 1)
        self._tokens, self._states, self._rows = tokens.unbind(), tokens[:, :rows].unbind(), rows
        self._projected = images.new_empty(3 * rows, 3 * width)
        self._queries, keys, self._values = self._projected.view(3, -1, 3, HEAD_SIZE).permute(2, 1, 0, 3)
        self._keys, self._first_queries = keys.mT, self._queries[:, :1]
        self._attended = images.new_empty(3 * rows, width)
        self._attended_heads = self._attended.view(3, -1, HEAD_SIZE).transpose(0, 1)

    def logits(self, place: int, layer: _Layer, state: Tensor, bias: Tensor) -> Tensor:
        self._states[place].copy_(state)
        layer.first.project(tokens := self._tokens[place], out=self._projected)
        self._attended_heads.copy_(self._attend(self._queries))
        tokens = layer.first.finish(tokens, self._attended)
        layer.second.project(tokens, out=self._projected)
        attended = self._attend(self._first_queries).view(self._rows, -1)
        return layer.head(layer.second.finish(tokens[: self._rows], attended), bias)

    def _attend(self, queries: Tensor) -> Tensor:
        return torch.bmm(torch.bmm(queries, self._keys).softmax(-1), self._values)


class _Reasoning:
    """One step's buffers for the reasoning paths. Each has a ring of recent tokens, [rows, heads, 2, window, size]."""

    def __init__(self, rings: Sequence[Tensor], decoded: Tensor) -> None:
        rows, heads, _, window, _ = rings[0].shape
        decoded = decoded[:, None, None, None]
        distance = (decoded - torch.arange(window, device=decoded.device)) % window
        self._bias = window_bias(distance, distance <= decoded, heads).flatten(0, 1)
        self._rings, self._places = rings, (decoded[..., None] % window).expand(-1, heads, 2, 1, HEAD_SIZE)
        self._projected = rings[0].new_empty(rows, 3 * heads * HEAD_SIZE)
        parts = self._projected.view(rows, heads, 3, 1, HEAD_SIZE)
        self._queries, self._new = parts[:, :, 0].flatten(0, 1), parts[:, :, 1:]

    def remember(self, place: int, layer: _Layer, state: Tensor) -> None:
        layer.reasoning.project(state, out=self._projected)
        self._rings[place].scatter_(3, self._places, self._new)

    def reason(self, place: int, layer: _Layer, state: Tensor) -> Tensor:
        keys, values = self._rings[place].flatten(0, 1).unbind(1)
        attended = torch.bmm(torch.baddbmm(self._bias, self._queries, keys.mT).softmax(-1), values)
        return layer.reasoning_out(layer.reasoning.finish(state, attended.view(state.shape)))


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
            embeddings = [layer.controller.uncertainty for layer in gpr.each_layer()]
            self._uncertainty_weights = torch.stack([each.weight.T for each in embeddings])
            self._uncertainty_biases = torch.stack([each.bias for each in embeddings])[:, None]
        self._asks_controllers = shares is None
        biases = [layer.head.bias for layer in self._layers] if shares is None else shares.clamp(min=1e-12).log()
        self._route_biases = torch.stack(list(biases)).to(device)[:, None]
        self._places = {number: place for place, number in enumerate(gpr.shape.layers)}
        heads = KeyShape(gpr.shape.path_width // HEAD_SIZE, 1, HEAD_SIZE)
        self._images = PagePool(heads, len(gpr.layers), _image_dtype(backbone), page_tokens, memory)
        self._look = PagedAttention(memory, self._images)
        self._gates = torch.eye(len(Route), device=device)[..., None].unbind()
        self._least_length = torch.tensor((NORM_EPSILON * gpr.shape.hidden_size) ** 0.5, device=device)

    def arrange(self, contexts: Sequence[Context], joining: Sequence[int]) -> None:
        """Each slot's prompt, and the slots whose rows are new."""
        memory, shape, layers = self._memory, self._gpr.shape, self._gpr.each_layer()
        counts = [sum(map(len, context.images)) for context in contexts]
        closed = [(False, not (count and self._perceives), not self._reasons) for count in counts]
        self._route_mask = memory.put_rows("route mask", CLOSED * np.array(closed), np.float32)
        self._image_tokens = memory.put_rows("image tokens", counts, np.int64)
        # A ring needs no clearing, since a row sees only the places that it has written.
        ring = (shape.path_width // HEAD_SIZE, 2, shape.window, HEAD_SIZE)
        self._rings = [memory.row_state(f"ring {place}", *ring) for place in range(len(layers)) if self._reasons]
        self._summaries = summaries = memory.row_state("image summaries", len(layers), shape.controller_width)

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
            keys = torch.stack([layer.perception.key_value(image) for layer in layers if layer.perception])
            heads = keys.to(self._images.dtype).view(len(layers), len(image), 2, -1, HEAD_SIZE)
            self._images.fill(slot, [heads.permute(0, 2, 3, 1, 4)])
        if self._perceives:
            self._look.arrange()

    def _image_of(self, context: Context) -> Tensor:
        blank = self._route_biases.new_zeros(1, self._gpr.shape.hidden_size)
        return normalise(torch.cat(context.images)) if context.images else blank

    def begin(self, decoded: Tensor, uncertainty: Tensor, noise: Tensor | None, may_wait: bool) -> None:
        """`noise` is [rows, layers, 3]. With `may_wait`, the routes are read, to skip a path that no row takes."""
        uncertainties = torch.addcmul(self._uncertainty_biases, uncertainty[:, None], self._uncertainty_weights)
        self._controllers = _Controllers(uncertainties, self._summaries.transpose(0, 1))
        if self._reasons:
            self._reasoning = _Reasoning(self._rings, decoded)
        if self._perceives:
            self._images.reveal(self._image_tokens)
            self._look.begin()
        self._projected = uncertainty.new_empty(len(uncertainty), sum(self._layers[0].widths))
        self._inputs = self._projected.split_with_sizes(self._layers[0].widths, 1)
        self._noise, self._may_wait = 0 if noise is None else noise, may_wait
        self._biases = (self._route_biases.transpose(0, 1) + self._route_mask[:, None] + self._noise).unbind(1)
        self._routes: list[Tensor] = []
        self._noisy_logits: list[Tensor] = []

    def __call__(self, number: int, hidden: Tensor, feed_forward: FeedForward) -> Tensor:
        if (place := self._places.get(number)) is None:
            return feed_forward(hidden)
        update, added = alongside(hidden, feed_forward, lambda states: self._slow_paths(place, states))
        return update if added is None else update.add_(added)

    def _slow_paths(self, place: int, hidden: Tensor) -> Tensor | None:
        layer, inputs, logits, states = self._layers[place], self._inputs, self._biases[place], hidden.float()
        length = torch.linalg.vector_norm(states, dim=-1, keepdim=True).hypot_(self._least_length)
        layer.project(states / length, out=self._projected)
        if self._asks_controllers:
            logits = self._controllers.logits(place, layer, inputs[0], logits)
        self._routes.append(routes := logits.argmax(-1))
        self._noisy_logits.append(logits)

        taken, added = routes.tolist() if self._may_wait else list(Route), None
        if self._perceives and Route.PERCEPTION in taken:
            seen = self._look(place, inputs[1].to(self._images.dtype), _SCALE).float()
            added = layer.perception_out(seen).mul_(self._gates[Route.PERCEPTION].index_select(0, routes))
        if self._reasons:
            self._reasoning.remember(place, layer, inputs[-1])
            if Route.REASONING in taken:
                output = self._reasoning.reason(place, layer, inputs[-1])
                gate = self._gates[Route.REASONING].index_select(0, routes)
                added = output.mul_(gate) if added is None else added.addcmul_(output, gate)
        return None if added is None else added.to(hidden.dtype)

    def chosen(self) -> tuple[Tensor, Tensor]:
        """The last step's routes [rows, layers], and the log-probability of each."""
        routes, logits = torch.stack(self._routes, 1), torch.stack(self._noisy_logits, 1) - self._noise
        return routes, logits.log_softmax(-1).gather(-1, routes[..., None])[..., 0]
