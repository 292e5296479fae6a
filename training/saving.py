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
from ..data.seen_rows import SEEN_FILE, SeenRows
from ..models.checkpoint import DESCRIPTION_FILE, CheckpointDescription, public_name
from ..models.weights import save_weights
from ..prompts.templates import render
from .distributed import ProcessGroup, placed_like, whole
from .logs import CHECKPOINT_LOGS, Record, write_log
from .plan import TrainPlan
from .trainer import Trainer
from .validation import Validator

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
    trainer: Trainer,
    validator: Validator,
    logs: Mapping[str, Sequence[Record]],
    stopped_early: str | None,
) -> None:
    base, config, best = plan.model.base or plan.model, trainer.config, validator.best
    description = CheckpointDescription(
        base_model=public_name(base.location),
        base_identity=base.weights_identity,
        shape=trainer.gpr.shape if trainer.gpr else None,
        slow_paths=best.slow_paths,
        tune=config.base_tune,
        lora_rank=config.lora_rank if config.base_tune == "lora" else None,
        lora_vision=bool(config.lora_vision),
        four_bit=base.four_bit,
        sample_routes=best.sample_routes,
        ask=plan.ask,
        curriculum_id=plan.manifest.id,
        parent=Path(plan.model.location).name if plan.model.base else None,
        train_config=config.model_dump(mode="json", exclude={"model"}),
        outcome=validator.outcome(stopped_early),
    )
    template = files(__package__).joinpath("model_card.jinja").read_text(encoding="utf-8")
    card = render(
        template, checkpoint=description, curriculum=plan.manifest, on_hub=base.location == base.weights_identity
    )
    seen = (SeenRows.of_checkpoint(Path(plan.model.location)) if plan.model.base else SeenRows()).adding(
        [*trainer.examples, *validator.examples]
    )
    note_place(plan.checkpoint.parent, base.weights_identity, base.location)
    with atomic_write(plan.checkpoint) as draft:
        shutil.copytree(validator.best_weights, draft)
        (draft / DESCRIPTION_FILE).write_text(description.model_dump_json(indent=2) + "\n", encoding="utf-8")
        (draft / "README.md").write_text(card + "\n", encoding="utf-8")
        for name, records in logs.items():
            write_log(draft / CHECKPOINT_LOGS[name], records)
        (draft / SEEN_FILE).write_text(seen.model_dump_json(), encoding="ascii")
