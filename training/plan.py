"""Everything that decides a run's weights, and the folders named after it. Free of torch, so mistakes are quick."""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..core.environment import read_environment
from ..core.errors import GproError, UsageError
from ..core.hashing import content_key
from ..core.layout import Layout, PathLike
from ..core.records import Grader
from ..core.settings import AskSettings
from ..data.curriculum_folder import Manifest, read_manifest
from ..data.graders import functions_for
from ..grading import grader_version
from ..models.catalog import FAMILY_NAMES, FOUR_BIT, ModelSpec, resolve_model
from ..models.checkpoint import read_checkpoint_description
from ..models.hub import config_file
from .config import GPRConfig, TrainConfig, with_defaults_for

log = logging.getLogger(__name__)

# Raise this when the same settings would train other weights, so that no finished run is taken for the new one.
ALGORITHM_VERSION = 6


@dataclass(frozen=True)
class TrainPlan:
    """`config` has every setting filled in but those of `runtime`, so that a changed default makes another run."""

    curriculum: Path
    manifest: Manifest
    model: ModelSpec
    ask: AskSettings
    config: TrainConfig
    layout: Layout
    functions: Mapping[str, Grader]  # What stands for each grading function that the curriculum names, by its key.
    given_graders: Sequence[str]

    def _key(self, *unrelated: str) -> str:
        config = self.config.model_dump(exclude={"runtime", "model", *unrelated})
        if "reward" in unrelated:
            config["without"] = [name for name in self.config.without if name != "calibration"]
        else:
            config["grader"] = " ".join([grader_version(), *(each.key for each in self.functions.values())])
        return content_key(ALGORITHM_VERSION, self.manifest.id, self.model.identity, self.ask.model_dump(), config)[:10]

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


def make_plan(
    layout: Layout,
    model: PathLike | None,
    curriculum: PathLike | None,
    config: TrainConfig,
    graders: Sequence[str] = (),
) -> TrainPlan:
    folder = layout.curricula.latest() if curriculum is None else Path(curriculum).expanduser().resolve()
    if folder is None:
        raise GproError(f"{layout.root} has no curriculum. Run `gpro-data build-curriculum`, or give --curriculum.")
    manifest = read_manifest(folder, layout)
    functions = functions_for(manifest.graders, graders, layout)
    if model is None and manifest.model_key and not Path(manifest.model).is_absolute():
        raise UsageError(f"The mined model was a folder called {manifest.model}. Give its folder or hub id as --model.")
    if model is None and Path(manifest.model).is_absolute() and not Path(manifest.model).exists():
        raise UsageError(f"The mined model was at {manifest.model}. Give its present folder or hub id as --model.")
    spec = resolve_model(model or manifest.model, layout)
    config = suited_to(spec, config)
    if config.model and (spec.base or spec).name != config.model:
        log.warning("These settings were written for %s, and the model is %s.", config.model, (spec.base or spec).name)
    if spec.base is not None:
        _check_continuable(Path(spec.location), config)

    ask, own_fit = manifest.ask, spec.ask.image_fit
    if not own_fit.admits(ask.image_fit):
        log.warning("%s sizes images unlike the model that was mined, so its own rule is used.", spec.name)
        ask = ask.model_copy(update={"image_fit": own_fit})
    held_rows = manifest.target_origins.get("held", 0)
    config = with_defaults_for(config, manifest.rows, _hidden_size(spec.base or spec), held_rows)
    return _in_its_precision(TrainPlan(folder, manifest, spec, ask, config, layout, functions, graders))


def suited_to(spec: ModelSpec, config: TrainConfig) -> TrainConfig:
    """The settings without what this model cannot have. A method that it cannot be trained by is refused."""
    if spec.four_bit and config.tune == "full":
        raise UsageError(f"{spec.name} runs in 4 bits here, and --tune full cannot change those. Use --tune lora.")
    if config.lora_vision is None and config.base_tune == "lora":
        if spec.base is not None and read_checkpoint_description(Path(spec.location)).lora_vision:
            config = config.changed(lora_vision=True)
        elif spec.is_stock:  # Its whole tower would have to learn.
            config = config.changed(lora_vision=False)
    if not spec.is_stock:
        return config
    if config.base_tune != "lora":
        raise UsageError(f"--tune {config.tune} needs a {FAMILY_NAMES} model. Use --tune lora for {spec.name}.")
    if config.ppo.advantages == "gae":
        raise UsageError(f'A value head needs a {FAMILY_NAMES} model. Set ppo.advantages = "group" for {spec.name}.')
    return config.changed(without=(*config.without, *config.paths))


def _in_its_precision(plan: TrainPlan) -> TrainPlan:
    """A run that was begun in 4 bits goes on in them, even on a larger GPU."""
    if plan.config.tune == "full":
        return plan
    if not read_environment().bits and not plan.warm_start_folder.exists():
        packed = replace(plan, model=replace(plan.model, identity=plan.model.weights_identity + FOUR_BIT))
        if packed.warm_start_folder.exists() or packed.checkpoint.exists():
            return replace(plan, model=plan.model.in_four_bits(True))
    return replace(plan, model=plan.model.fitted_to_gpu(for_lora=plan.config.base_tune == "lora"))


def _hidden_size(model: ModelSpec) -> int:
    config = json.loads(config_file(model.location).read_bytes())
    if size := (config | config.get("text_config", {})).get("hidden_size"):
        return int(size)
    from transformers import AutoConfig  # Some files leave out what is their class's default.

    return int(AutoConfig.from_pretrained(config_file(model.location)).get_text_config().hidden_size)


def _check_continuable(checkpoint: Path, config: TrainConfig) -> None:
    start = read_checkpoint_description(checkpoint)
    if start.tune != "gpr" and (start.tune, start.lora_rank or config.lora_rank) != (
        config.base_tune,
        config.lora_rank,
    ):
        rank = f" and lora_rank = {start.lora_rank}" if start.lora_rank else ""
        raise UsageError(f"{checkpoint} can be trained further only as it was begun: give --tune {start.tune}{rank}.")
    if start.lora_vision and config.lora_vision is False:
        raise UsageError(f"{checkpoint} has adapters on its vision tower. Leave out --no-lora-vision.")
    if start.shape and config.gpr != GPRConfig() and config.gpr.model_dump() != start.train_config.get("gpr"):
        raise UsageError(f"{checkpoint} already has GPR modules, whose shape cannot change. Leave out [gpr].")
    if start.paths and start.paths != config.paths:
        raise UsageError(
            f"{checkpoint} has these slow paths: {', '.join(start.paths)}. Make --tune and --without agree with that."
        )
