"""What a run writes: the state that it resumes from, and the final checkpoint."""

import shutil
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from ..core.errors import GproError, first_line
from ..core.files import atomic_write
from ..core.model_places import note_place
from ..data.curriculum_folder import Example
from ..data.seen_rows import SEEN_FILE, SeenRows
from ..models.checkpoint import DESCRIPTION_FILE, CheckpointDescription, GPRShape, TrainOutcome, public_name
from ..models.weights import save_weights
from ..prompts.templates import render
from .config import TrainConfig
from .distributed import ProcessGroup, placed_like, whole
from .logs import CHECKPOINT_LOGS, LOG_FILE, VALIDATION_FILE, read_log, write_log
from .plan import TrainPlan

STATE_FILE = "state.safetensors"
_MOMENTS = ("step", "exp_avg", "exp_avg_sq")


@torch.no_grad()
def save_state(
    path: Path,
    weights: Mapping[str, nn.Parameter],
    optimizer: torch.optim.Optimizer | None,
    done: int,
    processes: ProcessGroup,
) -> None:
    """A finished phase needs no `optimizer`, which is two thirds of the size."""
    tensors: dict[str, Tensor] = {}
    for name, weight in weights.items():
        for part, tensor in {"weight": weight, **(optimizer.state.get(weight, {}) if optimizer else {})}.items():
            gathered = whole(tensor)
            if processes.is_main_process:
                tensors[f"{part}/{name}"] = gathered.cpu()
    if processes.is_main_process:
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


def publish_checkpoint(
    plan: TrainPlan,
    examples: Sequence[Example],
    config: TrainConfig,
    shape: GPRShape,
    weights: Path,
    sample_routes: bool,
    outcome: TrainOutcome,
) -> None:
    base = plan.model.base or plan.model
    description = CheckpointDescription(
        base_model=public_name(base.location),
        base_identity=base.identity,
        shape=shape,
        tune=config.tune,
        lora_rank=config.lora_rank if config.tune == "lora" else None,
        sample_routes=sample_routes,
        ask=plan.ask,
        curriculum_id=plan.manifest.id,
        train_config=config.model_dump(mode="json", exclude={"model"}),
        outcome=outcome,
    )
    template = files(__package__).joinpath("model_card.jinja").read_text(encoding="utf-8")
    card = render(template, checkpoint=description, curriculum=plan.manifest, on_hub=base.location == base.identity)
    logs = {
        "warm_start": plan.warm_start_folder / LOG_FILE,
        "ppo": plan.ppo_folder / LOG_FILE,
        "validation": plan.ppo_folder / VALIDATION_FILE,
    }
    seen = (SeenRows.of_checkpoint(Path(plan.model.location)) if plan.model.base else SeenRows()).adding(examples)
    note_place(plan.checkpoint.parent, base.identity, base.location)
    with atomic_write(plan.checkpoint) as draft:
        shutil.copytree(weights, draft)
        (draft / DESCRIPTION_FILE).write_text(description.model_dump_json(indent=2) + "\n", encoding="utf-8")
        (draft / "README.md").write_text(card + "\n", encoding="utf-8")
        for name, path in logs.items():
            write_log(draft / CHECKPOINT_LOGS[name], read_log(path))
        (draft / SEEN_FILE).write_text(seen.model_dump_json(), encoding="ascii")
