"""What a checkpoint folder holds, and where its base model is. Free of torch, so that recognising one is quick."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field

from ..core.layout import Layout
from ..core.settings import AskSettings, StrictModel, read_description
from ..core.statistics import Difference

FORMAT_VERSION = 2
# Not config.json and model.safetensors: a stock loader must fail here, not quietly load the base alone.
DESCRIPTION_FILE = "gpro.json"
WEIGHTS_FILE = "gpr.safetensors"
DECODER_FILE = "decoder.safetensors"
HEAD_SIZE = 16

SlowPath = Literal["perception", "reasoning"]
Tune = Literal["gpr", "lora", "full"]


class GPRShape(StrictModel):
    hidden_size: int = Field(gt=0)
    layers: tuple[int, ...] = Field(min_length=1)
    path_width: int = Field(gt=0, multiple_of=HEAD_SIZE)
    controller_width: int = Field(gt=0, multiple_of=HEAD_SIZE)
    window: int = Field(default=32, gt=1)
    paths: tuple[SlowPath, ...] = ("perception", "reasoning")

    @classmethod
    def for_decoder(cls, hidden_size: int, layer_count: int, spacing: int = 2) -> Self:
        """The widths grow with the model, as far as lets a 7B model train on a 24 GB card."""
        return cls(
            hidden_size=hidden_size,
            layers=tuple(range(min(spacing, layer_count) - 1, layer_count, spacing)),
            path_width=min(256, 64 * max(1, hidden_size // 512)),
            controller_width=32 * max(1, hidden_size // 1024),
        )


class StageScore(StrictModel):
    """One stage of training on the validation rows. `change` is its accuracy minus that of the stage `against`."""

    name: str
    accuracy: float
    length: float
    kept: bool
    against: str | None = None
    change: Difference | None = None


class TrainOutcome(StrictModel):
    """How training went. `ppo_step` is the step whose weights were kept; 0 is the warm start."""

    ppo_step: int | None = None
    validation: dict[str, float] = {}  # Of the kept weights.
    stopped_early: str | None = None
    stages: tuple[StageScore, ...] = ()  # The starting model comes first.
    gain: Difference | None = None  # Of the kept weights over the starting model.
    note: str | None = None  # What a reader of these scores must know.


class CheckpointDescription(StrictModel):
    format_version: int = FORMAT_VERSION
    base_model: str
    base_identity: str
    shape: GPRShape | None
    slow_paths: bool = True  # Whether the GPR modules are used, unless the user says otherwise.
    tune: Tune
    lora_rank: int | None = Field(gt=0)
    lora_vision: bool = False
    four_bit: bool = False  # Whether the base model was in 4 bits while it was trained.
    sample_routes: bool
    ask: AskSettings
    curriculum_id: str
    parent: str | None = None  # The name of the checkpoint that training started from.
    train_config: dict[str, Any]
    outcome: TrainOutcome

    @property
    def paths(self) -> tuple[SlowPath, ...]:
        """Format 1 gives plain LoRA a shape without paths."""
        return self.shape.paths if self.shape else ()


def read_checkpoint_description(folder: Path) -> CheckpointDescription:
    return read_description(folder / DESCRIPTION_FILE, CheckpointDescription, FORMAT_VERSION)


def checkpoint_history(layout: Layout) -> list[tuple[Path, CheckpointDescription]]:
    """The latest checkpoint, after those that it was trained from, as far as they are still beside it."""
    history: dict[Path, CheckpointDescription] = {}
    folder = layout.checkpoints.latest()
    while folder and folder not in history and (folder / DESCRIPTION_FILE).is_file():
        history[folder] = read_checkpoint_description(folder)
        folder = folder.parent / parent if (parent := history[folder].parent) else None
    return list(history.items())[::-1]


def public_name(location: str) -> str:
    """A hub id as it is, and a folder by its name alone."""
    return Path(location).name if Path(location).is_absolute() else location
