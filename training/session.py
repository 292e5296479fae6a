"""What the warm start and PPO both work with."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..core.errors import GproError, RowError
from ..core.records import Route
from ..core.settings import AskSettings
from ..data.curriculum_folder import Lesson
from ..models.contexts import Context, PromptReader
from ..models.gpr import GPRModules
from ..prompts.templates import student_message
from .config import TrainConfig

log = logging.getLogger(__name__)

Metrics = dict[str, float]


@dataclass
class Session:
    reader: PromptReader
    gpr: GPRModules
    lessons: Sequence[Lesson]
    ask: AskSettings
    config: TrainConfig
    skipped: Counter[str] = field(default_factory=Counter)

    def read(self, rows: Sequence[int]) -> list[tuple[int, Context]]:
        """The rows that can be asked, each with its context. The rest are counted, never cut short."""
        messages = [student_message(self.ask.prompt, self.lessons[row].question) for row in rows]
        usable = []
        for row, context in zip(rows, self.reader.read(messages, self.ask), strict=True):
            if isinstance(context, RowError):
                if not self.skipped[context.reason]:
                    log.warning("Skipping curriculum row %d, and any like it: %s.", row, context)
                self.skipped[context.reason] += 1
            else:
                usable.append((row, context))
        return usable

    def update(self, optimizer: torch.optim.Optimizer) -> float:
        """Apply and clear the gradients; return their norm before clipping."""
        norm = torch.nn.utils.clip_grad_norm_(self.gpr.parameters(), self.config.max_gradient_norm)
        if not norm.isfinite():
            raise GproError(
                "The gradient is not finite, so training stopped before applying it. Lower the learning rate "
                "in --config."
            )
        optimizer.step()
        optimizer.zero_grad()
        return float(norm)


def route_share_metrics(routes: Sequence[Tensor]) -> Metrics:
    counts = torch.cat([each.flatten().cpu() for each in routes]).bincount(minlength=len(Route))
    return {f"{route.name.lower()}_share": float(counts[route] / counts.sum()) for route in Route}
