"""Saving and loading trained weights. Only safetensors are read, so loading runs no code."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..core.errors import GproError, first_line


def save_weights(path: Path, weights: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    path.touch()
    mode = path.stat().st_mode  # What the umask gives. safetensors would leave the file to its owner alone.
    try:
        save_file({name: weight.detach().cpu().contiguous() for name, weight in weights.items()}, path, metadata)
    except SafetensorError as error:
        raise GproError(
            f"Cannot write weights to {path.parent}. Check the disk's free space and your file size limit, then run "
            f"the command again ({first_line(error)})"
        ) from error
    path.chmod(mode)


@torch.no_grad()
def load_weights(path: Path, weights: Mapping[str, Tensor]) -> None:
    """Overwrite `weights`, which must be exactly those in the file."""
    try:
        with safe_open(path, "pt") as file:
            shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
            if shapes != {name: list(weight.shape) for name, weight in weights.items()}:
                raise GproError(f"{path} does not hold the weights that its checkpoint describes. Copy it again.")
            for name, weight in weights.items():
                weight.copy_(file.get_tensor(name))
    except (SafetensorError, FileNotFoundError) as error:
        raise GproError(f"{path} is missing or damaged ({first_line(error)}). Copy it again.") from error
