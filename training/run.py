"""`train`: from a curriculum folder to a checkpoint."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..core.environment import read_environment
from ..core.errors import UsageError
from ..core.layout import Layout, PathLike, as_strings
from ..models.checkpoint import TrainOutcome, read_checkpoint_description
from ..models.loader import ModelLoader
from .config import TrainConfig, read_config
from .logs import CHECKPOINT_LOGS, Record, check_trackers, read_log
from .plan import TrainPlan, make_plan

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainResult:
    """The three lists hold one record per step or validation, ready for `pandas.DataFrame`."""

    checkpoint: Path
    outcome: TrainOutcome
    warm_start: list[Record]
    ppo: list[Record]
    validation: list[Record]

    @classmethod
    def of(cls, checkpoint: Path) -> "TrainResult":
        logs = {name: read_log(checkpoint / file) for name, file in CHECKPOINT_LOGS.items()}
        return cls(checkpoint, read_checkpoint_description(checkpoint).outcome, **logs)


def train(
    *,
    workspace: PathLike | None = None,
    model: PathLike | None = None,
    curriculum: PathLike | None = None,
    config: PathLike | TrainConfig | None = None,
    steps: int | None = None,
    tune: str | None = None,
    lora_vision: bool | None = None,
    without: Sequence[str] = (),
    grader: str | Sequence[str] | None = None,
    processes: int | None = None,
    loader: ModelLoader | None = None,
) -> TrainResult:
    """Fine-tune on a curriculum's targets, run `steps` of PPO, and keep the stage that validates best. A rerun resumes.

    `processes` defaults to one for each GPU. Under torchrun or Slurm, call this in every process. `grader` is
    FILE.py:FUNCTION, for a curriculum that is graded by a function which this workspace does not know.
    """
    if not isinstance(config, TrainConfig):
        config = TrainConfig() if config is None else read_config(config)
    without = [without] if isinstance(without, str) else without
    config = config.changed(
        tune=tune, lora_vision=lora_vision, without=(*config.without, *without), ppo={"steps": steps}
    )
    if processes is not None and processes < 1:
        raise UsageError("--processes must be at least 1.")
    check_trackers(config.runtime.trackers)
    plan = make_plan(Layout.at(workspace), model, curriculum, config, as_strings(grader or ()))
    if plan.checkpoint.is_dir():
        log.info("This run is already finished.")
    else:
        _carry_out(plan, processes, loader)
    if read_environment().rank == 0:
        plan.layout.checkpoints.set_latest(plan.checkpoint)
    return TrainResult.of(plan.checkpoint)


def _carry_out(plan: TrainPlan, processes: int | None, loader: ModelLoader | None) -> None:
    # These import torch, which a mistyped argument should not wait for.
    from .launch import launch, processes_to_start
    from .stages import fit

    if (count := processes_to_start(processes or (1 if loader else None))) > 1:
        launch(plan, count)
    else:
        fit(plan, loader)
