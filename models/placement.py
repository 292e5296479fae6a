"""Whether a model can run on this machine, decided before anything large is downloaded or loaded."""

from dataclasses import dataclass

import torch

from ..core.downloads import size_text
from ..core.environment import read_environment
from ..core.errors import GproError
from .catalog import ALIASES, ModelSpec
from .devices import free_bytes, pick_device, pick_dtype
from .hub import parameter_count

# Past this, a CPU takes minutes a row.
MAX_CPU_PARAMETERS = 2.5e9
WORKING_ROOM = 1.15


@dataclass(frozen=True)
class Placement:
    device: torch.device
    dtype: torch.dtype
    needed_bytes: int
    free_bytes: int

    def __str__(self) -> str:
        return (
            f"on {self.device} in {str(self.dtype).removeprefix('torch.')}: it needs at least "
            f"{size_text(self.needed_bytes)}, and {size_text(self.free_bytes)} is free"
        )


def place_model(spec: ModelSpec) -> Placement:
    spec, device = spec.base or spec, pick_device()
    parameters = ALIASES[spec.name].billions * 1e9 if spec.name in ALIASES else parameter_count(spec.location)
    dtype = pick_dtype(device)
    placement = Placement(device, dtype, round(WORKING_ROOM * parameters * dtype.itemsize), free_bytes(device))
    if device.type == "cpu" and parameters > MAX_CPU_PARAMETERS and read_environment().device is None:
        raise GproError(
            f"{spec.name} needs a GPU with {size_text(2 * WORKING_ROOM * parameters)} or more, and this machine has "
            "none. Mine through one with --server URL, try --model smolvlm-256m, or set GPRO_DEVICE=cpu to wait "
            "minutes a row."
        )
    if placement.needed_bytes > placement.free_bytes:
        raise GproError(
            f"{spec.name} does not fit {placement}. Use a smaller model, or serve this one on several GPUs and "
            "give --server URL."
        )
    return placement
