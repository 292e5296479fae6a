"""A phase's weights and optimiser state, in one file that any number of processes can resume from."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from ..core.errors import GproError, first_line
from ..core.files import atomic_write
from ..models.checkpoints import save_weights
from .sharding import placed_like, whole
from .team import Team

STATE_FILE = "state.safetensors"
_MOMENTS = ("step", "exp_avg", "exp_avg_sq")


@torch.no_grad()
def save_state(
    path: Path, weights: Mapping[str, nn.Parameter], optimizer: torch.optim.Optimizer | None, done: int, team: Team
) -> None:
    """A finished phase needs no `optimizer`, which is two thirds of the size."""
    tensors: dict[str, Tensor] = {}
    for name, weight in weights.items():
        for part, tensor in {"weight": weight, **(optimizer.state.get(weight, {}) if optimizer else {})}.items():
            gathered = whole(tensor)
            if team.leads:
                tensors[f"{part}/{name}"] = gathered.cpu()
    if team.leads:
        for leftover in path.parent.glob(f".{path.name}.*.partial"):  # Of a process killed while saving.
            leftover.unlink()
        with atomic_write(path) as draft:
            save_weights(draft, tensors, {"steps_done": str(done)})


@torch.no_grad()
def restore_state(path: Path, weights: Mapping[str, nn.Parameter], optimizer: torch.optim.Optimizer) -> int:
    """Returns the number of steps done."""
    try:
        with safe_open(path, "pt") as file:
            saved = set(file.keys())
            for name, weight in weights.items():
                weight.copy_(placed_like(file.get_tensor(f"weight/{name}"), weight))
                if f"step/{name}" in saved:
                    optimizer.state[weight] = {p: placed_like(file.get_tensor(f"{p}/{name}"), weight) for p in _MOMENTS}
            return int(file.metadata()["steps_done"])
    except SafetensorError as error:
        raise GproError(
            f"{path} is damaged ({first_line(error)}). Restore it, or delete it to redo that phase."
        ) from error
