"""One pass over given responses, with gradients: the training counterpart of the decode loop."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..core.iterables import distinct_by
from ..core.records import Route
from .backbone.attention import Packing
from .backbone.kv_cache import PrefixCache, PrefixTree
from .backbone.model import Backbone
from .backbone.prefill import Context, embed_prompts
from .backbone.tokenizer import PromptTokens
from .gpr.modules import GPRModules, RouteChoice, Router
from .policy import token_log_probs, uncertainty_of
from .stock_scoring import own_logits

# Logits for a whole batch would not fit: 8,192 tokens of Qwen's vocabulary are 5 GB a copy.
LOGITS_AT_ONCE = 80_000_000


@dataclass(frozen=True)
class Scores:
    """Packed: the tokens of the first response, then of the second, and so on."""

    log_probs: Tensor  # [tokens]
    routes: Tensor  # [tokens, layers]. With the slow paths off, there are no layers.
    route_distributions: Tensor  # [tokens, layers, 3] log-probabilities
    states: Tensor | None  # [tokens, hidden] what each token was predicted from, without gradients

    @property
    def route_log_probs(self) -> Tensor:
        return self.route_distributions.gather(-1, self.routes[..., None])[..., 0]

    def by_response(self, lengths: list[int]) -> list["Scores"]:
        """Without gradients or states, and so small enough to keep for a whole step."""
        parts = (each.detach().split(lengths) for each in (self.log_probs, self.routes, self.route_distributions))
        return [Scores(log_probs, routes, shares, None) for log_probs, routes, shares in zip(*parts, strict=True)]

    @staticmethod
    def packed(responses: Sequence["Scores"]) -> "Scores":
        return Scores(
            torch.cat([each.log_probs for each in responses]),
            torch.cat([each.routes for each in responses]),
            torch.cat([each.route_distributions for each in responses]),
            None,
        )


class Reference(NamedTuple):
    """Another model's `states` for the same tokens. Where `applies`, its whole distribution stands for the token."""

    states: Tensor  # [tokens, hidden]
    applies: Tensor  # [tokens]

    @staticmethod
    def at(applies: Tensor, states: Tensor) -> "Reference":
        """From the states of only those tokens that it applies to."""
        return Reference(states.new_zeros(len(applies), states.shape[-1]).index_put_((applies,), states), applies)


def previous_step(values: Tensor, lengths: Sequence[int]) -> Tensor:
    """Shift packed per-token values by one within each response; a response's first token gets 0."""
    return torch.cat([torch.cat([row.new_zeros(1), row[:-1]]) for row in values.split(list(lengths))])


@dataclass(frozen=True)
class Scorer:
    """A model's weights, for passes over given responses. `recompute` is gradient checkpointing."""

    backbone: Backbone
    gpr: GPRModules | None
    recompute: bool = False

    @property
    def _chunk(self) -> int:
        return max(1, LOGITS_AT_ONCE // self.backbone.vocabulary_size)

    def score(
        self,
        contexts: Sequence[Context],
        responses: Sequence[Sequence[int]],
        choice: RouteChoice | None = None,
        temperature: float = 1.0,
        reference: Reference | None = None,
    ) -> Scores:
        """With no `choice` of routes, the slow paths are off.

        Where a `reference` applies, a token's log-probability is replaced by minus the KL from the reference.
        """
        hidden, router = self._run(contexts, responses, choice)
        targets = torch.tensor([token for response in responses for token in response], device=hidden.device)

        def read_out(states: Tensor, wanted: Tensor, *other: Tensor) -> Tensor:
            own = token_log_probs(self.backbone.logits(states), temperature)
            chosen = own.gather(-1, wanted[:, None])[:, 0]
            if not other:
                return chosen
            theirs = token_log_probs(self.backbone.logits(other[0]), temperature)
            return torch.where(other[1], (theirs.exp() * (own - theirs)).sum(-1), chosen)

        parts, chunk = (hidden, targets, *(reference or ())), max(1, self._chunk // (2 if reference else 1))
        if len(targets) <= chunk:
            log_probs = read_out(*parts)
        else:
            chunks = zip(*(part.split(chunk) for part in parts), strict=True)
            log_probs = torch.cat([checkpoint(read_out, *each, use_reentrant=False) for each in chunks])
        if router is None:
            no_layers = log_probs.new_zeros(len(targets), 0, len(Route))
            return Scores(log_probs, no_layers[..., 0].long(), no_layers, hidden.detach())
        return Scores(log_probs, *router.finish(), hidden.detach())

    @torch.no_grad()
    def states(self, contexts: Sequence[Context], responses: Sequence[Sequence[int]]) -> Tensor:
        """[tokens, hidden] what each token is predicted from, with the slow paths off."""
        return self._run(contexts, responses, None)[0]

    @torch.no_grad()
    def estimate_uncertainty(
        self, contexts: Sequence[Context], responses: Sequence[Sequence[int]], noise: Tensor | None
    ) -> Tensor:
        """[tokens] for responses that the model did not write. Each step's uncertainty depends on the step
        before, through the routes; one pass that takes those as 0 comes close."""
        unknown = torch.zeros(sum(map(len, responses)), device=self.backbone.device)
        hidden, _ = self._run(contexts, responses, RouteChoice(unknown, noise))
        chunks = hidden.split(self._chunk)
        return torch.cat([uncertainty_of(token_log_probs(self.backbone.logits(chunk), 1)) for chunk in chunks])

    def _run(
        self, contexts: Sequence[Context], responses: Sequence[Sequence[int]], choice: RouteChoice | None
    ) -> tuple[Tensor, Router | None]:
        backbone, device = self.backbone, self.backbone.device
        recompute = self.recompute and torch.is_grad_enabled()
        if backbone.is_stock:
            rows = zip(contexts, responses, strict=True)
            return torch.cat([own_logits(backbone, context.prompt, each, recompute) for context, each in rows]), None
        inputs: list[int] = []
        places: list[int] = []
        for context, response in zip(contexts, responses, strict=True):
            inputs += [context.last_token, *response[:-1]]
            places += range(context.last_position, context.last_position + len(response))
        hidden = backbone.embed(torch.tensor(inputs, device=device))
        positions = torch.tensor(places, device=device).expand(3, -1)
        packing = Packing([len(response) for response in responses], device)
        router = None if self.gpr is None or choice is None else Router(self.gpr, contexts, packing, choice)
        distinct, numbers = distinct_by(contexts, id)
        prompt_of_row = torch.tensor(numbers, device=device)
        if all(
            context.segments for context in distinct
        ):  # Each prompt's keys and values are constants, so only responses are run.
            cache = PrefixCache(
                backbone.cache_shape, packing, [context.segments for context in distinct], prompt_of_row
            )
            return backbone.run_layers(hidden, positions, cache, router, (), recompute), router

        # Each prompt is cut after its last image, so that questions about one image share that part.
        prompts = [context.prompt for context in distinct]
        heads, head_of_prompt = distinct_by(prompts, _head)
        levels = [[(each, 0, each.images_end) for each in heads], [(p, p.images_end, len(p.ids) - 1) for p in prompts]]
        parents = [[0] * len(heads), head_of_prompt]
        if not any(each.images for each in prompts):
            levels, parents = levels[1:], [[0] * len(prompts)]
        tree = [
            (Packing([end - start for _, start, end in level], device), torch.tensor(rows, device=device))
            for level, rows in zip(levels, parents, strict=True)
        ]
        before, early, deep = embed_prompts(backbone, [stretch for level in levels for stretch in level])
        output = backbone.run_layers(
            torch.cat([before, hidden]),
            torch.cat([early, positions], -1),
            PrefixTree(backbone.cache_shape, [*tree, (packing, prompt_of_row)], [each.image_spans for each in heads]),
            router,
            [torch.cat([level, torch.zeros_like(hidden)]) for level in deep],
            recompute,
        )
        return output[len(before) :], router


def _head(prompt: PromptTokens) -> tuple[int, ...]:
    """Equal for prompts that are the same up to the end of their images."""
    return *prompt.ids[: prompt.images_end], *(id(features) for _, features in prompt.images)
