"""`train`: from a curriculum folder to a checkpoint."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ..core.claims import claim
from ..core.errors import GproError, UsageError
from ..core.hashing import content_key
from ..core.layout import Layout, PathLike
from ..core.settings import AskSettings
from ..data.curriculum_folder import Manifest, read_lessons, read_manifest
from ..models.catalog import ModelSpec, resolve_model
from .config import TrainConfig, read_config

if TYPE_CHECKING:
    from ..models.loading import ModelLoader

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainResult:
    """`warm_start` and `ppo` hold each step's metrics, ready for `pandas.DataFrame`."""

    checkpoint: Path
    warm_start: list[dict[str, float]]
    ppo: list[dict[str, float]]


@dataclass(frozen=True)
class TrainPlan:
    """Everything that decides the weights, and the folders named after it."""

    curriculum: Path
    manifest: Manifest
    model: ModelSpec
    ask: AskSettings
    config: TrainConfig
    layout: Layout

    def _key(self, *unrelated: str) -> str:
        config = self.config.model_dump(exclude={"runtime", *unrelated})
        return content_key(self.manifest.id, self.model.identity, self.ask.model_dump(), config)[:10]

    @property
    def warm_start_folder(self) -> Path:
        """Shared by runs that differ only in PPO."""
        return self.layout.training / f"warm-start-{self._key('ppo', 'reward')}"

    @property
    def ppo_folder(self) -> Path:
        return self.layout.training / f"ppo-{self._key()}"

    @property
    def checkpoint(self) -> Path:
        return self.layout.checkpoints.folder / f"gpr-{self._key()}"


def train(
    *,
    workspace: PathLike | None = None,
    model: PathLike | None = None,
    curriculum: PathLike | None = None,
    config: PathLike | TrainConfig | None = None,
    steps: int | None = None,
    loader: "ModelLoader | None" = None,
) -> TrainResult:
    """Warm-start GPR modules on a curriculum, then run `steps` of PPO. A rerun resumes."""
    plan = _plan(Layout.at(workspace), model, curriculum, config, steps)
    with claim(plan.ppo_folder.with_suffix(".lock"), "This training run"):
        if plan.checkpoint.is_dir():
            log.info("This run is already finished.")
        else:
            from .fitting import fit  # Imports torch, which a mistyped argument should not wait for.

            fit(plan, read_lessons(plan.curriculum, plan.manifest.files["train"]), loader)
    plan.layout.checkpoints.set_latest(plan.checkpoint)
    return TrainResult(plan.checkpoint, _read_log(plan.warm_start_folder), _read_log(plan.ppo_folder))


def _plan(
    layout: Layout,
    model: PathLike | None,
    curriculum: PathLike | None,
    config: PathLike | TrainConfig | None,
    steps: int | None,
) -> TrainPlan:
    if not isinstance(config, TrainConfig):
        config = TrainConfig() if config is None else read_config(Path(config).expanduser())
    if steps is not None:
        if steps < 0:
            raise UsageError("--steps cannot be negative.")
        config = config.model_copy(update={"ppo": config.ppo.model_copy(update={"steps": steps})})
    folder = layout.curricula.latest() if curriculum is None else Path(curriculum).expanduser()
    if folder is None:
        raise GproError(f"{layout.root} has no curriculum. Run `gpro-data build-curriculum`, or give --curriculum.")
    manifest = read_manifest(folder)
    spec = resolve_model(model or manifest.model, layout)

    ask, own_fit = manifest.ask, spec.ask.image_fit
    mined_fit = own_fit.model_copy(update={"max_pixels": ask.image_fit.max_pixels})
    if ask.image_fit != (own_fit if own_fit.square else mined_fit):
        log.warning("%s sizes images unlike the model that was mined, so its own rule is used.", spec.name)
        ask = ask.model_copy(update={"image_fit": own_fit})
    return TrainPlan(folder, manifest, spec, ask, config, layout)


def _read_log(folder: Path) -> list[dict[str, float]]:
    path = folder / "log.jsonl"
    return [json.loads(line) for line in path.read_bytes().splitlines()] if path.is_file() else []
