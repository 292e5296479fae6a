"""Carrying out a training plan: warm start, PPO, checkpoint."""

import logging
from collections.abc import Sequence

import torch

from ..core.claims import claim
from ..core.errors import GproError
from ..data.curriculum_folder import Lesson
from ..models.checkpoint_format import CheckpointDescription, GPRShape
from ..models.checkpoints import save_checkpoint
from ..models.gpr import GPRModules
from ..models.loading import ModelLoader
from .phases import run_phase
from .ppo import PPO
from .session import Session
from .trainer import TrainPlan
from .warm_start import WarmStart

log = logging.getLogger(__name__)


def fit(plan: TrainPlan, lessons: Sequence[Lesson], loader: ModelLoader | None) -> None:
    policy = (loader or ModelLoader()).load(plan.model)
    backbone, gpr = policy.backbone, policy.gpr
    if gpr is None:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(plan.config.seed)
            gpr = GPRModules(GPRShape.for_decoder(backbone.hidden_size, backbone.layer_count)).to(backbone.device)
    session = Session(policy.reader, gpr, lessons, plan.ask, plan.config)
    parameters = sum(parameter.numel() for parameter in gpr.parameters())
    log.info("Training %.1fM GPR weights in %d layers on %d rows.", parameters / 1e6, len(gpr.layers), len(lessons))

    try:
        warm_start = WarmStart(session)
        with claim(plan.warm_start_folder.with_suffix(".lock"), "This warm start"):
            run_phase(warm_start, session, plan.warm_start_folder)
        run_phase(PPO(session), session, plan.ppo_folder)
    except torch.OutOfMemoryError as error:
        raise GproError(
            "Out of memory. Lower micro_batch_tokens or decode_batch_size under [runtime] in --config; the run resumes."
        ) from error
    for reason, count in session.skipped.items():
        log.warning("Rows were skipped %d times: %s.", count, reason)

    base = plan.model.base or plan.model
    description = CheckpointDescription(
        base_model=base.location,
        base_identity=base.identity,
        shape=gpr.shape,
        sample_routes=not warm_start.argmax_keeps_routes(),
        ask=plan.ask,
        curriculum_id=plan.manifest.id,
        train_config=plan.config.model_dump(mode="json"),
    )
    save_checkpoint(plan.checkpoint, gpr, description)
