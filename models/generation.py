"""The one decode loop, for mining, rollouts and evaluation."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..core.environment import read_environment
from .backbone.kv_cache import StaticCache
from .backbone.prefill import Context
from .devices import cuda_stream
from .gpr.decode_step import DecodeStep
from .gpr.modules import route_noise
from .policy import Policy, tempered, token_log_probs, uncertainty_of

Step = Callable[[], None]


@dataclass(frozen=True)
class Trace:
    """A GPR model's record of a response, one entry a token: what PPO needs to replay it."""

    log_probs: Tensor  # [tokens]
    uncertainty: Tensor  # [tokens], of the distribution that each token was drawn from
    routes: Tensor  # [tokens, layers]
    route_log_probs: Tensor  # [tokens, layers], of the routes taken


@dataclass(frozen=True)
class Completion:
    tokens: list[int]  # The stop token included.
    truncated: bool
    trace: Trace | None


@dataclass(frozen=True)
class StepSchedule:
    """How the decode loop trades wasted work against waiting for the device and recording again."""

    check_every: int  # Steps between looks at which rows have finished.
    stretch: int  # Steps that share one size of cache.
    leaving_share: float  # Finished rows leave the batch once they are this share of it.
    replayed: Callable[[Step], Step]

    @property
    def may_wait(self) -> bool:
        return self.check_every == 1


def schedule_for(device: torch.device) -> StepSchedule:
    if device.type == "cpu":
        return StepSchedule(check_every=1, stretch=1, leaving_share=0.05, replayed=lambda step: step)
    replayed = _CudaGraph if read_environment().cuda_graphs else lambda step: step
    return StepSchedule(check_every=8, stretch=256, leaving_share=0.5, replayed=replayed)


class _CudaGraph:
    """A step is a thousand small kernels, and Python cannot launch them as fast as they run. As a graph, they are one
    launch. The first call runs the step as usual, which warms up its kernels, and records it for later calls."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> None:
        if self._graph is not None:
            self._graph.replay()
            return
        current, recording = torch.cuda.current_stream(), cuda_stream(torch.cuda.current_device(), "recording")
        recording.wait_stream(current)
        with torch.cuda.stream(recording):
            self._step()
        current.wait_stream(recording)
        graph = torch.cuda.CUDAGraph()
        # Recording runs nothing. Other threads, such as NCCL's, may go on using the device meanwhile.
        with torch.cuda.graph(graph, stream=recording, capture_error_mode="thread_local"):
            self._step()
        self._graph = graph


@torch.no_grad()
def decode(
    policy: Policy,
    contexts: Sequence[Context],
    seeds: Sequence[int],
    *,
    temperature: float,
    max_new_tokens: int,
    greedy: Sequence[bool] = (),
    schedule: StepSchedule | None = None,
) -> list[Completion]:
    """Continue each context: greedily at temperature 0, else from the whole distribution.

    Rows marked in `greedy` are greedy at any temperature, so both kinds can share a batch. A row's random
    draws come from its own seed, not from its batch mates. The checkpoint's own generation settings (top-k,
    repetition penalty) never apply.
    """
    schedule = schedule or schedule_for(policy.backbone.device)
    greedy = [True] * len(contexts) if temperature == 0 else greedy or [False] * len(contexts)
    batch = _Batch(policy, contexts, seeds, greedy, temperature, max_new_tokens, schedule.may_wait)
    done = reach = 0
    while done < max_new_tokens:
        if done == reach:
            reach = min(max_new_tokens, reach + schedule.stretch)
            batch.cache.reach(reach)
            step = schedule.replayed(batch.step)
        for _ in range(min(schedule.check_every, reach - done)):
            step()
            done += 1
        stopped = batch.stopped.tolist()
        if all(stopped):
            break
        if sum(stopped) >= schedule.leaving_share * len(stopped):
            batch.drop(stopped)
            step = schedule.replayed(batch.step)
    return batch.record.completions(policy.backbone.stop_tokens)


class _Batch:
    """The rows still being decoded. A step changes these tensors in place, and reads none back to the host."""

    def __init__(
        self,
        policy: Policy,
        contexts: Sequence[Context],
        seeds: Sequence[int],
        greedy: Sequence[bool],
        temperature: float,
        max_new_tokens: int,
        may_wait: bool,
    ) -> None:
        backbone, gpr, device = policy.backbone, policy.gpr, policy.backbone.device
        self._backbone, self._temperature, self._may_wait = backbone, temperature, may_wait
        self.cache = StaticCache(backbone.cache_shape, [context.segments for context in contexts], max_new_tokens)
        self.record = _Record(len(contexts), max_new_tokens, len(gpr.layers) if gpr else 0, device)
        self._stop_tokens = torch.tensor(sorted(backbone.stop_tokens), device=device)
        self._step = torch.zeros(1, dtype=torch.long, device=device)

        # By context, and then by step.
        self._first_positions = torch.tensor([context.last_position for context in contexts], device=device)
        self._is_greedy = torch.tensor(greedy, device=device) if any(greedy) else None
        self._draws = self._noise = self._stepper = None
        if not all(greedy):
            draws = np.array([np.random.default_rng([seed, 0]).random((max_new_tokens, 2)) for seed in seeds])
            self._draws = torch.from_numpy(draws).to(device)
        if gpr is not None:
            self._stepper = DecodeStep(gpr, contexts, device, backbone.dtype, policy.route_shares)
            if policy.sample_routes or policy.route_shares is not None:
                self._noise = torch.stack([route_noise(s, max_new_tokens, len(gpr.layers)) for s in seeds]).to(device)

        # By row of the batch.
        self._live = torch.arange(len(contexts), device=device)  # Which context each continues.
        self._tokens = torch.tensor([context.last_token for context in contexts], device=device)
        self._uncertainty = torch.zeros(len(contexts), device=device)
        self.stopped = torch.zeros(len(contexts), dtype=torch.bool, device=device)

    def step(self) -> None:
        backbone, stepper, live, step = self._backbone, self._stepper, self._live, self._step
        self.cache.begin(step)
        if stepper is not None:
            noise = None if self._noise is None else self._noise[live, step]
            stepper.begin(step, self._uncertainty, noise, self._may_wait)
        positions = (self._first_positions[live] + step).expand(3, -1)
        logits = backbone.logits(backbone.run_layers(backbone.embed(self._tokens), positions, self.cache, stepper))

        if self._draws is None:
            tokens = logits.argmax(-1)
        else:
            tokens = _sample(logits, self._temperature, self._draws[live, step])
            if self._is_greedy is not None:
                tokens = torch.where(self._is_greedy[live], logits.argmax(-1), tokens)
        self.record.add(live, step, tokens=tokens)
        if stepper is not None:
            log_probs = token_log_probs(logits, 1)
            self._uncertainty.copy_(uncertainty_of(log_probs))
            if self._temperature not in (0, 1):
                log_probs = token_log_probs(logits, self._temperature)
            routes, route_log_probs = stepper.chosen()
            self.record.add(
                live,
                step,
                log_probs=log_probs.gather(-1, tokens[:, None])[:, 0],
                uncertainty=self._uncertainty,
                routes=routes,
                route_log_probs=route_log_probs,
            )
        self._tokens.copy_(tokens)
        self.stopped.logical_or_((tokens[:, None] == self._stop_tokens).any(-1))
        step.add_(1)

    def drop(self, leaving: list[bool]) -> None:
        rows = torch.tensor(self.cache.drop(leaving), device=self._live.device)
        self._live, self._tokens = self._live[rows], self._tokens[rows]
        self._uncertainty, self.stopped = self._uncertainty[rows], self.stopped[rows]
        if self._stepper is not None:
            self._stepper.keep(rows)


def _sample(logits: Tensor, temperature: float, draws: Tensor) -> Tensor:
    """Invert each row's cumulative distribution at two uniform `draws` [rows, 2].

    The first picks a block of the vocabulary and the second a token in it, which spares a slow running
    sum over the whole vocabulary.
    """
    size = math.gcd(logits.shape[-1], 128)
    blocks = tempered(logits, temperature).softmax(-1).view(len(logits), -1, size)
    block = _invert(blocks.sum(-1), draws[:, :1])
    return block * size + _invert(blocks[torch.arange(len(logits), device=logits.device), block], draws[:, 1:])


def _invert(weights: Tensor, draws: Tensor) -> Tensor:
    cumulative = weights.cumsum(-1, dtype=torch.float64)
    found = torch.searchsorted(cumulative, draws * cumulative[:, -1:], right=True)[:, 0]
    return found.clamp_(max=weights.shape[-1] - 1)  # Diverged weights must reach the trainer's check, not crash.


class _Record:
    """Each step's outputs, filed under the context that they belong to."""

    def __init__(self, rows: int, steps: int, gpr_layers: int, device: torch.device) -> None:
        self._columns = {"tokens": torch.zeros(rows, steps, dtype=torch.long, device=device)}
        if gpr_layers:
            self._columns |= {
                "log_probs": torch.zeros(rows, steps, device=device),
                "uncertainty": torch.zeros(rows, steps, device=device),
                "routes": torch.zeros(rows, steps, gpr_layers, dtype=torch.long, device=device),
                "route_log_probs": torch.zeros(rows, steps, gpr_layers, device=device),
            }

    def add(self, rows: Tensor, step: Tensor, **columns: Tensor) -> None:
        for name, values in columns.items():
            self._columns[name].index_put_((rows, step), values)

    def completions(self, stop_tokens: set[int]) -> list[Completion]:
        columns = {name: values.cpu() for name, values in self._columns.items()}
        completions = []
        for row, tokens in enumerate(columns.pop("tokens").tolist()):
            length = next((index + 1 for index, token in enumerate(tokens) if token in stop_tokens), None)
            trace = Trace(**{name: values[row, :length] for name, values in columns.items()}) if columns else None
            completions.append(Completion(tokens[:length], truncated=length is None, trace=trace))
        return completions
