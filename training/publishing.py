"""Writing the final checkpoint, ready to be uploaded to a hub."""

import shutil
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

from ..core.files import atomic_write
from ..data.curriculum_folder import Lesson
from ..data.seen_rows import SEEN_FILE, SeenRows
from ..models.bases import note_base, public_name
from ..models.checkpoint_format import DESCRIPTION_FILE, CheckpointDescription, GPRShape, TrainOutcome
from ..prompts.templates import render
from .config import TrainConfig
from .logs import CHECKPOINT_LOGS, LOG_FILE, VALIDATION_FILE, read_log, write_log
from .plan import TrainPlan


def publish_checkpoint(
    plan: TrainPlan,
    lessons: Sequence[Lesson],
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
    seen = (SeenRows.of_checkpoint(Path(plan.model.location)) if plan.model.base else SeenRows()).adding(lessons)
    note_base(plan.checkpoint, base.identity, base.location)
    with atomic_write(plan.checkpoint) as draft:
        shutil.copytree(weights, draft)
        (draft / DESCRIPTION_FILE).write_text(description.model_dump_json(indent=2) + "\n", encoding="utf-8")
        (draft / "README.md").write_text(card + "\n", encoding="utf-8")
        for name, path in logs.items():
            write_log(draft / CHECKPOINT_LOGS[name], read_log(path))
        (draft / SEEN_FILE).write_text(seen.model_dump_json(), encoding="ascii")
