"""What the decode loop is asked for, and what it gives back."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..backbone.prefill import Context


@dataclass(frozen=True)
class Sampling:
    """Greedy at temperature 0. The checkpoint's own generation settings never apply."""

    temperature: float = 0
    top_k: int = 0  # 0 keeps every token.
    top_p: float = 1
    min_p: float = 0
    # OpenAI's two penalties count the response's tokens. As in transformers, the third also counts the prompt's.
    presence_penalty: float = 0
    frequency_penalty: float = 0
    repetition_penalty: float = 1

    @property
    def narrows(self) -> bool:
        return self.temperature > 0 and (self.top_k, self.top_p, self.min_p) != (0, 1, 0)

    @property
    def penalises(self) -> bool:
        return (self.presence_penalty, self.frequency_penalty, self.repetition_penalty) != (0, 0, 1)


@dataclass(frozen=True)
class Request:
    """Requests that hold the very same context share its keys. Random draws come from the seed alone."""

    context: Context
    seed: int
    max_new_tokens: int
    sampling: Sampling = Sampling()


@dataclass(frozen=True)
class Trace:
    """A GPR model's record of a response, one entry a token: what PPO needs to replay it."""

    log_probs: Tensor  # [tokens]
    uncertainty: Tensor  # [tokens], of the model's own distribution at each token
    routes: Tensor  # [tokens, layers]
    route_log_probs: Tensor  # [tokens, layers], of the routes taken


@dataclass(frozen=True)
class Completion:
    tokens: list[int]  # The stop token included.
    truncated: bool
    trace: Trace | None


class Row:
    """A request on its way through the loop. `tokens` only ever grows, so it can be streamed."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.tokens: list[int] = []
        self.stopped = False
        self.out_of_memory = False  # Even with no other row in the batch.
        self.rewind()

    def rewind(self) -> None:
        """Its cache is lost. It will be decoded again from the start, and held to the tokens that it has."""
        self.decoded = 0
        self.token_draws, self.route_draws = (np.random.default_rng([self.request.seed, use]) for use in (0, 1))
        # Each [tokens, 2 + 2 * layers]: the fields of a Trace, side by side.
        self.traces: list[NDArray[np.float32]] = []

    @property
    def finished(self) -> bool:
        return self.stopped or self.decoded >= self.request.max_new_tokens

    def completion(self) -> Completion:
        """What it has so far, if it is not finished."""
        trace = None
        if self.traces:
            columns = torch.from_numpy(np.concatenate(self.traces))
            routes, route_log_probs = columns[:, 2:].chunk(2, 1)
            trace = Trace(columns[:, 0], columns[:, 1], routes.long(), route_log_probs)
        return Completion(list(self.tokens), truncated=not self.stopped, trace=trace)
