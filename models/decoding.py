"""The one decode loop, for mining, rollouts and evaluation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .contexts import Context
from .kv_cache import GrowingPast
from .packing import Packing
from .policy import Policy, tempered, token_log_probs, uncertainty_of
from .routing import RouteChoice, Router, route_noise

# Finished rows leave the batch once they are this share of it.
LEAVING_SHARE = 0.05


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


@torch.no_grad()
def decode(
    policy: Policy,
    contexts: Sequence[Context],
    seeds: Sequence[int],
    *,
    temperature: float,
    max_new_tokens: int,
    greedy: Sequence[bool] = (),
) -> list[Completion]:
    """Continue each context: greedily at temperature 0, else from the whole distribution.

    Rows marked in `greedy` are greedy at any temperature, so both kinds can share a batch. A row's random
    draws come from its own seed, not from its batch mates. The checkpoint's own generation settings (top-k,
    repetition penalty) never apply.
    """
    backbone, gpr, device = policy.backbone, policy.gpr, policy.backbone.device
    past = GrowingPast(backbone, [context.segments for context in contexts], max_new_tokens)
    draws = torch.tensor(np.array([np.random.default_rng([s, 0]).random((max_new_tokens, 2)) for s in seeds])).to(
        device
    )
    router = None if gpr is None else Router(gpr, contexts, device)
    noise = None
    if gpr is not None and policy.sample_routes:
        noise = torch.stack([route_noise(seed, max_new_tokens, len(gpr.layers)) for seed in seeds]).to(device)

    live = torch.arange(len(contexts), device=device)  # Which context each row of the batch continues.
    tokens = torch.tensor([context.last_token for context in contexts], device=device)
    first_positions = torch.tensor([context.last_position for context in contexts], device=device)
    uncertainty = torch.zeros(len(contexts), device=device)
    stopped = torch.zeros(len(contexts), dtype=torch.bool, device=device)
    stop_tokens = torch.tensor(sorted(backbone.stop_tokens), device=device)
    is_greedy = torch.tensor(greedy or [False] * len(contexts), device=device)
    any_sampled, any_greedy = temperature > 0 and not (greedy and all(greedy)), any(greedy)
    record = _Record(len(contexts), max_new_tokens)

    for step in range(max_new_tokens):
        packing = Packing([1] * len(live), device)
        if router is not None:
            router.begin(packing, RouteChoice(uncertainty, None if noise is None else noise[live, step]))
        positions = (first_positions[live] + step).expand(3, -1)
        logits = backbone.logits(backbone.run_layers(backbone.embed(tokens), positions, packing, past, router))
        past.advance()

        tokens = _sample(logits, temperature, draws[live, step]) if any_sampled else logits.argmax(-1)
        if any_sampled and any_greedy:
            tokens[is_greedy[live]] = logits[is_greedy[live]].argmax(-1)
        record.add(live, step, tokens=tokens)
        if router is not None:
            uncertainty, routes = uncertainty_of(logits), router.routes()
            record.add(
                live,
                step,
                log_probs=token_log_probs(logits, temperature).gather(-1, tokens[:, None])[:, 0],
                uncertainty=uncertainty,
                routes=routes,
                route_log_probs=router.log_probs().gather(-1, routes[..., None])[..., 0],
            )

        stopped |= torch.isin(tokens, stop_tokens)
        if (leaving := int(stopped.sum())) == len(live):
            break
        if leaving >= LEAVING_SHARE * len(live):
            rows = torch.tensor(past.drop(stopped.tolist()), device=device)
            live, tokens, uncertainty, stopped = live[rows], tokens[rows], uncertainty[rows], stopped[rows]
            if router is not None:
                router.keep(rows)
    return record.completions(backbone.stop_tokens)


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
    return torch.searchsorted(cumulative, draws * cumulative[:, -1:], right=True)[:, 0]


class _Record:
    """Each step's outputs, filed under the context that they belong to."""

    def __init__(self, rows: int, steps: int) -> None:
        self._shape = (rows, steps)
        self._columns: dict[str, Tensor] = {}

    def add(self, rows: Tensor, step: int, **columns: Tensor) -> None:
        for name, values in columns.items():
            if name not in self._columns:
                self._columns[name] = values.new_zeros(*self._shape, *values.shape[1:])
            self._columns[name][rows, step] = values

    def completions(self, stop_tokens: set[int]) -> list[Completion]:
        columns = {name: values.cpu() for name, values in self._columns.items()}
        completions = []
        for row, tokens in enumerate(columns.pop("tokens").tolist()):
            length = next((index + 1 for index, token in enumerate(tokens) if token in stop_tokens), None)
            trace = Trace(**{name: values[row, :length] for name, values in columns.items()}) if columns else None
            completions.append(Completion(tokens[:length], truncated=length is None, trace=trace))
        return completions
