"""Saying what a run will do, and about how long it will take."""

import copy
import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import timedelta
from functools import partial
from statistics import fmean

import torch

from ..models.backbone.prefill import Context
from ..models.generation import decode, schedule_for
from ..models.policy import Policy
from .ppo.algorithm import ppo_steps
from .trainer import Trainer
from .warm_start import WarmStart

log = logging.getLogger(__name__)

# A forward and backward pass, in forward passes.
_TRAINING_PASS = {"gpr": 2.5, "lora": 2.5, "full": 3.5}
# About this share of the questions have rollouts that are worth a backward pass.
_SCREENED_SHARE = 0.5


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


def estimate_seconds(trainer: Trainer, phases: Sequence[WarmStart]) -> list[float]:
    """Of reading images and prompts for the first time, of each phase and then of PPO, from timing a few rows.

    Responses are taken to be as long as the targets.
    """
    config, device, cap = trainer.config, trainer.acting.device, trainer.ask.max_new_tokens
    lengths: Sequence[int] = sorted(len(target) for _, target in phases[0].rows) or [cap // 2 + 1]
    mean, long = fmean(lengths), min(cap, 2 * lengths[len(lengths) * 9 // 10])
    questions = [example.question for example in trainer.examples]
    if not (contexts := list(trainer.read(questions[:1]).values())):  # Untimed: a first call is slow.
        return [0] * (len(phases) + 2)
    fit, reader = trainer.ask.image_fit, trainer.images_to_fill
    pictures = list(dict.fromkeys(picture for question in questions for picture in question.pictures))
    unseen = [picture for picture in pictures if reader.lacks(picture, fit)]
    seeing = _seconds(lambda: reader.read(unseen[:1], fit), device)
    adapting = 0.0  # For the part of the vision encoder that has adapters.
    if config.lora_vision and (trunks := list(reader.read(pictures[:1], fit)[0].values())):
        adapting = _seconds(partial(torch.no_grad()(trainer.acting.encode_rest), trunks), device)
    adapting_a_row = adapting * len(pictures) / len(questions)

    prompt, segments = contexts[0].length, contexts[0].segments
    rows = max(1, min(config.runtime.micro_batch_tokens or 1, 2048) // (round(mean) + prompt))
    responses = [[trainer.acting.end_token] * round(mean)] * rows
    score = partial(
        trainer.scorer.estimate_uncertainty, [replace(contexts[0], segments=()) for _ in responses], responses, None
    )
    per_token = min(_seconds(score, device) for _ in range(2)) / rows / (mean + prompt)
    training = per_token * (_TRAINING_PASS[config.base_tune] + bool(config.runtime.gradient_checkpointing))
    # Prompts that all fit in their cache are read once, and otherwise at each use.
    fits = len(set(questions)) * sum(part.nbytes for part in segments) <= 1e9 * (config.runtime.prompt_cache_gb or 0)
    reading = 0 if fits else prompt * per_token

    per_process = math.ceil((config.warm_start.batch_size or 1) / trainer.processes.size)
    row_seconds = {
        True: reading + mean * (per_token + training),
        False: (prompt + mean) * training + adapting_a_row * _TRAINING_PASS["lora"],
    }
    seconds = [phase.steps * per_process * row_seconds[phase.trains_gpr] for phase in phases]
    once = len(unseen) * seeing + len(pictures) * adapting + fits * len(set(questions)) * prompt * per_token

    per_process = math.ceil((config.ppo.batch_size or 1) / trainer.processes.size)
    rollouts = per_process * config.ppo.rollouts
    width = min(rollouts, config.runtime.decode_batch_size or 1)
    decoding = _decode_step_seconds(trainer, contexts * width) if ppo_steps(trainer) else 0
    step = per_process * reading + math.ceil(rollouts / width) * (mean + long) / 2 * decoding
    trained_tokens = rollouts * mean + per_process * prompt * trainer.trains_base
    share = _SCREENED_SHARE if config.ppo.screening_rollouts else 1
    step += share * trained_tokens * (1.5 * per_token * bool(config.ppo.kl_weight) + config.ppo.passes * training)
    return [once / trainer.processes.size, *seconds, ppo_steps(trainer) * step]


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
    once, first, *later = estimate_seconds(trainer, phases)
    *times, ppo_time = (timedelta(seconds=int(float(f"{seconds:.2g}"))) for seconds in (once + first, *later))
    for phase, duration in zip(phases, times, strict=True):
        log.info(
            "%s: %d steps of %d rows at learning rate %g, roughly %s.",
            *(phase.name, phase.steps, config.warm_start.batch_size, phase.learning_rate, duration),
        )
    if steps := ppo_steps(trainer):
        log.info(
            "PPO: up to %d steps of %d questions x %d rollouts at learning rate %g, roughly %s.",
            *(steps, ppo.batch_size, ppo.rollouts, ppo.decoder_learning_rate or ppo.learning_rate, ppo_time),
        )
