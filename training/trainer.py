"""The weights being trained, the rows that they are trained on, and the one way that they are updated."""

import copy
import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from ..core.errors import GproError, RowError
from ..core.hashing import derive_seed
from ..core.records import Message, Question, Route
from ..core.settings import AskSettings
from ..data.curriculum_folder import Example
from ..models.backbone.layers import fork, tuned_weights, with_lora
from ..models.backbone.prefill import Context
from ..models.checkpoint import DECODER_FILE, WEIGHTS_FILE, GPRShape
from ..models.gpr.modules import GPRModules, RouteChoice
from ..models.policy import Policy
from ..models.scoring import Scorer
from ..models.weights import save_weights
from ..prompts.templates import student_message
from .config import TrainConfig, with_defaults_for
from .distributed import ProcessGroup, is_sharded, own_part, sharded_copy, whole
from .sizing import PROMPT_DISCOUNT, fit_to_device, footprint

log = logging.getLogger(__name__)

T = TypeVar("T")

WARM_UP_SHARE = 0.05

Metrics = dict[str, float]


class Response(Protocol):
    """It names its question and holds no context: a step's prompts would not all fit in memory."""

    @property
    def question(self) -> Question: ...
    @property
    def prompt_length(self) -> int: ...
    @property
    def tokens(self) -> list[int]: ...


R = TypeVar("R", bound=Response)


def steps_for(epochs: float, rows: int, batch_size: int) -> int:
    return math.ceil(epochs * rows / batch_size)


@lru_cache(maxsize=2)
def _epoch_order(rows: int, seed: int, epoch: int) -> list[int]:
    return list(np.random.default_rng(derive_seed(seed, epoch)).permutation(rows).tolist())


def batch_at(step: int, rows: int, batch_size: int, seed: int | None) -> list[int]:
    """Row numbers from an endless series of epochs: each shuffled anew, or with no seed in the rows' own order."""
    places = range(step * batch_size, (step + 1) * batch_size)
    if seed is None:
        return [place % rows for place in places]
    return [_epoch_order(rows, seed, place // rows)[place % rows] for place in places]


def learning_rate_scale(step: int, steps: int) -> float:
    """A short linear rise, then cosine decay."""
    rise = max(1, round(WARM_UP_SHARE * steps))
    return min(1.0, (step + 1) / rise) * 0.5 * (1 + math.cos(math.pi * step / steps))


class Diverged(GproError):
    """Going on would only make the weights worse."""


class Trainer:
    """`acting` decodes and scores without gradients; `learning` gets the gradients.

    They differ only under `--tune full`, where `learning` is sharded. Every pass of that is a collective, and
    processes decode for different numbers of steps, so each keeps a whole copy to act with.
    """

    def __init__(
        self,
        start: Policy,
        examples: Sequence[Example],
        ask: AskSettings,
        config: TrainConfig,
        processes: ProcessGroup,
        shuffle: bool = True,
    ) -> None:
        self.examples, self.ask, self.processes, self._shuffle = examples, ask, processes, shuffle
        self.skipped: Counter[str] = Counter()
        config = with_defaults_for(config, len(examples), start.backbone.hidden_size)
        if "calibration" in config.without:
            config = config.changed(reward={"calibration_weight": 0})
        backbone, stack = start.backbone, start.backbone.stack
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(config.seed)
            shape = GPRShape.for_decoder(backbone.hidden_size, backbone.layer_count)
            self.gpr = start.gpr or GPRModules(shape.model_copy(update={"paths": config.paths})).to(backbone.device)
            if config.tune == "lora" and not tuned_weights(stack, "lora"):
                stack = with_lora(stack, config.lora_rank)
        self.acting = self.learning = backbone.with_stack(stack, in_training=config.tune != "gpr")
        if config.tune == "full":
            self.learning = backbone.with_stack(sharded_copy(backbone), in_training=True)
        self.decoder_weights = tuned_weights(self.learning.stack, config.tune)
        for weight in self.decoder_weights.values():
            weight.requires_grad_()
        self._idle = Context(start.reader.tokenizer.prompt(Message("."), {}), ())

        tuned = sum(weight.numel() for weight in self.decoder_weights.values())
        needs = footprint(self.acting, self.gpr, tuned, ask, config, processes.size)
        self.config = fit_to_device(config, replace(needs, resident=needs.resident + start.reader.feature_cache_bytes))
        start.reader.forget_prompts()
        # Unbatched, so that a resumed run, whose cache is empty, computes the very same numbers.
        cache_bytes = round((self.config.runtime.prompt_cache_gb or 0) * 1e9)
        self.reader = start.reader.fork(self.acting, cache_bytes=cache_bytes, batched=False)

    def weights(self) -> dict[str, nn.Parameter]:
        return dict(self.gpr.named_parameters()) | {f"decoder.{n}": w for n, w in self.decoder_weights.items()}

    def frozen_copy(self) -> Scorer:
        stack = (copy.deepcopy if self.config.tune == "full" else fork)(self.acting.stack)
        backbone = self.acting.with_stack(stack.requires_grad_(False), in_training=self.acting.in_training)
        return Scorer(backbone, copy.deepcopy(self.gpr).requires_grad_(False))

    def update(self, optimizer: torch.optim.Optimizer, batches: Sequence[T], loss_of: Callable[[T], Tensor]) -> float:
        """One step on the sum of all processes' losses. Returns the gradient's norm before clipping."""
        losses = torch.zeros(1, device=self.acting.device)
        passes = max(self.processes.gather(len(batches))) if self.config.tune == "full" else len(batches)
        for number in range(passes):
            loss = loss_of(batches[number]) if number < len(batches) else self._idle_loss()
            loss.backward()
            losses += loss.detach()

        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        # A process with no rows has no gradients, and must still join the sum.
        for weight in weights:
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
        replicated = [weight.grad for weight in weights if not is_sharded(weight)]
        parts = [own_part(weight.grad) for weight in weights if is_sharded(weight)]
        square_of_parts = _square_norm(parts, losses)
        self.processes.all_reduce([*replicated, square_of_parts, losses])
        norm = (_square_norm(replicated, losses) + square_of_parts).sqrt()
        if not (norm + losses).isfinite():
            raise Diverged("the loss or its gradient is not finite. Lower the learning rates in --config")
        torch._foreach_mul_(replicated + parts, (self.config.max_gradient_norm / (norm[0] + 1e-6)).clamp(max=1))
        optimizer.step()
        optimizer.zero_grad()
        self.publish()
        return float(norm)

    @torch.no_grad()
    def publish(self) -> None:
        """Bring `acting` up to date."""
        if self.config.tune == "full":
            for name, weight in self.acting.stack.named_parameters():
                weight.copy_(whole(self.decoder_weights[name].to(weight.dtype)))

    def export(self, folder: Path) -> None:
        """Write a checkpoint's weights files."""
        save_weights(folder / WEIGHTS_FILE, dict(self.gpr.named_parameters()))
        if tuned := tuned_weights(self.acting.stack, self.config.tune):
            save_weights(folder / DECODER_FILE, tuned)

    def _idle_loss(self) -> Tensor:
        """A pass that teaches nothing, to keep in step with processes that have more micro-batches."""
        choice = RouteChoice(torch.zeros(1, device=self.acting.device))
        scores = Scorer(self.learning, self.gpr).score([self._idle], [[self.acting.end_token]], choice)
        return 0 * scores.log_probs.sum()

    @property
    def scorer(self) -> Scorer:
        return Scorer(self.acting, self.gpr)

    @property
    def training_scorer(self) -> Scorer:
        return Scorer(self.learning, self.gpr, bool(self.config.runtime.gradient_checkpointing))

    def own_rows(self, step: int, rows: int, batch_size: int, seed: int) -> Sequence[tuple[int, int]]:
        """This process's part of a step's batch: each row's place in the batch, and its number."""
        return self.processes.share(list(enumerate(batch_at(step, rows, batch_size, seed if self._shuffle else None))))

    def read(self, questions: Iterable[Question], *, prefill: bool = True) -> dict[Question, Context]:
        """The questions that can be asked, each with its context. The rest are counted, never cut short."""
        distinct = list(dict.fromkeys(questions))
        messages = [student_message(self.ask.prompt, question) for question in distinct]
        usable = {}
        for question, context in zip(distinct, self.reader.read(messages, self.ask, prefill=prefill), strict=True):
            if isinstance(context, RowError):
                if not self.skipped[context.reason]:
                    log.warning("Skipping sample %s, and any like it: %s.", question.sample_id, context)
                self.skipped[context.reason] += 1
            else:
                usable[question] = context
        return usable

    def contexts(self, responses: Sequence[Response]) -> list[Context]:
        """For scoring, where a decoder in training runs over the prompts itself."""
        read = self.read((each.question for each in responses), prefill=not self.acting.in_training)
        return [read[each.question] for each in responses]

    def micro_batches(self, responses: Iterable[R]) -> Iterator[list[R]]:
        """In the order given."""
        batch: list[R] = []
        for response in responses:
            if batch and self._tokens([*batch, response]) > (self.config.runtime.micro_batch_tokens or 0):
                yield batch
                batch = []
            batch.append(response)
        if batch:
            yield batch

    def _tokens(self, batch: Sequence[Response]) -> int:
        prompt, response = max(each.prompt_length for each in batch), max(len(each.tokens) for each in batch)
        prompts_run = len({each.question for each in batch}) if self.acting.in_training else 0
        return len(batch) * (response + prompt // PROMPT_DISCOUNT) + prompts_run * prompt


def _square_norm(tensors: Iterable[Tensor], like: Tensor) -> Tensor:
    return torch.nn.utils.get_total_norm(tensors).square().to(like).view(1)


def adamw(*groups: tuple[Iterable[nn.Parameter], float | None]) -> torch.optim.Optimizer:
    """From weights and their learning rates. Empty groups are left out."""
    listed = [{"params": list(weights), "lr": rate} for weights, rate in groups]
    return torch.optim.AdamW([group for group in listed if group["params"]], weight_decay=0, fused=True)


def route_counts(routes: Iterable[Tensor]) -> dict[str, float]:
    counts = sum(
        (each.flatten().bincount(minlength=len(Route)).cpu() for each in routes), torch.zeros(len(Route)).long()
    )
    return {route.name: int(counts[route]) for route in Route}


def route_shares(counts: Mapping[str, float]) -> Metrics:
    total = max(1, sum(counts[route.name] for route in Route))
    return {f"{route.name.lower()}_share": counts[route.name] / total for route in Route}
