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
from .sizing import PROMPT_DISCOUNT
from .trainer import Trainer
from .warm_start import WarmStart

log = logging.getLogger(__name__)

# A forward and backward pass, in forward passes.
_TRAINING_PASS = {"gpr": 2.5, "lora": 3.0, "full": 3.5}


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
    few = schedule_for(backbone.device).check_every
    short, long = (_seconds(partial(run, max_new_tokens=steps), backbone.device) for steps in (few, 7 * few))
    return max(long - short, long / 4) / (6 * few)


def estimate_seconds(trainer: Trainer, warm_start: WarmStart) -> tuple[float, float]:
    """Of the whole warm start and of PPO, from timing a few rows. Responses are taken to be as long as the targets."""
    config, device, cap = trainer.config, trainer.acting.device, trainer.ask.max_new_tokens
    lengths: Sequence[int] = sorted(len(target) for _, target in warm_start.targets) or [cap // 2 + 1]
    mean, long = fmean(lengths), min(cap, 2 * lengths[len(lengths) * 9 // 10])
    questions = [example.question for example in trainer.examples]
    if not (contexts := list(trainer.read(questions[:1]).values())):  # Untimed: a first call is slow.
        return 0, 0
    unseen = [q for q in questions if any(trainer.reader.lacks(p, trainer.ask.image_fit) for p in q.pictures)]
    seeing = _seconds(lambda: trainer.read(unseen[:1], prefill=False), device)
    reading = _seconds(lambda: trainer.read(unseen[:1] or questions[-1:]), device)

    prompt_share = contexts[0].length // (1 if trainer.acting.in_training else PROMPT_DISCOUNT)
    rows = max(1, min(config.runtime.micro_batch_tokens or 1, 2048) // (round(mean) + prompt_share) // 2)
    responses = [[trainer.acting.end_token] * round(mean)] * rows
    each_row = [replace(contexts[0]) for _ in responses]
    score = partial(trainer.scorer.estimate_uncertainty, each_row, responses, None)
    scoring = min(_seconds(score, device) for _ in range(2)) / rows
    training = scoring * (_TRAINING_PASS[config.tune] + bool(config.runtime.gradient_checkpointing))

    per_process = math.ceil((config.ppo.batch_size or 1) / trainer.processes.size)
    rollouts = per_process * config.ppo.rollouts
    width = min(rollouts, config.runtime.decode_batch_size or 1)
    decoding = _decode_step_seconds(trainer, contexts * width) if ppo_steps(trainer) else 0

    # What all fits in its cache is made once, and otherwise at each use.
    images = len({picture.digest for question in unseen for picture in question.pictures})
    prompts, once, each_use = len(set(questions)), 0.0, 0.0
    for count, seconds, parts, room in (
        (images, seeing, contexts[0].images, trainer.reader.feature_cache_bytes),
        (prompts, reading, contexts[0].segments, 1e9 * (config.runtime.prompt_cache_gb or 0)),
    ):
        if count * sum(part.nbytes for part in parts) <= room:
            once += count * seconds
        else:
            each_use += seconds
    warm_rows = warm_start.steps * math.ceil((config.warm_start.batch_size or 1) / trainer.processes.size)
    step = per_process * each_use + math.ceil(rollouts / width) * (mean + long) / 2 * decoding
    step += rollouts * (1.5 * scoring + config.ppo.passes * training)
    return (once if warm_rows else 0) + warm_rows * (each_use + scoring + training), ppo_steps(trainer) * step


def announce(trainer: Trainer, warm_start: WarmStart) -> None:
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
    warm_time, ppo_time = (timedelta(seconds=int(float(f"{s:.2g}"))) for s in estimate_seconds(trainer, warm_start))
    log.info(
        "Warm start: %d steps of %d rows at rate %g, roughly %s.",
        *(warm_start.steps, config.warm_start.batch_size, config.warm_start.learning_rate, warm_time),
    )
    log.info(
        "PPO: %d steps of %d questions x %d rollouts at rate %g, roughly %s.",
        *(ppo_steps(trainer), ppo.batch_size, ppo.rollouts, ppo.learning_rate, ppo_time),
    )
