"""`export`: a checkpoint as a model or adapter that runs without gpro-data."""

import gc
import json
import shlex
import shutil
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal, get_args

import torch
from huggingface_hub import hf_hub_download, metadata_load
from huggingface_hub.errors import EntryNotFoundError
from torch import Tensor

from ...core.downloads import HUB_ERRORS
from ...core.errors import GproError, UsageError
from ...core.files import atomic_write
from ...core.layout import Layout, PathLike
from ...core.records import Question
from ...data.curriculum_folder import MANIFEST_FILE, read_examples, read_manifest
from ...models.backbone.four_bit import as_in_four_bits, quantization_settings
from ...models.catalog import LATEST_CHECKPOINT, ModelSpec, resolve_model
from ...models.checkpoint import DECODER_FILE, CheckpointDescription, public_name, read_checkpoint_description
from ...models.hub import config_file, model_folder
from ...models.loader import ModelLoader
from ...prompts.templates import render, student_message
from .check import CheckedAnswer, Reference, check_export, take_reference
from .files import (
    adapters_of,
    chat_template,
    generation_config,
    write_adapter,
    write_chat_template,
    write_json,
    write_merged,
    write_merged_stock,
    write_processor,
)

Format = Literal["merged", "peft"]


@dataclass(frozen=True)
class ValidationScore:
    accuracy: float
    length: float


@dataclass(frozen=True)
class ExportResult:
    """`score` is the export's and `whole_score` the checkpoint's, as far as training measured them."""

    folder: Path
    format: Format
    checkpoint: Path
    drops_slow_paths: bool
    validation_rows: int
    score: ValidationScore | None
    whole_score: ValidationScore | None
    checked: list[CheckedAnswer]


def export(
    model: PathLike = LATEST_CHECKPOINT,
    *,
    format: Format = "merged",
    out: PathLike | None = None,
    base: PathLike | None = None,
    workspace: PathLike | None = None,
) -> ExportResult:
    """Write a checkpoint, without its GPR modules, as a whole model (`merged`) or as a LoRA adapter (`peft`).

    `out` is a new or empty folder, by default under `exports` in the workspace. It appears only once stock
    transformers has loaded it and matched the checkpoint. `base` is as in `gpro_data.load`.
    """
    if format not in get_args(Format):
        raise UsageError("Give --format merged or peft.")
    layout = Layout.at(workspace)
    spec = resolve_model(model, layout, base=base)
    if spec.base is None:
        raise UsageError(f"{spec.name} is not a checkpoint, so it needs no export. Give --model a checkpoint.")
    description = read_checkpoint_description(checkpoint := Path(spec.location))
    curriculum = _find_curriculum(description.curriculum_id, layout, checkpoint)
    if description.tune == "gpr":
        command = ["gpro-data", "train", "--tune", "lora", "--model", spec.base.name]
        command += ["--curriculum", str(curriculum)] if curriculum else []
        command += ["--workspace", str(layout.root)] if workspace else []
        raise GproError(
            f"{checkpoint.name} has only GPR weights, and other programs have no GPR layers. To train a checkpoint "
            f"that can be exported, run: {shlex.join(command)}"
        )
    if description.tune == "full" and format == "peft":
        raise UsageError(f"{checkpoint.name} was trained with --tune full, so it has no adapter. Use --format merged.")
    if format == "merged" and _is_quantised(spec.base):
        raise UsageError(f"The files of {spec.base.name} are quantised, so nothing can be merged. Use --format peft.")
    folder = _free_folder(out or layout.root / "exports" / f"{checkpoint.name}-{format}")

    with atomic_write(folder) as draft:
        draft.mkdir()
        as_trained = spec.with_slow_paths(False).in_four_bits(description.four_bit)
        policy = ModelLoader().load(replace(as_trained, feature_folder=None))
        base_folder = model_folder(spec.base.location)
        reference = take_reference(policy, spec.ask, _validation_questions(curriculum))
        generation, template = generation_config(policy.backbone, spec.ask), chat_template(policy.backbone)
        adapters = adapters_of(policy.backbone)
        del policy  # Two copies of the model might not fit.
        gc.collect()
        torch.cuda.empty_cache()

        rounded = partial(_as_trained, reference, description.four_bit)
        if format == "peft":
            write_adapter(adapters, public_name(spec.base.location), draft)
        elif spec.is_stock:
            write_merged_stock(base_folder, adapters, rounded, draft)
        else:
            write_merged(base_folder, checkpoint / DECODER_FILE, rounded, draft)
        write_processor(base_folder, spec.ask.image_fit, draft)
        if template is not None:
            write_chat_template(template, draft)
        write_json(draft / "generation_config.json", generation)
        packed = description.four_bit and format == "peft"
        quantization = quantization_settings(str(base_folder), reference.dtype) if packed else None
        checked = check_export(draft, base_folder if format == "peft" else None, quantization, reference)
        rows = int(description.outcome.validation.get("rows", 0))
        scores = _scores(description, spec.slow_paths)
        result = ExportResult(folder, format, checkpoint, spec.slow_paths, rows, *scores, checked)
        _write_card(draft, result, description, spec.base, base_folder, quantization, reference.echoes_prompt)
    return result


def _is_quantised(model: ModelSpec) -> bool:
    return "quantization_config" in json.loads(config_file(model.location).read_bytes())


def _as_trained(reference: Reference, four_bit: bool, weight: Tensor) -> Tensor:
    """Adapters that were trained on 4-bit weights also make up for their rounding, so they are merged into those."""
    return as_in_four_bits(weight.to(reference.device, reference.dtype)).cpu() if four_bit else weight


def _free_folder(out: PathLike) -> Path:
    folder = Path(out).expanduser().resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} already exists, and nothing is overwritten. Give --out a new folder.")
    if folder == Path.cwd() or folder.is_mount():  # The finished folder is renamed into place.
        raise UsageError(f"The export cannot take the place of {folder}. Give --out a new folder inside it.")
    return folder


def _find_curriculum(curriculum_id: str, layout: Layout, checkpoint: Path) -> Path | None:
    for shelf in (layout.curricula, Layout(checkpoint.parent.parent).curricula):
        for folder in (shelf.latest(), *sorted(each.parent for each in shelf.folder.glob(f"*/{MANIFEST_FILE}"))):
            with suppress(GproError):  # Another curriculum may be damaged or deleted.
                if folder and read_manifest(folder).id == curriculum_id:
                    return folder
    return None


def _validation_questions(curriculum: Path | None) -> list[Question]:
    if curriculum is None:
        return []
    return [each.question for each in read_examples(curriculum, read_manifest(curriculum).files.get("validation", []))]


def _scores(
    description: CheckpointDescription, drops_slow_paths: bool
) -> tuple[ValidationScore | None, ValidationScore | None]:
    """Of the kept weights with the slow paths off, and as the checkpoint uses them."""
    kept, stages = description.outcome.validation, description.outcome.stages
    whole = ValidationScore(kept["accuracy"], kept["length"]) if "accuracy" in kept else None
    if not drops_slow_paths:
        return whole, whole
    twins = {stage.name.replace("slow paths on", "slow paths off") for stage in stages if stage.kept}
    off = (ValidationScore(each.accuracy, each.length) for each in stages if each.name in twins and not each.kept)
    return next(off, None), whole


def _base_file(location: str, folder: Path, name: str) -> Path | None:
    """Only a model's weights and settings are downloaded with it. Its snapshot's folder is named by its revision."""
    if not (folder / name).is_file() and not Path(location).is_dir():
        with suppress(*HUB_ERRORS, EntryNotFoundError):
            hf_hub_download(location, name, revision=folder.name)
    return folder / name if (folder / name).is_file() else None


def _write_card(
    draft: Path,
    result: ExportResult,
    description: CheckpointDescription,
    model: ModelSpec,
    base_folder: Path,
    quantization: dict[str, Any] | None,
    echoes_prompt: bool,
) -> None:
    base = model.location
    base_card, licence_file = (_base_file(base, base_folder, name) for name in ("README.md", "LICENSE"))
    if licence_file:
        shutil.copyfile(licence_file, draft / "LICENSE")
    metadata = {}
    with suppress(Exception):  # Whatever is wrong with someone else's card, the licence is then not known.
        metadata = (base_card and metadata_load(base_card)) or {}
    open_question = Question("QUESTION", ())
    prompts = [
        student_message(description.ask.prompt, question).text
        for question in (open_question, replace(open_question, choices=("FIRST OPTION", "SECOND OPTION")))
    ]
    card = render(
        files(__package__).joinpath("export_card.jinja").read_text(encoding="utf-8"),
        export=result,
        checkpoint=description,
        base=public_name(base),
        on_hub=not Path(base).is_dir(),
        licence={key: metadata[key] for key in ("license", "license_name", "license_link") if key in metadata},
        has_licence_file=licence_file is not None,
        prompts=prompts,
        is_stock=model.is_stock,
        quantization=quantization,
        echoes_prompt=echoes_prompt,
        prompt_literal=repr(prompts[0]),
    )
    (draft / "README.md").write_text(card + "\n", encoding="utf-8")
