"""Choosing each row's next token by its own settings. Work that no row of the batch asks for is left out."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..backbone.step_memory import StepMemory
from .requests import Row

# Colder than this, dividing by the temperature could overflow, and only the likeliest token is drawn anyway.
_COLDEST = 1e-6


class Sampler:
    def __init__(self, vocabulary_size: int, memory: StepMemory, steps: int) -> None:
        self._vocabulary_size, self._memory, self._steps = vocabulary_size, memory, steps

    def arrange(self, rows: Sequence[Row]) -> None:
        memory, settings = self._memory, [row.request.sampling for row in rows]

        def column(name: str, values: list[float], blank: float) -> Tensor:
            return memory.put(name, np.array(values + [blank] * (memory.slots - len(rows)), np.float32)[:, None])

        self._samples = memory.setting("samples", any(each.temperature for each in settings))
        self._tempers = memory.setting("tempers", any(each.temperature not in (0, 1) for each in settings))
        self._narrows = memory.setting("narrows", any(each.narrows for each in settings))
        self._penalises = memory.setting("penalises", any(each.penalises for each in settings))
        if self._samples:
            self._is_greedy = memory.put_rows("greedy", [not each.temperature for each in settings], np.bool_)
            self._draws = memory.put_rows(
                "draws", [row.token_draws.random((self._steps, 2)) for row in rows], np.float64
            )
        if self._tempers:
            self._temperature = column("temperature", [max(each.temperature or 1, _COLDEST) for each in settings], 1)
        if self._narrows:
            self._top_k = column("top_k", [min(each.top_k or math.inf, 1 << 24) for each in settings], 1)
            # Rounding can take a running sum past 1, which must not narrow a row that did not ask for it.
            self._top_p = column("top_p", [each.top_p if each.top_p < 1 else math.inf for each in settings], 1)
            self._min_p = column("min_p", [each.min_p for each in settings], 0)
        if self._penalises:
            self._presence = column("presence", [each.presence_penalty for each in settings], 0)
            self._frequency = column("frequency", [each.frequency_penalty for each in settings], 0)
            self._repetition = column("repetition", [each.repetition_penalty for each in settings], 1)
            self._counts = memory.row_state("token counts", self._vocabulary_size)
            self._in_prompt = memory.row_state("prompt's tokens", self._vocabulary_size, dtype=torch.bool)
            for slot, row in enumerate(rows):
                if not row.decoded and settings[slot].penalises:
                    self._counts[slot], self._in_prompt[slot] = 0, False
                    self._in_prompt[slot, row.request.context.prompt.ids] = True

    def choose(self, logits: Tensor, step: Tensor, known: Tensor) -> tuple[Tensor, Tensor | None]:
        """Tokens [slots], and the distribution that they came from, if one was needed. `known` tokens, which are
        -1 where there is none, stand."""
        if self._penalises:
            logits = self._penalised(logits)
        tokens, probabilities = likeliest(logits), None
        if self._samples or self._penalises:
            logits = logits / self._temperature if self._tempers else logits
            probabilities = (self._narrowed(logits) if self._narrows else logits).softmax(-1)
            if self._samples:
                drawn = draw(probabilities, self._draws.index_select(1, step)[:, 0])
                tokens = torch.where(self._is_greedy, tokens, drawn)
        tokens = torch.where(known < 0, tokens, known)
        if self._penalises:
            self._counts.scatter_add_(1, tokens[:, None], torch.ones_like(self._presence))
        return tokens, probabilities

    @property
    def alters(self) -> bool:
        """Whether some row's distribution is not the model's own."""
        return bool(self._tempers or self._narrows or self._penalises)

    def _penalised(self, logits: Tensor) -> Tensor:
        written = self._counts > 0
        discouraged = torch.where(logits > 0, logits / self._repetition, logits * self._repetition)
        logits = torch.where(written | self._in_prompt, discouraged, logits)
        return logits - self._frequency * self._counts - self._presence * written

    def _narrowed(self, logits: Tensor) -> Tensor:
        """In transformers' order: top-k, top-p of what is left, and min-p."""
        ordered = logits.sort(-1, descending=True).values
        kept = torch.arange(logits.shape[-1], device=logits.device) < self._top_k
        shares = ordered.masked_fill(~kept, -torch.inf).softmax(-1)
        kept &= (shares.cumsum(-1) - shares < self._top_p) & (shares >= self._min_p * shares[:, :1])
        least = ordered.gather(1, (kept.sum(-1, keepdim=True) - 1).clamp(min=0))
        return logits.masked_fill(logits < least, -torch.inf)


def _blocks(values: Tensor) -> Tensor:
    """The vocabulary in blocks. To pick a block and then a token in it spares a slow pass over all tokens."""
    return values.view(len(values), -1, math.gcd(values.shape[-1], 128))


def _within(blocks: Tensor, block: Tensor) -> Tensor:
    return blocks[torch.arange(len(blocks), device=blocks.device), block]


def likeliest(logits: Tensor) -> Tensor:
    blocks = _blocks(logits)
    block = blocks.amax(-1).argmax(-1)
    return block * blocks.shape[-1] + _within(blocks, block).argmax(-1)


def draw(probabilities: Tensor, draws: Tensor) -> Tensor:
    """Invert each row's cumulative distribution at two uniform `draws` [rows, 2]."""
    blocks = _blocks(probabilities)
    block = _invert(blocks.sum(-1), draws[:, :1])
    return block * blocks.shape[-1] + _invert(_within(blocks, block), draws[:, 1:])


def _invert(weights: Tensor, draws: Tensor) -> Tensor:
    cumulative = weights.cumsum(-1, dtype=torch.float64)
    found = torch.searchsorted(cumulative, draws * cumulative[:, -1:], right=True)[:, 0]
    return found.clamp_(max=weights.shape[-1] - 1)  # Diverged weights must reach the trainer's check, not crash.
