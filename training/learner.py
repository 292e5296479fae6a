"""The weights being trained, and the one way that they are updated."""

import copy
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor, nn

from ..core.errors import GproError
from ..core.records import Message
from ..models.checkpoint_format import DECODER_FILE, WEIGHTS_FILE, GPRShape
from ..models.checkpoints import save_weights
from ..models.contexts import Context
from ..models.gpr import GPRModules
from ..models.layers import fork
from ..models.policy import Policy
from ..models.routing import RouteChoice
from ..models.scoring import Scorer
from ..models.tuning import tuned_weights, with_lora
from .config import TrainConfig
from .sharding import is_sharded, own_part, sharded_copy, whole
from .team import Team

T = TypeVar("T")


class Derailed(GproError):
    """Going on would only make the weights worse."""


class Learner:
    """`acting` decodes and scores without gradients; `learning` gets the gradients.

    They differ only under `--tune full`, where `learning` is sharded. Every pass of that is a collective, and
    processes decode for different numbers of steps, so each keeps a whole copy to act with.
    """

    def __init__(self, start: Policy, config: TrainConfig, team: Team) -> None:
        self._config, self._team = config, team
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

    def weights(self) -> dict[str, nn.Parameter]:
        return dict(self.gpr.named_parameters()) | {f"decoder.{n}": w for n, w in self.decoder_weights.items()}

    def frozen_copy(self) -> Scorer:
        stack = (copy.deepcopy if self._config.tune == "full" else fork)(self.acting.stack)
        backbone = self.acting.with_stack(stack.requires_grad_(False), in_training=self.acting.in_training)
        return Scorer(backbone, copy.deepcopy(self.gpr).requires_grad_(False))

    def update(self, optimizer: torch.optim.Optimizer, batches: Sequence[T], loss_of: Callable[[T], Tensor]) -> float:
        """One step on the sum of all processes' losses. Returns the gradient's norm before clipping."""
        losses = torch.zeros(1, device=self.acting.device)
        passes = max(self._team.gather(len(batches))) if self._config.tune == "full" else len(batches)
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
        self._team.add_up([*replicated, square_of_parts, losses])
        norm = (_square_norm(replicated, losses) + square_of_parts).sqrt()
        if not (norm + losses).isfinite():
            raise Derailed("the loss or its gradient is not finite. Lower the learning rates in --config")
        torch._foreach_mul_(replicated + parts, (self._config.max_gradient_norm / (norm[0] + 1e-6)).clamp(max=1))
        optimizer.step()
        optimizer.zero_grad()
        self.publish()
        return float(norm)

    @torch.no_grad()
    def publish(self) -> None:
        """Bring `acting` up to date."""
        if self._config.tune == "full":
            for name, weight in self.acting.stack.named_parameters():
                weight.copy_(whole(self.decoder_weights[name].to(weight.dtype)))

    def export(self, folder: Path) -> None:
        """Write a checkpoint's weights files."""
        save_weights(folder / WEIGHTS_FILE, dict(self.gpr.named_parameters()))
        if tuned := tuned_weights(self.acting.stack, self._config.tune):
            save_weights(folder / DECODER_FILE, tuned)

    def _idle_loss(self) -> Tensor:
        """A pass that teaches nothing, to keep in step with processes that have more micro-batches."""
        choice = RouteChoice(torch.zeros(1, device=self.acting.device))
        scores = Scorer(self.learning, self.gpr).score([self._idle], [[self.acting.end_token]], choice)
        return 0 * scores.log_probs.sum()


def _square_norm(tensors: Iterable[Tensor], like: Tensor) -> Tensor:
    return torch.nn.utils.get_total_norm(tensors).square().to(like).view(1)


def adamw(*groups: tuple[Iterable[nn.Parameter], float | None]) -> torch.optim.Optimizer:
    """From weights and their learning rates. Empty groups are left out."""
    listed = [{"params": list(weights), "lr": rate} for weights, rate in groups]
    return torch.optim.AdamW([group for group in listed if group["params"]], weight_decay=0, fused=True)
