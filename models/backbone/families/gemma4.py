"""Gemma 4: local and global attention layers, each kind with its own head size and rotary embedding.

The small models also give each layer an embedding of its own, and their late layers borrow earlier layers' keys.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from ..kv_cache import CacheShape
from ..layers import DecoderStack, ForwardContext, Layer, rotate
from .family import Family, ImageFeatures, cosines_and_sines

_KINDS = ("sliding_attention", "full_attention")
_MOST_IMAGE_TOKENS = 1120

KeysAndValues = tuple[Tensor, Tensor]


class _Layer(Layer):
    pre_feedforward_layernorm: Any
    post_feedforward_layernorm: Any
    per_layer_input_gate: Any
    per_layer_projection: Any
    post_per_layer_input_norm: Any
    act_fn: Any
    layer_scalar: Tensor

    def __init__(self, stock: Any, number: int, keys_of: int) -> None:
        super().__init__(stock, number)
        self.keys_of, self._epsilon = keys_of, stock.self_attn.config.rms_norm_eps
        self.lends_keys = False
        self.register_buffer("layer_scalar", stock.layer_scalar)

    def forward(
        self, hidden: Tensor, current: ForwardContext, own_embedding: Tensor | None, borrowed: KeysAndValues | None
    ) -> tuple[Tensor, KeysAndValues | None]:
        return current.run(self._run, hidden, current, own_embedding, borrowed)

    def _run(
        self, hidden: Tensor, current: ForwardContext, own_embedding: Tensor | None, borrowed: KeysAndValues | None
    ) -> tuple[Tensor, KeysAndValues | None]:
        attention, normed = self.self_attn, self._norm(self.input_layernorm, hidden)
        queries = self._rotate(self._norm(attention.q_norm, self._heads(attention.q_proj, normed)), current)
        keys, values = borrowed or self._keys_and_values(normed, current)
        attended = attention.o_proj(current.attention(self.keys_of, queries, keys, values, attention.scaling))
        hidden = hidden + self._norm(self.post_attention_layernorm, attended)

        normed = self._norm(self.pre_feedforward_layernorm, hidden)
        hidden = hidden + current.feed_forward(self.number, normed, self._feed_forward)
        if own_embedding is not None:
            gated = self.act_fn(self.per_layer_input_gate(hidden)) * own_embedding
            hidden = hidden + self._norm(self.post_per_layer_input_norm, self.per_layer_projection(gated))
        lent = (keys.clone(), values.clone()) if self.lends_keys else None  # FSDP wants no views among the outputs.
        return hidden * self.layer_scalar.to(hidden.dtype), lent

    def _keys_and_values(self, normed: Tensor, current: ForwardContext) -> KeysAndValues:
        attention = self.self_attn
        keys = self._heads(attention.k_proj, normed)
        values = keys if attention.v_proj is None else self._heads(attention.v_proj, normed)
        return self._rotate(self._norm(attention.k_norm, keys), current), self._norm(attention.v_norm, values)

    def _feed_forward(self, normed: Tensor) -> Tensor:
        """With its norm, so that a slow path adds to the residual stream as it does in other families."""
        return self._norm(self.post_feedforward_layernorm, self.mlp(normed))

    def _heads(self, linear: nn.Module, normed: Tensor) -> Tensor:
        return torch.unflatten(linear(normed), -1, (-1, self.self_attn.head_dim))

    def _rotate(self, states: Tensor, current: ForwardContext) -> Tensor:
        size = states.shape[-1]
        own = slice(size) if self.self_attn.is_sliding else slice(-size, None)
        return rotate(states, current.cos[..., own], current.sin[..., own])

    def _norm(self, module: Any, states: Tensor) -> Tensor:
        return F.rms_norm(states, states.shape[-1:], module.weight if module.with_scale else None, self._epsilon)


class _Stack(DecoderStack):
    def forward(self, hidden: Tensor, current: ForwardContext, side_inputs: Sequence[Tensor]) -> Tensor:
        """`side_inputs` are the layers' own embeddings, if the model has them."""
        layers: list[Any] = list(self.layers)
        lent: dict[int, KeysAndValues | None] = {}
        for number, layer in enumerate(layers):
            own_embedding = side_inputs[number] if side_inputs else None
            hidden, lent[number] = layer(hidden, current, own_embedding, lent.get(layer.keys_of))
        return hidden


class Gemma4(Family):
    image_token = "<|image|>"
    vision_tokens = ("<|image|>", "<|image>", "<image|>", "<|video|>", "<|audio|>", "<|audio>", "<audio|>")
    end_of_turn = "<turn|>"
    # The kinds of layer in which an image's tokens see each other both ways, in the models that do that at all.
    two_way_kinds: tuple[str, ...] = ("sliding_attention",)

    def __init__(self, model: Any, processor: Any) -> None:
        super().__init__(model, processor)
        self._own_embedding_size: int = getattr(self.config, "hidden_size_per_layer_input", 0)
        self.patches_per_token = processor.image_processor.pooling_kernel_size**2

    def vision_encoder(self) -> nn.Module:
        return nn.ModuleDict({name: getattr(self.model.model, name) for name in ("vision_tower", "embed_vision")})

    def encode_trunks(self, images: Sequence[Image.Image]) -> list[ImageFeatures]:
        """Without the processor's padding. Each patch is followed by its column and row."""
        processor, trunks = self.processor.image_processor, []
        side = processor.patch_size * processor.pooling_kernel_size
        for image in images:
            inputs = processor([image], do_resize=False, max_soft_tokens=_MOST_IMAGE_TOKENS, return_tensors="pt")
            places, rows, columns = inputs["image_position_ids"][0], image.height // side, image.width // side
            patches = torch.cat([inputs["pixel_values"][0].float(), places], -1)[places[:, 0] >= 0]
            trunks.append(ImageFeatures(patches.view(rows * columns, -1, patches.shape[-1]), rows, columns))
        return trunks

    def encode_rest(self, encoder: Any, trunks: Sequence[ImageFeatures]) -> list[ImageFeatures]:
        """Each alone: a batch would need padding and a mask."""
        features = []
        for trunk in trunks:
            pixels, places = trunk.tokens.flatten(0, 1)[None].to(self.model.device).tensor_split([-2], -1)
            tokens = self.embed_patches(encoder, pixels.to(self.model.dtype), places.long())
            features.append(ImageFeatures(tokens, trunk.rows, trunk.columns))
        return features

    def embed_patches(self, encoder: Any, pixels: Tensor, places: Tensor) -> Tensor:
        tokens: Tensor = encoder.embed_vision(encoder.vision_tower(pixels, places).last_hidden_state)
        return tokens

    def image_frame(self) -> tuple[list[str], list[str]]:
        return ["<|image>"], ["<image|>"]

    def embed(self, tokens: Tensor) -> Tensor:
        tokens = tokens.masked_fill(tokens == self.model.config.image_token_id, self.config.pad_token_id)
        if not self._own_embedding_size:
            return super().embed(tokens)
        return torch.cat([super().embed(tokens), self.decoder.embed_tokens_per_layer(tokens)], -1)

    def layer_inputs(self, embeddings: Tensor, deep_features: Sequence[Tensor]) -> tuple[Tensor, Sequence[Tensor]]:
        if not self._own_embedding_size:
            return embeddings, ()
        hidden, by_token = embeddings.tensor_split([self.config.hidden_size], -1)
        by_layer = torch.unflatten(by_token, -1, (-1, self._own_embedding_size))
        return hidden, self.decoder.project_per_layer_inputs(hidden, by_layer).unbind(1)

    def logits(self, hidden: Tensor) -> Tensor:
        logits, cap = super().logits(hidden), self.config.final_logit_softcapping
        return logits if cap is None else logits.div_(cap).tanh_() * cap

    def decoder_stack(self) -> DecoderStack:
        layers: list[_Layer] = []
        last_with_keys: dict[str, int] = {}
        for number, layer in enumerate(self.decoder.layers):
            kind = layer.self_attn.layer_type
            if layer.self_attn.is_kv_shared_layer:
                layers[last_with_keys[kind]].lends_keys = True
            else:
                last_with_keys[kind] = number
            layers.append(_Layer(layer, number, last_with_keys[kind]))
        return _Stack(layers)

    def cache_shape(self) -> CacheShape:
        two_way = self.two_way_kinds if self.config.use_bidirectional_attention == "vision" else ()
        keys = {
            number: replace(
                self.key_shape(each), window=each.sliding_window, sees_whole_images=each.layer_type in two_way
            )
            for number, each in enumerate(layer.self_attn for layer in self.decoder.layers)
            if not each.is_kv_shared_layer
        }
        return CacheShape(keys, {}, self.model.dtype, self.model.device)

    def rotary_embedding(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """That of the local layers, and beside it that of the global ones."""
        rotary, places = self.decoder.rotary_emb, positions[0, :, None, None].float()
        parts = (
            cosines_and_sines(
                places * getattr(rotary, f"{kind}_inv_freq").float(), getattr(rotary, f"{kind}_attention_scaling")
            )
            for kind in _KINDS
        )
        cos, sin = (torch.cat(both, -1) for both in zip(*parts, strict=True))
        return cos, sin


class Gemma4Unified(Gemma4):
    """Gemma 4 12B, which has no vision tower: patches are projected straight into the decoder."""

    two_way_kinds = _KINDS

    def vision_encoder(self) -> nn.Module:
        return nn.ModuleDict({"embed_vision": self.model.model.embed_vision})

    def embed_patches(self, encoder: Any, pixels: Tensor, places: Tensor) -> Tensor:
        tokens: Tensor = encoder.embed_vision(pixels, places, return_dict=True).pooler_output[0]
        return tokens
