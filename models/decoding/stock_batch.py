"""A stock model's rows, written by its own `generate`. Only the choice of each token is gpro-data's."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList

from ..backbone.model import Backbone
from ..backbone.step_memory import StepMemory
from ..backbone.stock_prompts import image_count, model_inputs
from .requests import Row
from .sampler import Sampler

# `generate` reads all of a batch's prompts and images in one pass, which must fit in memory.
PROMPT_TOKENS = 32_768


class StockBatch:
    """Rows cannot join a call of `generate`, so each call takes some rows from their start to their end."""

    def __init__(self, backbone: Backbone, most_rows: int) -> None:
        self._backbone = backbone
        self.memory = StepMemory(backbone.device, most_rows, stable=False)
        self._sampler = Sampler(backbone.vocabulary_size, self.memory, steps=1)

    @torch.no_grad()
    def run(self, rows: Sequence[Row]) -> None:
        """Finish the oldest row, and with it others that have as many images."""
        backbone, images = self._backbone, image_count(rows[0].request.context.prompt)
        rows = [row for row in rows if image_count(row.request.context.prompt) == images]
        rows = rows[: max(1, PROMPT_TOKENS // max(row.request.context.length for row in rows))]
        self.memory.seat(len(rows))
        model: Any = backbone.stack.model
        model.generate(
            **model_inputs(backbone, [row.request.context.prompt for row in rows]),
            max_new_tokens=max(row.request.max_new_tokens for row in rows),
            eos_token_id=sorted(backbone.stop_tokens),
            logits_processor=LogitsProcessorList([partial(self._choose, rows)]),
        )

    def _choose(self, rows: Sequence[Row], written: Tensor, logits: Tensor) -> Tensor:
        """Logits that leave each row one token: its next, or the end of the turn once it is finished."""
        backbone, device = self._backbone, logits.device
        known = [backbone.end_token if row.finished else [*row.tokens[row.decoded :], -1][0] for row in rows]
        self._sampler.arrange(rows)
        first_step = torch.zeros(1, dtype=torch.long, device=device)
        tokens, _ = self._sampler.choose(backbone.logits(logits), first_step, torch.tensor(known, device=device))
        for row, token in zip(rows, tokens.tolist(), strict=True):
            if not row.finished:
                row.tokens[row.decoded : row.decoded + 1] = [token]
                row.decoded, row.stopped = row.decoded + 1, token in backbone.stop_tokens
        return torch.full_like(logits, -torch.inf).scatter_(1, tokens[:, None], 0)
