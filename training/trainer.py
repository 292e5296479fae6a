"""The weights being trained, the rows that they are trained on, and the one way that they are updated."""

import copy
import logging
from collections import ChainMap, Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..core.console import Progress
from ..core.errors import GproError, RowError
from ..core.records import Message, Picture, Question, Route
from ..core.settings import AskSettings
from ..data.curriculum_folder import Example
from ..models.backbone.families import ImageFeatures
from ..models.backbone.image_reader import ImageReader
from ..models.backbone.lora import tuned_weights, vision_adapters, with_lora
from ..models.backbone.model import Backbone
from ..models.backbone.prefill import Context, PromptReader
from ..models.backbone.sharing import fork
from ..models.checkpoint import DECODER_FILE, WEIGHTS_FILE, GPRShape
from ..models.devices import is_out_of_memory
from ..models.gpr.modules import GPRModules
from ..models.policy import Policy
from ..models.scoring import Scorer
from ..models.stock_scoring import check_trainable
from ..models.weights import save_weights
from ..prompts.templates import student_message
from .config import TrainConfig, with_defaults_for
from .distributed import ProcessGroup, is_sharded, own_part, sharded_copy, whole
from .schedule import Sampler
from .sizing import fit_to_device, footprint, longest_row, pass_tokens

log = logging.getLogger(__name__)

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


@dataclass(frozen=True)
class Loss(Generic[R]):
    """One term of an update. `of` gives a micro-batch's part of it, with metrics that add up over micro-batches."""

    responses: Sequence[R]
    of: Callable[[list[R]], tuple[Tensor, Metrics]]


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
        self._skipped: dict[str, str] = {}  # Reasons, by sample id.
        config = with_defaults_for(config, len(examples), start.backbone.hidden_size)
        backbone, tune = start.backbone, config.base_tune
        # Each part is seeded by itself, so that plain LoRA starts from the same adapters as LoRA with GPR modules.
        with seeded(config.seed):
            self.gpr = start.gpr or _new_gpr(backbone, config)
        if tune == "lora":
            with seeded(config.seed):
                backbone = with_lora(backbone, config.lora_rank, vision=bool(config.lora_vision))
        self.acting = backbone
        self.learning = backbone.with_parts(sharded_copy(backbone)) if tune == "full" else backbone
        self.base_weights = tuned_weights(self.learning, tune)
        self._vision_weights = vision_adapters(backbone)

        tuned = sum(weight.numel() for weight in self.base_weights.values())
        needs = footprint(self.acting, self.gpr, tuned, ask, config, processes.size)
        needs = replace(needs, resident=needs.resident + start.reader.images.memory_bytes)
        self.config = fit_to_device(config, needs)
        self._token_limit = self.config.runtime.micro_batch_tokens or 0
        self._longest_row = longest_row(self.config, needs)
        start.reader.forget()
        # With a cache, prompts are read unbatched, so that a resumed run, whose cache is empty, rounds as before.
        cache_bytes = round((self.config.runtime.prompt_cache_gb or 0) * 1e9)
        self.reader = start.reader.fork(self.acting, cache_bytes=cache_bytes, batched=not cache_bytes)
        self.reader.images = copy.copy(self.reader.images)
        self.reader.images.encoded_pixels = 0  # Likewise, images are encoded one at a time.
        self._trunk_reader = self.reader.of_trunks()
        self.train_base(True)
        if self.acting.is_stock:
            readable = (context for each in examples for context in self.read([each.question]).values())
            if first := next(readable, None):
                check_trainable(self.acting, first.prompt)

    def train_base(self, wanted: bool, *, vision: bool = False) -> None:
        """Whether the decoder's adapters or layers get gradients, and whether the vision encoder's adapters do.

        While the former do not, prompts need no backward pass. While the latter do not, image features can be cached.
        """
        self.trains_base = wanted and bool(self.base_weights)
        self.trains_vision = vision and bool(self._vision_weights)
        if not self.trains_vision:
            self._trunk_reader.images.forget()  # The features need their room.
        if self.config.base_tune == "lora":
            for name, weight in self.base_weights.items():
                weight.requires_grad_(vision if name in self._vision_weights else wanted)

    @property
    def decoder_weights(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.base_weights.items() if name not in self._vision_weights}

    def weights(self, *, base: bool = True, gpr: bool = True) -> dict[str, nn.Parameter]:
        weights = dict(self.gpr.named_parameters()) if gpr and self.gpr else {}
        return weights | {f"decoder.{name}": weight for name, weight in self.base_weights.items() if base}

    def frozen_copy(self) -> Scorer:
        stack = (copy.deepcopy if self.config.tune == "full" else fork)(self.acting.stack)
        vision = fork(self.acting.vision, self._vision_weights.values()) if self._vision_weights else self.acting.vision
        gpr = self.gpr and copy.deepcopy(self.gpr).requires_grad_(False)
        return Scorer(self.acting.with_parts(stack.requires_grad_(False), vision), gpr)

    def update(self, optimizer: torch.optim.Optimizer, *terms: Loss[Any]) -> Metrics:
        """One step on the sum of all processes' losses. Returns their metrics, and the gradient's unclipped norm."""
        while (accumulated := self._accumulate(terms)) is None:
            optimizer.zero_grad()  # A backward pass that failed has added to some gradients and not to others.
        losses, metrics = accumulated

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
        return {**self.processes.total(metrics), "gradient_norm": float(norm)}

    def _accumulate(self, terms: Sequence[Loss[Any]]) -> tuple[Tensor, Counter[str]] | None:
        """Add up the gradients. Returns None if memory ran out, and smaller micro-batches should be tried."""
        losses, metrics = torch.zeros(1, device=self.acting.device), Counter[str]()
        batches = [(term, batch) for term in terms for batch in self.micro_batches(term.responses)]
        idle_passes = max(self.processes.gather(len(batches))) - len(batches) if self._is_sharded else 0
        for term, batch in batches:
            try:
                loss, measured = term.of(batch)
                loss.backward()
            except (RuntimeError, MemoryError) as error:
                is_smallest = len(batch) == 1 and self.training_scorer(batch).recompute
                # The other processes of a sharded model are waiting inside this very pass.
                if not is_out_of_memory(error) or is_smallest or self._is_sharded:
                    raise
                self._token_limit = self._tokens(batch) // 2
                log.info(
                    "Out of memory, so the update starts again with micro-batches of %d tokens.", self._token_limit
                )
                return None
            losses += loss.detach()
            metrics.update(measured)
        for _ in range(idle_passes):
            self._idle_loss().backward()
        return losses, metrics

    @torch.no_grad()
    def publish(self) -> None:
        """Bring `acting`, and what was read with it, up to date."""
        if self.trains_base:
            self.reader.forget()
        if self.trains_vision:
            self.reader.images.forget()
        if self._is_sharded:
            for name, weight in self.acting.stack.named_parameters():
                weight.copy_(whole(self.base_weights[name].to(weight.dtype)))

    def export(self, folder: Path) -> None:
        """Write a checkpoint's weights files."""
        if self.gpr is not None:
            save_weights(folder / WEIGHTS_FILE, dict(self.gpr.named_parameters()))
        if tuned := tuned_weights(self.acting, self.config.base_tune):
            save_weights(folder / DECODER_FILE, tuned)

    @property
    def _is_sharded(self) -> bool:
        return self.trains_base and self.config.tune == "full"

    def _idle_loss(self) -> Tensor:
        """A pass that teaches nothing, to keep in step with processes that have more micro-batches."""
        idle = Context(self.reader.tokenizer.prompt(Message("."), {}), ())
        scores = Scorer(self.learning, None).score([idle], [[self.acting.end_token]])
        return 0 * scores.log_probs.sum()

    @property
    def scorer(self) -> Scorer:
        return Scorer(self.acting, self.gpr)

    def training_scorer(self, batch: Sequence[Response]) -> Scorer:
        """A row that is too long for a micro-batch, as one with several images may be, gets gradient checkpointing."""
        recompute = self.config.runtime.gradient_checkpointing or self._tokens(batch) > self._token_limit
        return Scorer(self.learning if self.trains_base else self.acting, self.gpr, recompute)

    def sampler(self, examples: Sequence[Example], batch_size: int, seed: int) -> Sampler:
        return Sampler([example.question for example in examples], batch_size, seed if self._shuffle else None)

    def own_rows(self, sampler: Sampler, step: int) -> Sequence[tuple[int, int]]:
        """This process's part of a step's batch: each row's place in the batch, and its number."""
        return self.processes.share(list(enumerate(sampler.batch(step))))

    def read(self, questions: Iterable[Question], *, prefill: bool = True) -> dict[Question, Context]:
        """The questions that can be asked, each with its context. The rest are counted, never cut short.

        While the vision encoder learns, a context that is not prefilled holds its images' trunks.
        """
        reader = self._trunk_reader if self.trains_vision and not prefill else self.reader
        return self._read(reader, questions, prefill)

    def _read(self, reader: PromptReader, questions: Iterable[Question], prefill: bool) -> dict[Question, Context]:
        distinct = list(dict.fromkeys(questions))
        messages = [student_message(self.ask.prompt, question) for question in distinct]
        usable = {}
        for question, context in zip(distinct, reader.read(messages, self.ask, prefill=prefill), strict=True):
            if isinstance(context, Context) and context.length > self._longest_row:
                context = RowError("too long for the device's memory", f"its prompt has {context.length:,} tokens")
            if isinstance(context, RowError):
                if context.reason not in self._skipped.values():
                    log.warning("Skipping sample %s, and any like it: %s.", question.sample_id, context)
                self._skipped[question.sample_id] = context.reason
            else:
                usable[question] = context
        return usable

    def encode_images(self, questions: Iterable[Question]) -> None:
        """Fill the disk cache ahead, if it has room, so that the first steps take no longer than the later ones."""
        images, fit = self.images_to_fill, self.ask.image_fit
        unseen = self.unseen(own := self.processes.share(pictures_of(questions)))
        if images.disk_cache is None or not unseen:
            return
        with Progress("Encoding images", len(unseen)) if self.processes.is_main_process else nullcontext() as progress:
            stored = 0
            for done, picture in enumerate(unseen, 1):
                for features in images.read([picture], fit)[0].values():
                    stored += features.nbytes
                    needed = stored / done * len(own) * self.processes.size
                    if needed > images.disk_cache.max_bytes or not images.has_stored(picture, fit):
                        return
                if progress is not None:
                    progress.advance()

    def unseen(self, pictures: Iterable[Picture]) -> list[Picture]:
        return [picture for picture in pictures if self.images_to_fill.lacks(picture, self.ask.image_fit)]

    @property
    def images_to_fill(self) -> ImageReader:
        """The reader of what stays the same throughout the run."""
        return (self._trunk_reader if self._vision_weights else self.reader).images

    def skipped_rows(self) -> Counter[str]:
        """How many rows any process could not ask, by reason."""
        return Counter(ChainMap(*self.processes.gather(self._skipped)).values())

    def contexts(self, responses: Sequence[Response]) -> list[Context]:
        """For scoring. While the base is being trained, the scorer runs over the prompts itself."""
        read = self.read((each.question for each in responses), prefill=not self.trains_base)
        if self.trains_vision:
            recompute = self.training_scorer(responses).recompute and torch.is_grad_enabled()
            read = dict(zip(read, self._encoded(read.values(), self.acting, recompute), strict=True))
        return [read[each.question] for each in responses]

    def contexts_seen_by(self, frozen: Backbone, responses: Sequence[Response]) -> list[Context]:
        """For a frozen copy, which must read the prompts, and see the images, with its own adapters."""
        reader = self._trunk_reader if self._vision_weights else self.reader
        read = self._read(reader, (each.question for each in responses), prefill=False)
        if self._vision_weights:
            read = dict(zip(read, self._encoded(read.values(), frozen, recompute=False), strict=True))
        return [read[each.question] for each in responses]

    @staticmethod
    def _encoded(contexts: Iterable[Context], backbone: Backbone, recompute: bool) -> Iterator[Context]:
        """With features, which have gradients, in place of trunks. Each image is encoded once."""
        features: dict[int, ImageFeatures] = {}
        encode: Callable[[list[ImageFeatures]], list[ImageFeatures]] = backbone.encode_rest
        if recompute:
            encode = partial(checkpoint, encode, use_reentrant=False)
        for context in contexts:
            for _, trunk in context.prompt.images:
                if id(trunk) not in features:
                    (features[id(trunk)],) = encode([trunk])
            images = [(start, features[id(trunk)]) for start, trunk in context.prompt.images]
            yield Context(replace(context.prompt, images=images), ())

    def target_tokens(self, example: Example) -> list[int] | None:
        """The first of its targets that fits the token cap."""
        candidates = map(self.reader.tokenizer.response, example.targets)
        return next((tokens for tokens in candidates if len(tokens) <= self.ask.max_new_tokens), None)

    def micro_batches(self, responses: Iterable[R]) -> Iterator[list[R]]:
        """In the order given."""
        batch: list[R] = []
        for response in responses:
            if batch and self._tokens([*batch, response]) > self._token_limit:
                yield batch
                batch = []
            batch.append(response)
        if batch:
            yield batch

    def _tokens(self, batch: Sequence[Response]) -> int:
        prompt, response = max(each.prompt_length for each in batch), max(len(each.tokens) for each in batch)
        sharing = [each.question for each in batch]  # A stock model runs a prompt again for each response.
        prompts_run = len(sharing if self.acting.is_stock else set(sharing)) if self.trains_base else 0
        return pass_tokens(len(batch), prompts_run, prompt, response)


def pictures_of(questions: Iterable[Question]) -> list[Picture]:
    return list(dict.fromkeys(picture for question in questions for picture in question.pictures))


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def _new_gpr(backbone: Backbone, config: TrainConfig) -> GPRModules | None:
    if not config.paths or backbone.is_stock:
        return None
    shape = GPRShape.for_decoder(backbone.hidden_size, backbone.layer_count, config.gpr.layer_spacing)
    widths = config.gpr.model_dump(exclude={"layer_spacing"}, exclude_none=True)
    return GPRModules(shape.model_copy(update={"paths": config.paths, **widths})).to(backbone.device)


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
    """With the slow paths off there are no routes, and so no shares."""
    if not (total := sum(counts[route.name] for route in Route)):
        return {}
    return {f"{route.name.lower()}_share": counts[route.name] / total for route in Route}
