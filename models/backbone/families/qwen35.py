"""Qwen3.5: Qwen3-VL's vision tower, on a decoder in which three layers of four are Gated DeltaNets."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.models.qwen3_5.modeling_qwen3_5 import l2norm, torch_chunk_gated_delta_rule

from ..attention import Packing
from ..kv_cache import CacheShape
from ..layers import DecoderLayer, DecoderStack, ForwardContext, State, rotate
from .qwen import Qwen3VL


class _Layer(DecoderLayer):
    def norm(self, module: Any, hidden: Tensor) -> Tensor:
        """Its weights are centred on zero."""
        return F.rms_norm(hidden.float(), hidden.shape[-1:], 1 + module.weight.float(), module.eps).to(hidden.dtype)


class _AttentionLayer(_Layer):
    """Each head has a gate on its output, and only the start of it is rotated."""

    def attend(self, normed: Tensor, current: ForwardContext) -> Tensor:
        attention, turned = self.self_attn, current.cos.shape[-1]
        gated_queries, keys, values = self.project(normed)
        queries, gates = gated_queries[:, ::2], gated_queries[:, 1::2]
        queries, keys = (
            torch.cat([rotate(states[..., :turned], current.cos, current.sin), states[..., turned:]], -1)
            for states in (self.norm(attention.q_norm, queries), self.norm(attention.k_norm, keys))
        )
        attended = current.attention(self.number, queries, keys, values, attention.scaling)
        output: Tensor = attention.o_proj(attended * gates.flatten(1).sigmoid())
        return output


class _DeltaNetLayer(_Layer):
    linear_attn: Any

    def attend(self, normed: Tensor, current: ForwardContext) -> Tensor:
        net = self.linear_attn
        inputs = torch.cat([net.in_proj_qkv(normed), net.in_proj_b(normed), net.in_proj_a(normed)], -1)
        recalled = current.attention.recur(self.number, inputs, _DeltaRule(net))
        gated = net.norm(recalled.flatten(0, 1), net.in_proj_z(normed).view(-1, net.head_v_dim))
        output: Tensor = net.out_proj(gated.view(len(normed), -1))
        return output


@dataclass(frozen=True)
class _DeltaRule:
    """A short convolution, and then the gated delta rule. Outputs are [tokens, heads, value size].

    The state is the convolution's last inputs [rows, channels, width - 1], and a memory that maps keys to values
    [rows, heads, key size, value size].
    """

    net: Any

    def scan(self, inputs: Tensor, packing: Packing, state: State) -> tuple[Tensor, State]:
        # Its float32 intermediates are larger than all the rest of the layer's, so the backward pass remakes them.
        scanned: tuple[Tensor, State] = checkpoint(
            self._scan, inputs, packing, *state, use_reentrant=False, preserve_rng_state=False
        )
        return scanned

    def _scan(self, inputs: Tensor, packing: Packing, recent: Tensor, memory: Tensor) -> tuple[Tensor, State]:
        # Padding is all zeros, so it neither writes to the memory nor fades it.
        mixed, strength, log_decay = map(packing.unpack, self._split(inputs))
        seen = torch.cat([recent.to(mixed.dtype), mixed.transpose(1, 2)], -1)
        convolved = F.silu(F.conv1d(seen, self.net.conv1d.weight, groups=self.net.conv_dim))
        outputs, memory = torch_chunk_gated_delta_rule(
            *self._heads(convolved.transpose(1, 2)),
            g=log_decay,
            beta=strength,
            initial_state=memory,
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
        )
        last = torch.tensor(packing.lengths)[:, None, None] + torch.arange(recent.shape[-1])
        return packing.pack(outputs), (seen.gather(-1, last.to(seen.device).expand_as(recent)).float(), memory)

    def step(self, inputs: Tensor, state: State) -> Tensor:
        (recent, memory), (mixed, strength, log_decay) = state, self._split(inputs)
        seen = torch.cat([recent, mixed[..., None].float()], -1)
        recent.copy_(seen[..., 1:])
        queries, keys, values = self._heads(F.silu((seen * self.net.conv1d.weight[:, 0]).sum(-1)))
        queries, keys = l2norm(queries) * self.net.head_k_dim**-0.5, l2norm(keys)
        memory.mul_(log_decay.exp()[..., None, None])
        correction = (values[..., None, :] - keys[..., None, :] @ memory) * strength[..., None, None]
        memory.addcmul_(keys[..., None], correction)
        outputs: Tensor = queries[..., None, :] @ memory
        return outputs[..., 0, :].to(inputs.dtype)

    def _split(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The convolution's inputs, how strongly each head writes, and the log of what it keeps of its memory."""
        net = self.net
        mixed, strength, decay = inputs.split([net.conv_dim, net.num_v_heads, net.num_v_heads], -1)
        return mixed, strength.sigmoid(), -net.A_log.float().exp() * F.softplus(decay.float() + net.dt_bias)

    def _heads(self, convolved: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        net = self.net
        queries, keys, values = convolved.split([net.key_dim, net.key_dim, net.value_dim], -1)
        queries, keys = (
            torch.unflatten(states, -1, (net.num_k_heads, -1)).repeat_interleave(net.num_v_heads // net.num_k_heads, -2)
            for states in (queries, keys)
        )
        return queries, keys, torch.unflatten(values, -1, (net.num_v_heads, -1))


class Qwen35(Qwen3VL):
    end_of_turn = "<|im_end|>"

    def decoder_stack(self) -> DecoderStack:
        return DecoderStack(
            (_DeltaNetLayer if hasattr(layer, "linear_attn") else _AttentionLayer)(layer, number)
            for number, layer in enumerate(self.decoder.layers)
        )

    def cache_shape(self) -> CacheShape:
        keys, states = {}, {}
        for number, layer in enumerate(self.decoder.layers):
            if net := getattr(layer, "linear_attn", None):
                memory = (net.num_v_heads, net.head_k_dim, net.head_v_dim)
                states[number] = (net.conv_dim, net.conv_kernel_size - 1), memory
            else:
                keys[number] = self.key_shape(layer.self_attn)
        return CacheShape(keys, states, self.model.dtype, self.model.device)
