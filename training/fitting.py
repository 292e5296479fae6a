"""Carrying out a training plan: warm start, PPO, checkpoint."""

import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

from ..core.claims import claim
from ..core.errors import GproError
from ..core.interrupts import stop_requests
from ..core.settings import AskSettings
from ..data.curriculum_folder import Lesson, read_lessons
from ..models.checkpoint_format import TrainOutcome
from ..models.devices import is_out_of_memory
from ..models.loader import ModelLoader
from ..models.policy import Policy
from .config import TrainConfig
from .forecast import estimate_seconds, footprint
from .learner import Derailed, Learner
from .logs import Record
from .phases import run_phase
from .plan import TrainPlan
from .ppo import PPO, ppo_steps
from .publishing import publish_checkpoint
from .session import Session
from .sizing import fit_to_curriculum, fit_to_device
from .team import Team, join_team
from .tracking import Track, tracking
from .validation import Keeper, validation_steps
from .warm_start import WarmStart

log = logging.getLogger(__name__)


def fit(plan: TrainPlan, loader: ModelLoader | None) -> None:
    lessons = read_lessons(plan.curriculum, plan.manifest.files["train"])
    held_out = read_lessons(plan.curriculum, plan.manifest.files.get("validation", []))
    with join_team(shards=plan.config.tune == "full") as team, _claimed(team, plan.ppo_folder, "This training run"):
        if team.gather(plan.checkpoint.is_dir())[0]:
            return
        policy = (loader or ModelLoader()).load(plan.model, to_change=plan.config.tune == "full")
        try:
            session = start_session(policy, lessons, plan.ask, plan.config, team, plan.manifest.order == "shuffled")
            with tracking(session.config, plan.ppo_folder) as track:
                _train(session, held_out, plan, track)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise GproError(
                "Out of memory. Under [runtime] in --config, lower micro_batch_tokens or decode_batch_size, or set "
                "gradient_checkpointing; the run resumes."
            ) from error
        team.gather(None)


def start_session(
    policy: Policy, lessons: Sequence[Lesson], ask: AskSettings, config: TrainConfig, team: Team, shuffle: bool = True
) -> Session:
    config = fit_to_curriculum(config, len(lessons), policy.backbone.hidden_size)
    if "calibration" in config.without:
        config = config.changed(reward={"calibration_weight": 0})
    learner = Learner(policy, config, team)
    tuned = sum(weight.numel() for weight in learner.decoder_weights.values())
    needs = footprint(learner.acting, learner.gpr, tuned, ask, config, team.size)
    config = fit_to_device(config, replace(needs, resident=needs.resident + policy.reader.feature_cache_bytes))
    policy.reader.forget_prompts()
    # Unbatched, so that a resumed run, whose cache is empty, computes the very same numbers.
    cache_bytes = round((config.runtime.prompt_cache_gb or 0) * 1e9)
    reader = policy.reader.fork(learner.acting, cache_bytes=cache_bytes, batched=False)
    return Session(learner, reader, team, lessons, shuffle, ask, config)


def _train(session: Session, held_out: Sequence[Lesson], plan: TrainPlan, track: Track) -> None:
    warm_start = WarmStart(session)
    if session.team.leads:
        _announce(session, warm_start)
    if session.config.ppo.validations == 0:
        held_out = []
    elif not held_out and ppo_steps(session):
        log.warning("The curriculum has no validation rows, so PPO's last weights are kept unchecked.")

    with stop_requests() as stop:
        with _claimed(session.team, plan.warm_start_folder, "This warm start"):
            try:
                run_phase(
                    warm_start, session, plan.warm_start_folder, stop, lambda r: track("warm_start", r, int(r["step"]))
                )
            except Derailed as error:
                raise GproError(f"The warm start stopped, because {error}.") from error
        first_step = warm_start.steps
        del warm_start  # Its optimiser state is twice the size of the weights.
        keeper = Keeper(session, held_out, plan.ppo_folder)
        stopped_early = _run_ppo(session, keeper, plan, stop, lambda s, r, step: track(s, r, first_step + step))

    for reason, count in session.team.total(session.skipped).items():
        log.warning("Rows were skipped %d times: %s.", count, reason)
    if session.team.leads:
        scores = {name: value for name, value in keeper.best.items() if name not in ("step", "sample_routes")}
        outcome = TrainOutcome(ppo_step=int(keeper.best["step"]), validation=scores, stopped_early=stopped_early)
        publish_checkpoint(
            plan,
            [*session.lessons, *held_out],
            session.config,
            session.learner.gpr.shape,
            keeper.best_weights,
            bool(keeper.best["sample_routes"]),
            outcome,
        )


def _run_ppo(session: Session, keeper: Keeper, plan: TrainPlan, stop: threading.Event, track: Track) -> str | None:
    """Returns why it stopped early, if it did."""
    ppo = PPO(session)
    validated = validation_steps(ppo.steps, session.config.ppo.validations)

    def validate(step: int) -> None:
        if step in validated and (record := keeper.consider(step)):
            track("validation", record, step)

    def after_step(record: Record) -> None:
        track("ppo", record, int(record["step"]))
        validate(int(record["step"]))

    validate(0)
    try:
        run_phase(ppo, session, plan.ppo_folder, stop, after_step)
    except Derailed as error:
        return str(error)
    return None


@contextmanager
def _claimed(team: Team, folder: Path, job: str) -> Iterator[None]:
    with claim(folder.with_suffix(".lock"), job) if team.leads else nullcontext():
        yield


def _announce(session: Session, warm_start: WarmStart) -> None:
    config = session.config
    learner, runtime, ppo = session.learner, config.runtime, config.ppo
    log.info(
        "Training %.1fM weights (--tune %s%s) on %s rows, with %d x %s in %s.",
        sum(weight.numel() for weight in learner.weights().values()) / 1e6,
        config.tune,
        "".join(f", without {name}" for name in config.without),
        f"{len(session.lessons):,}",
        *(session.team.size, learner.acting.device.type, str(learner.acting.dtype).removeprefix("torch.")),
    )
    log.info(
        "Micro-batches of %d tokens, %d sequences decoded at once, gradient checkpointing %s, prompt cache %.1f GB.",
        *(runtime.micro_batch_tokens, runtime.decode_batch_size),
        *("on" if runtime.gradient_checkpointing else "off", runtime.prompt_cache_gb),
    )
    warm_time, ppo_time = (timedelta(seconds=int(float(f"{s:.2g}"))) for s in estimate_seconds(session, warm_start))
    log.info(
        "Warm start: %d steps of %d rows at rate %g, roughly %s.",
        *(warm_start.steps, config.warm_start.batch_size, config.warm_start.learning_rate, warm_time),
    )
    log.info(
        "PPO: %d steps of %d questions x %d rollouts at rate %g, roughly %s.",
        *(ppo_steps(session), ppo.batch_size, ppo.rollouts, ppo.learning_rate, ppo_time),
    )
