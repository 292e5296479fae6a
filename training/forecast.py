"""What a run will take of memory and time."""

import copy
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean

import psutil
import torch

from ..core.records import Route
from ..core.settings import AskSettings
from ..models.backbone import Backbone
from ..models.contexts import Context, typical_prompt_tokens
from ..models.decoding import decode
from ..models.gpr import GPRModules
from ..models.policy import Policy
from ..models.replaying import pace_for
from ..models.scoring import LOGITS_AT_ONCE
from .config import TrainConfig
from .ppo import ppo_steps
from .session import Session
from .sizing import PROMPT_DISCOUNT, Footprint
from .warm_start import WarmStart

# A forward and backward pass, in forward passes.
_TRAINING_PASS = {"gpr": 2.5, "lora": 3.0, "full": 3.5}


def device_bytes(device: torch.device) -> int:
    """The total, not what is free just now, so that a resumed run gets the same settings."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return int(psutil.virtual_memory().total)


def footprint(
    backbone: Backbone, gpr: GPRModules, tuned: int, ask: AskSettings, config: TrainConfig, processes: int
) -> Footprint:
    """All but the device's own size, from shapes alone. `tuned` counts the decoder weights being trained."""
    size = backbone.dtype.itemsize
    # In float32: the weight, its gradient, two moments, the reference, and in a team a copy for summing.
    each_weight = 4 * (5 + (processes > 1))
    resident = size * sum(weight.numel() for weight in backbone.family.model.parameters())
    resident += each_weight * sum(weight.numel() for weight in gpr.parameters()) + 3 * 4 * LOGITS_AT_ONCE
    resident += tuned * (16 // processes + 1 + size if config.tune == "full" else each_weight)
    layer = size * (3 * backbone.ffn_size + 10 * backbone.hidden_size) * (3 if config.tune == "lora" else 1)
    gpr_layer = 4 * (2 * len(Route) * backbone.hidden_size + 16 * gpr.shape.path_width)
    return Footprint(
        device_type=backbone.device.type,
        device_total=device_bytes(backbone.device),
        resident=resident,
        cached_token=backbone.cache_bytes_per_token,
        trained_token=backbone.layer_count * layer + len(gpr.layers) * gpr_layer,
        recomputed_token=backbone.layer_count * backbone.hidden_size * size + 2 * (layer + gpr_layer),
        prompt_tokens=typical_prompt_tokens(ask.image_fit),
        response_tokens=ask.max_new_tokens,
    )


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    started = time.perf_counter()
    work()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter() - started


def _decode_step_seconds(session: Session, contexts: Sequence[Context]) -> float:
    """From two lengths, so that setting up, and recording a GPU's graph, cancel out."""
    backbone = copy.copy(session.learner.acting)
    backbone.stop_tokens = {-1}
    policy = Policy(session.reader.fork(backbone, cache_bytes=0), session.learner.gpr)
    run = partial(decode, policy, contexts, range(len(contexts)), temperature=1)
    few = pace_for(backbone.device).check_every
    short, long = (_seconds(partial(run, max_new_tokens=steps), backbone.device) for steps in (few, 7 * few))
    return max(long - short, long / 4) / (6 * few)


def estimate_seconds(session: Session, warm_start: WarmStart) -> tuple[float, float]:
    """Of the whole warm start and of PPO, from timing a few rows. Responses are taken to be as long as the targets."""
    config, device, cap = session.config, session.learner.acting.device, session.ask.max_new_tokens
    lengths: Sequence[int] = sorted(len(target) for _, target in warm_start.targets) or [cap // 2 + 1]
    mean, long = fmean(lengths), min(cap, 2 * lengths[len(lengths) * 9 // 10])
    questions = [lesson.question for lesson in session.lessons]
    if not (contexts := list(session.read(questions[:1]).values())):  # Untimed: a first call is slow.
        return 0, 0
    unseen = [q for q in questions if any(session.reader.lacks(p, session.ask.image_fit) for p in q.pictures)]
    seeing = _seconds(lambda: session.read(unseen[:1], prefill=False), device)
    reading = _seconds(lambda: session.read(unseen[:1] or questions[-1:]), device)

    prompt_share = contexts[0].length // (1 if session.learner.acting.in_training else PROMPT_DISCOUNT)
    rows = max(1, min(config.runtime.micro_batch_tokens or 1, 2048) // (round(mean) + prompt_share) // 2)
    responses = [[session.learner.acting.end_token] * round(mean)] * rows
    each_row = [replace(contexts[0]) for _ in responses]
    score = partial(session.acting.estimate_uncertainty, each_row, responses, None)
    scoring = min(_seconds(score, device) for _ in range(2)) / rows
    training = scoring * (_TRAINING_PASS[config.tune] + bool(config.runtime.gradient_checkpointing))

    per_process = math.ceil((config.ppo.batch_size or 1) / session.team.size)
    rollouts = per_process * config.ppo.rollouts
    width = min(rollouts, config.runtime.decode_batch_size or 1)
    decoding = _decode_step_seconds(session, contexts * width) if ppo_steps(session) else 0

    # What all fits in its cache is made once, and otherwise at each use.
    images = len({picture.digest for question in unseen for picture in question.pictures})
    prompts, once, each_use = len(set(questions)), 0.0, 0.0
    for count, seconds, parts, room in (
        (images, seeing, contexts[0].images, session.reader.feature_cache_bytes),
        (prompts, reading, contexts[0].segments, 1e9 * (config.runtime.prompt_cache_gb or 0)),
    ):
        if count * sum(part.nbytes for part in parts) <= room:
            once += count * seconds
        else:
            each_use += seconds
    warm_rows = warm_start.steps * math.ceil((config.warm_start.batch_size or 1) / session.team.size)
    step = per_process * each_use + math.ceil(rollouts / width) * (mean + long) / 2 * decoding
    step += rollouts * (1.5 * scoring + config.ppo.passes * training)
    return (once if warm_rows else 0) + warm_rows * (each_use + scoring + training), ppo_steps(session) * step
