"""Saying what a run will do, and about how long it will take."""

import copy
import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

import torch

from ..core.records import Picture
from ..core.statistics import rough_duration
from ..models.backbone.prefill import Context
from ..models.generation import decode, schedule_for
from ..models.policy import Policy
from .ppo.algorithm import ppo_steps
from .trainer import Trainer, pictures_of
from .warm_start import WarmStart

log = logging.getLogger(__name__)

# A forward and backward pass, in forward passes.
_TRAINING_PASS = {"gpr": 2.5, "lora": 2.5, "full": 3.5}
# About this share of the questions have rollouts that are worth a backward pass.
_SCREENED_SHARE = 0.5


@dataclass(frozen=True)
class Forecast:
    """Seconds for each part of a run."""

    images: float = 0
    base_warm_start: float = 0
    gpr_warm_start: float = 0
    ppo: float = 0


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    started = time.perf_counter()
    work()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter() - started


def _decode_step_seconds(trainer: Trainer, contexts: Sequence[Context]) -> float:
    """From two lengths, so that setting up, and recording a GPU's graph, cancel out."""
    backbone = copy.copy(trainer.acting)
    backbone.stop_tokens = {-1}
    policy = Policy(trainer.reader.fork(backbone, cache_bytes=0), trainer.gpr)
    run = partial(decode, policy, contexts, range(len(contexts)), temperature=1)
    run(max_new_tokens=1)  # Untimed: on a CPU, the first call packs the weights.
    few = schedule_for(backbone.device).check_every
    short, long = (_seconds(partial(run, max_new_tokens=steps), backbone.device) for steps in (few, 7 * few))
    return max(long - short, long / 4) / (6 * few)


def _image_seconds(trainer: Trainer, pictures: Sequence[Picture]) -> tuple[float, float]:
    """To encode those that are not cached, and to pass them all through the part of the encoder that has adapters."""
    fit, reader = trainer.ask.image_fit, trainer.images_to_fill
    unseen, device = trainer.unseen(pictures), trainer.acting.device
    seeing, adapting = _seconds(lambda: reader.read(unseen[:1], fit), device), 0.0
    if trainer.config.lora_vision and (trunks := list(reader.read(pictures[:1], fit)[0].values())):
        adapting = _seconds(partial(torch.no_grad()(trainer.acting.encode_rest), trunks), device)
    return len(unseen) * seeing, len(pictures) * adapting


def _token_seconds(trainer: Trainer, context: Context, length: int) -> float:
    """Of a forward pass, over copies of one prompt with a response of `length` tokens. The copies share its images."""
    images = context.prompt.images_end
    rows = max(1, min(trainer.config.runtime.micro_batch_tokens or 1, 2048) // (length + context.length))
    responses = [[trainer.acting.end_token] * length] * rows
    score = partial(
        trainer.scorer.estimate_uncertainty, [replace(context, segments=()) for _ in responses], responses, None
    )
    tokens = rows * (length + context.length) - (0 if trainer.acting.is_stock else (rows - 1) * images)
    return min(_seconds(score, trainer.acting.device) for _ in range(2)) / tokens


def forecast(trainer: Trainer, phases: Sequence[WarmStart]) -> Forecast:
    """From timing a few rows. Responses are taken to be as long as the targets."""
    config, cap, processes = trainer.config, trainer.ask.max_new_tokens, trainer.processes.size
    lengths: Sequence[int] = sorted(len(row.tokens) for row in phases[0].rows) or [cap // 2 + 1]
    mean, long = fmean(lengths), min(cap, 2 * lengths[len(lengths) * 9 // 10])
    questions = list(dict.fromkeys(example.question for example in trainer.examples))
    if not (contexts := list(trainer.read(questions[:1]).values())):  # Untimed: a first call is slow.
        return Forecast()
    context, pictures = contexts[0], pictures_of(questions)
    seeing, adapting = _image_seconds(trainer, pictures)
    per_token = _token_seconds(trainer, context, round(mean))
    training = per_token * (_TRAINING_PASS[config.base_tune] + bool(config.runtime.gradient_checkpointing))

    # Questions about one image come together, and share that part of their prompts.
    shared = 0 if trainer.acting.is_stock else 1 - len({each.pictures for each in questions}) / len(questions)
    prompt = context.length - shared * context.prompt.images_end
    # While the base stays the same, prompts that all fit in their cache are read once, and otherwise at each use.
    fits = len(questions) * sum(part.nbytes for part in context.segments) <= 1e9 * (config.runtime.prompt_cache_gb or 0)
    rows = {phase.trains_gpr: phase.steps * (config.warm_start.batch_size or 1) for phase in phases}
    base_rows, gpr_rows = rows.get(False, 0), rows.get(True, 0)
    base = base_rows * ((prompt + mean) * training + adapting / len(questions) * _TRAINING_PASS["lora"])
    held = [row.held for row in phases[0].rows] or [0]  # Those tokens take one more forward pass.
    base += base_rows * fmean(map(bool, held)) * (prompt * per_token + adapting / len(questions))
    base += base_rows * fmean(held) * per_token
    readings = min(gpr_rows, len(questions)) if fits else gpr_rows
    gpr = gpr_rows and adapting + readings * prompt * per_token
    gpr += gpr_rows * ((mean + fmean(held)) * per_token + mean * training)

    asked = math.ceil((config.ppo.batch_size or 1) / processes)
    rollouts = asked * config.ppo.rollouts
    width = min(rollouts, config.runtime.decode_batch_size or 1)
    decoding = _decode_step_seconds(trainer, contexts * width) if ppo_steps(trainer) else 0
    step = math.ceil(rollouts / width) * (mean + long) / 2 * decoding
    step += 0 if fits and not trainer.base_weights else asked * prompt * per_token
    trained_tokens = rollouts * mean + asked * prompt * bool(trainer.base_weights)
    share = _SCREENED_SHARE if config.ppo.screening_rollouts else 1
    step += share * trained_tokens * (1.5 * per_token * bool(config.ppo.kl_weight) + config.ppo.passes * training)
    return Forecast(seeing / processes, base / processes, gpr / processes, ppo_steps(trainer) * step)


def announce(trainer: Trainer, phases: Sequence[WarmStart]) -> None:
    config = trainer.config
    runtime, ppo = config.runtime, config.ppo
    log.info(
        "Training %.1fM weights (--tune %s%s) on %s rows, with %d x %s in %s.",
        sum(weight.numel() for weight in trainer.weights().values()) / 1e6,
        config.tune,
        "".join(f", without {name}" for name in config.without),
        f"{len(trainer.examples):,}",
        *(trainer.processes.size, trainer.acting.device.type, str(trainer.acting.dtype).removeprefix("torch.")),
    )
    log.info(
        "Micro-batches of %d tokens, %d sequences decoded at once, gradient checkpointing %s, prompt cache %.1f GB.",
        *(runtime.micro_batch_tokens, runtime.decode_batch_size),
        *("on" if runtime.gradient_checkpointing else "off", runtime.prompt_cache_gb),
    )
    taught = {row.example.question for row in phases[0].rows}
    if config.warm_start.epochs and (left_out := sum(each.question not in taught for each in trainer.examples)):
        log.info("%d rows have no target within the token cap, so only PPO trains on them.", left_out)
    seconds = forecast(trainer, phases)
    for phase in phases:
        own = seconds.gpr_warm_start if phase.trains_gpr else seconds.base_warm_start
        duration = rough_duration(own + seconds.images * (phase is phases[0]))
        log.info(
            "%s: %d steps of %d rows at learning rate %g, roughly %s.",
            *(phase.name, phase.steps, config.warm_start.batch_size, phase.learning_rate, duration),
        )
    if steps := ppo_steps(trainer):
        log.info(
            "PPO: up to %d steps of %d questions x %d rollouts at learning rate %g, roughly %s.",
            *(steps, ppo.batch_size, ppo.rollouts, ppo.decoder_learning_rate or ppo.learning_rate),
            rough_duration(seconds.ppo),
        )
