"""One pass over given responses, with gradients: the training counterpart of the decode loop."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .backbone import Backbone
from .contexts import Context
from .gpr import GPRModules
from .kv_cache import FixedPast
from .packing import Packing
from .policy import token_log_probs, uncertainty_of
from .routing import RouteChoice, Router

# Logits for a whole batch would not fit: 8,192 tokens of Qwen's vocabulary are 5 GB a copy.
LOGIT_CHUNK_TOKENS = 1024


@dataclass(frozen=True)
class Scores:
    """Packed: the tokens of the first response, then of the second, and so on."""

    log_probs: Tensor  # [tokens]
    routes: Tensor  # [tokens, layers]
    route_distributions: Tensor  # [tokens, layers, 3] log-probabilities

    @property
    def route_log_probs(self) -> Tensor:
        return self.route_distributions.gather(-1, self.routes[..., None])[..., 0]

    def detached(self) -> "Scores":
        return Scores(self.log_probs.detach(), self.routes, self.route_distributions.detach())


def previous_step(values: Tensor, lengths: Sequence[int]) -> Tensor:
    """Shift packed per-token values by one within each response; a response's first token gets 0."""
    return torch.cat([torch.cat([row.new_zeros(1), row[:-1]]) for row in values.split(list(lengths))])


def score(
    backbone: Backbone,
    gpr: GPRModules,
    contexts: Sequence[Context],
    responses: Sequence[Sequence[int]],
    choice: RouteChoice,
    temperature: float = 1.0,
) -> Scores:
    hidden, router = _run(backbone, gpr, contexts, responses, choice)
    targets = torch.tensor([token for response in responses for token in response], device=backbone.device)

    def read_out(states: Tensor, wanted: Tensor) -> Tensor:
        return token_log_probs(backbone.logits(states), temperature).gather(-1, wanted[:, None])[:, 0]

    if len(targets) <= LOGIT_CHUNK_TOKENS:
        log_probs = read_out(hidden, targets)
    else:
        chunks = zip(hidden.split(LOGIT_CHUNK_TOKENS), targets.split(LOGIT_CHUNK_TOKENS), strict=True)
        log_probs = torch.cat([checkpoint(read_out, *chunk, use_reentrant=False) for chunk in chunks])
    return Scores(log_probs, router.routes(), router.log_probs())


@torch.no_grad()
def estimate_uncertainty(
    backbone: Backbone,
    gpr: GPRModules,
    contexts: Sequence[Context],
    responses: Sequence[Sequence[int]],
    noise: Tensor | None,
) -> Tensor:
    """[tokens] for responses that the model did not write. Each step's uncertainty depends on the step
    before, through the routes; one pass that takes those as 0 comes close."""
    unknown = torch.zeros(sum(map(len, responses)), device=backbone.device)
    hidden, _ = _run(backbone, gpr, contexts, responses, RouteChoice(unknown, noise))
    return torch.cat([uncertainty_of(backbone.logits(chunk)) for chunk in hidden.split(LOGIT_CHUNK_TOKENS)])


def _run(
    backbone: Backbone,
    gpr: GPRModules,
    contexts: Sequence[Context],
    responses: Sequence[Sequence[int]],
    choice: RouteChoice,
) -> tuple[Tensor, Router]:
    """Only response tokens are run: each prompt's keys and values are constants."""
    inputs: list[int] = []
    positions: list[int] = []
    for context, response in zip(contexts, responses, strict=True):
        inputs += [context.last_token, *response[:-1]]
        positions += range(context.last_position, context.last_position + len(response))
    device = backbone.device
    packing = Packing([len(response) for response in responses], device)
    router = Router(gpr, contexts, device)
    router.begin(packing, choice)
    hidden = backbone.run_layers(
        backbone.embed(torch.tensor(inputs, device=device)),
        torch.tensor(positions, device=device).expand(3, -1),
        packing,
        FixedPast(backbone, [context.segments for context in contexts]),
        router,
    )
    return hidden, router
