"""The rows that are on the device, and the step that gives each its next token."""

import weakref
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ...core.records import Route
from ..backbone.paged_cache import PagedCache
from ..backbone.step_memory import StepMemory
from ..gpr.decode_step import DecodeStep
from ..policy import Policy
from .frozen import frozen
from .requests import Row
from .sampler import Sampler
from .schedule import Step, StepSchedule


class Batch:
    """Rows join and leave between runs of steps. A step changes tensors in place, and reads none back to the host."""

    def __init__(self, policy: Policy, most_rows: int, schedule: StepSchedule) -> None:
        backbone, gpr = policy.backbone, policy.gpr
        self._backbone, self._schedule = frozen(backbone), schedule
        self.memory = memory = StepMemory(backbone.device, most_rows, stable=schedule.replayed is not None)
        self.cache = PagedCache(backbone.cache_shape, schedule.page_tokens, memory)
        self._sampler = Sampler(backbone.vocabulary_size, memory, schedule.check_every)
        self._slow_paths = DecodeStep(gpr, backbone, schedule.page_tokens, memory, policy.route_shares) if gpr else None
        self._gpr_layers = len(gpr.layers) if gpr else 0
        self._draws_routes = gpr is not None and (policy.sample_routes or policy.route_shares is not None)
        self._rows: list[Row] = []
        self._recorded: Step | None = None

    @torch.inference_mode()
    def run(self, rows: Sequence[Row]) -> None:
        """Take these rows, and no others, one check further."""
        device = self._backbone.device
        with torch.cuda.device(device if device.type == "cuda" else -1):  # Streams and graphs use the current GPU.
            self._run(rows)

    def _run(self, rows: Sequence[Row]) -> None:
        before = self._rows  # Pages are named by their contexts' ids, which must not be reused just yet.
        self._rows = self._seated(before, rows)
        self._arrange()
        if self._schedule.replayed is not None and self.memory.changed:
            step = partial(Batch._step, weakref.proxy(self))  # A cycle would hold the cache until it is collected.
            self._recorded, self.memory.changed = self._schedule.replayed(step), False
        steps = min(self._schedule.check_every, max(row.request.max_new_tokens - row.decoded for row in rows))
        for _ in range(steps):
            (self._recorded or self._step)()
        self._collect(steps)

    def _seated(self, before: Sequence[Row], rows: Sequence[Row]) -> list[Row]:
        """New rows take the slots of those that left, and the last rows fill any that remain."""
        staying, joining = {row for row in rows if row.decoded}, [row for row in reversed(rows) if not row.decoded]
        last = (slot for slot in range(len(rows), len(before)) if before[slot] in staying)
        seated = []
        for slot in range(len(rows)):
            if slot < len(before) and before[slot] in staying:
                seated.append(before[slot])
            elif joining:
                seated.append(joining.pop())
            else:
                self.memory.move_row(source := next(last), slot)
                seated.append(before[source])
        return seated

    def _arrange(self) -> None:
        memory, rows, steps = self.memory, self._rows, self._schedule.check_every
        contexts = [row.request.context for row in rows]
        joining = [slot for slot, row in enumerate(rows) if not row.decoded]
        memory.seat(len(rows))
        self.cache.arrange(rows, contexts, [row.decoded + steps for row in rows], joining)
        self._sampler.arrange(rows)
        last = [row.tokens[row.decoded - 1] if row.decoded else row.request.context.last_token for row in rows]
        known = [(row.tokens[row.decoded : row.decoded + steps] + [-1] * steps)[:steps] for row in rows]
        self._last_tokens = memory.put_rows("last tokens", last, np.int64)
        self._known = memory.put_rows("known tokens", known, np.int64)
        self._decoded = memory.put_rows("decoded", [row.decoded for row in rows], np.int64)
        self._first_positions = memory.put_rows("first positions", [each.last_position for each in contexts], np.int64)
        self._step_number = memory.put("step", np.zeros(1, np.int64))
        self._tokens = memory.row_state("tokens", steps, dtype=torch.long)
        if self._slow_paths is not None:
            self._slow_paths.arrange(contexts, joining)
            self._traces = memory.row_state("traces", steps, 2 + 2 * self._gpr_layers)
            uncertainty = [row.traces[-1][-1, 1] if row.traces else 0 for row in rows]
            self._uncertainty = memory.put_rows("uncertainty", uncertainty, np.float32)
        if self._draws_routes:  # The values of `route_noise`, a few at a time.
            noise = [row.route_draws.gumbel(size=(steps, self._gpr_layers, len(Route))) for row in rows]
            self._noise = memory.put_rows("route noise", noise, np.float32)

    def _step(self) -> None:
        backbone, slow_paths, step = self._backbone, self._slow_paths, self._step_number
        self.cache.begin(self._decoded)
        if slow_paths is not None:
            noise = self._noise.index_select(1, step)[:, 0] if self._draws_routes else None
            slow_paths.begin(self._decoded, self._uncertainty, noise, self._schedule.may_wait)
        positions = (self._first_positions + self._decoded).expand(3, -1)
        hidden = backbone.run_layers(backbone.embed(self._last_tokens), positions, self.cache, slow_paths)
        logits = backbone.logits(hidden)
        tokens, probabilities = self._sampler.choose(logits, step, self._known.index_select(1, step)[:, 0])
        self._tokens.index_copy_(1, step, tokens[:, None])
        if slow_paths is not None:
            own = logits.softmax(-1) if probabilities is None or self._sampler.alters else probabilities
            log_probs = (own if probabilities is None else probabilities).gather(1, tokens[:, None]).log()
            self._uncertainty.copy_(_uncertainty(logits, own))
            trace = torch.cat([log_probs, self._uncertainty[:, None], *slow_paths.chosen()], 1)
            self._traces.index_copy_(1, step, trace[:, None])
        self._last_tokens.copy_(tokens)
        self._decoded.add_(1)
        step.add_(1)

    def _collect(self, steps: int) -> None:
        stop_tokens, written = self._backbone.stop_tokens, self._tokens.tolist()
        traces = None if self._slow_paths is None else self._traces.cpu().numpy()
        for slot, row in enumerate(self._rows):
            tokens = written[slot][: min(steps, row.request.max_new_tokens - row.decoded)]
            count = next((place + 1 for place, token in enumerate(tokens) if token in stop_tokens), len(tokens))
            row.tokens[row.decoded : row.decoded + count] = tokens[:count]
            row.decoded, row.stopped = row.decoded + count, tokens[count - 1] in stop_tokens
            if traces is not None:
                row.traces.append(traces[slot, :count].copy())


def _uncertainty(logits: Tensor, probabilities: Tensor) -> Tensor:
    """`uncertainty_of`, without making log-probabilities of the whole vocabulary. It overwrites `probabilities`."""
    log_sum = logits.amax(-1) - probabilities.amax(-1).log()
    return -(probabilities.mul_(logits).sum(-1) - log_sum).clamp(max=0).expm1()
