"""What a checkpoint folder holds. Free of torch, so that a checkpoint can be recognised cheaply."""

from pathlib import Path
from typing import Any, Self

from pydantic import Field

from ..core.formats import read_description
from ..core.settings import AskSettings, StrictModel

FORMAT_VERSION = 1
# Not config.json and model.safetensors: a stock loader must fail here, not quietly load the base alone.
DESCRIPTION_FILE = "gpro.json"
WEIGHTS_FILE = "gpr.safetensors"
HEAD_SIZE = 16


class GPRShape(StrictModel):
    hidden_size: int = Field(gt=0)
    layers: tuple[int, ...] = Field(min_length=1)
    path_width: int = Field(gt=0, multiple_of=HEAD_SIZE)
    controller_width: int = Field(gt=0, multiple_of=HEAD_SIZE)
    window: int = Field(default=32, gt=1)

    @classmethod
    def for_decoder(cls, hidden_size: int, layer_count: int) -> Self:
        """Alternate layers, with widths that grow with the model."""
        return cls(
            hidden_size=hidden_size,
            layers=tuple(range(1, layer_count, 2)),
            path_width=64 * max(1, hidden_size // 512),
            controller_width=32 * max(1, hidden_size // 1024),
        )


class CheckpointDescription(StrictModel):
    format_version: int = FORMAT_VERSION
    base_model: str
    base_identity: str
    shape: GPRShape
    sample_routes: bool
    ask: AskSettings
    curriculum_id: str
    train_config: dict[str, Any]


def read_checkpoint_description(folder: Path) -> CheckpointDescription:
    return read_description(folder / DESCRIPTION_FILE, CheckpointDescription, FORMAT_VERSION)
