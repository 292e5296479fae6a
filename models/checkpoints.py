"""Saving and loading GPR weights. Only safetensors and JSON are read, so loading runs no code."""

from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from ..core.errors import GproError, first_line
from ..core.files import atomic_write
from .checkpoint_format import DESCRIPTION_FILE, WEIGHTS_FILE, CheckpointDescription, GPRShape
from .gpr import GPRModules


def save_checkpoint(folder: Path, gpr: GPRModules, description: CheckpointDescription) -> None:
    with atomic_write(folder) as draft:
        draft.mkdir()
        save_file(gpr.state_dict(), draft / WEIGHTS_FILE)
        (draft / DESCRIPTION_FILE).write_text(description.model_dump_json(indent=2) + "\n", encoding="utf-8")


def load_gpr(folder: Path, shape: GPRShape) -> GPRModules:
    gpr = GPRModules(shape)
    try:
        gpr.load_state_dict(load_file(folder / WEIGHTS_FILE))
    except (SafetensorError, RuntimeError) as error:
        raise GproError(f"{folder / WEIGHTS_FILE} is damaged ({first_line(error)}). Copy it again.") from error
    return gpr
