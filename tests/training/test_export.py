import json
import re
import shutil
import tarfile
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image
from released.make import ARCHIVE
from safetensors.torch import load_file

from gpro_data.core.errors import GproError
from gpro_data.core.layout import Layout
from gpro_data.data.images.pixels import prepare_image
from gpro_data.models.backbone.lora import tuned_weights, with_lora
from gpro_data.models.backbone.model import load_backbone
from gpro_data.models.catalog import resolve_model
from gpro_data.models.checkpoint import DECODER_FILE, CheckpointDescription, StageScore, TrainOutcome
from gpro_data.models.weights import save_weights
from gpro_data.training.export import build, check, files
from gpro_data.training.export.build import export
from support.datasets import picture
from support.tiny_models import (
    tiny_gemma4,
    tiny_llava,
    tiny_paligemma,
    tiny_qwen,
    tiny_qwen3,
    tiny_qwen35,
    tiny_smolvlm,
)
from support.training import colour_questions, train, write_rows

pytestmark = pytest.mark.usefixtures("float32")


chart_questions = cache(check._chart_questions)
MODELS = {
    "smolvlm": tiny_smolvlm,
    "qwen2.5": tiny_qwen,
    "qwen3": tiny_qwen3,
    "qwen3.5": tiny_qwen35,
    "gemma-4-e2b": tiny_gemma4,
    "gemma-4-12b": partial(tiny_gemma4, "12b"),
    "llava": tiny_llava,
    "paligemma": tiny_paligemma,
}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    """As they are published: in bfloat16, in several files, and with settings that sample."""

    @cache
    def saved(name):
        folder = tmp_path_factory.mktemp("base")
        model, processor = MODELS[name]()
        model.generation_config.update(do_sample=True, temperature=5.0, repetition_penalty=3.0)
        model.bfloat16().save_pretrained(folder, max_shard_size="200KB")
        processor.save_pretrained(folder)
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"_name_or_path": str(folder)}))
        (folder / "README.md").write_text("---\nlicense: other\nlicense_name: research-only\n---\n")
        return folder

    return saved


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    """Collecting garbage and drawing the same two charts would take half of each export's time."""
    monkeypatch.setattr(build, "gc", SimpleNamespace(collect=lambda: 0))
    monkeypatch.setattr(check, "_chart_questions", chart_questions)


def small_budget(spec):
    fit = spec.ask.image_fit
    return None if fit.square else 200_000 if fit.fill else 20_000


def write_checkpoint(base, tune="lora", vision=False, spread=0.05, outcome=None):
    """Random changes to every trained weight, so that one which is lost or misplaced shows."""
    spec, folder = resolve_model(base, Layout.at(None)), Path("checkpoint")
    backbone = load_backbone(spec)
    torch.manual_seed(0)  # New adapters are random too.
    weights = tuned_weights(with_lora(backbone, 4, vision=vision) if tune == "lora" else backbone, tune)
    folder.mkdir()
    save_weights(folder / DECODER_FILE, {name: w + spread * torch.randn_like(w) for name, w in weights.items()})
    description = CheckpointDescription(
        base_model=str(base),
        base_identity=spec.weights_identity,
        shape=None,
        tune=tune,
        lora_rank=4 if tune == "lora" else None,
        lora_vision=vision,
        four_bit=spec.four_bit,
        sample_routes=False,
        ask=spec.asked("think", 6, small_budget(spec)),
        curriculum_id="gone",
        train_config={},
        outcome=outcome or TrainOutcome(),
    )
    (folder / "gpro.json").write_text(description.model_dump_json())
    return folder


def run_card(folder, base, monkeypatch):
    code = "".join(re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL))
    assert "gpro" not in code and "assert answer(" in code
    with monkeypatch.context() as patch:
        patch.chdir(folder)
        exec(code.replace("FOLDER_OF_THE_BASE_MODEL", str(base)), names := {})
    assert len(names["check"]["rows"]) == 2
    return names


@pytest.mark.parametrize(
    ("family", "tune", "format"),
    [
        *((family, "lora", "merged") for family in MODELS),
        *((family, "lora", "peft") for family in ("smolvlm", "qwen2.5", "gemma-4-e2b", "llava")),
        *((family, "full", "merged") for family in ("smolvlm", "qwen3.5")),
    ],
)
def test_the_cards_code_answers_as_the_checkpoint_does(bases, family, tune, format, monkeypatch, tmp_path):
    checkpoint = write_checkpoint(bases(family), tune, vision=tune == "lora")
    result = export(checkpoint, format=format, out="out")
    card = run_card(result.folder, bases(family), monkeypatch)
    assert [row["answer"] for row in card["check"]["rows"]] == [each.answer for each in result.checked]
    assert any(each.same for each in result.checked)
    assert "licence is research-only" in (result.folder / "README.md").read_text()
    for file in filter(Path.is_file, result.folder.rglob("*")):
        assert str(tmp_path.parent).encode() not in file.read_bytes(), file


@pytest.mark.parametrize(("family", "format"), [("qwen2.5", "merged"), ("qwen2.5", "peft"), ("llava", "merged")])
def test_an_export_keeps_the_rounding_of_a_4_bit_base(bases, family, format, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("GPRO_BITS", "4")
        checkpoint = write_checkpoint(bases(family))
    result = export(checkpoint, format=format)
    assert any(each.same for each in result.checked)
    model = run_card(result.folder, bases(family), monkeypatch)["model"]
    assert getattr(model, "is_loaded_in_4bit", False) == (format == "peft")
    if format == "merged":
        monkeypatch.setattr(build, "as_in_four_bits", lambda weight: weight)
        with pytest.raises(GproError, match="is not the checkpoint's"):
            export(checkpoint, out="unrounded")


@pytest.mark.parametrize("family", ["smolvlm", "qwen2.5", "qwen3", "gemma-4-e2b"])
def test_the_processor_gives_the_pixels_of_training_for_any_shape(bases, family, tmp_path):
    spec = resolve_model(bases(family), Layout.at(None))
    fit = spec.asked(max_pixels=small_budget(spec) and 2 * small_budget(spec)).image_fit
    files.write_processor(bases(family), fit, tmp_path)
    exported, stock = (hf.AutoProcessor.from_pretrained(each).image_processor for each in (tmp_path, bases(family)))
    rng = np.random.default_rng(0)
    for shape in [(64, 64), (9, 14), (31, 900), (700, 45), *rng.integers(20, 600, (12, 2))]:
        image = Image.fromarray(rng.integers(64, 192, (*shape, 3), dtype=np.uint8))
        as_it_is = {"do_resize": False} | ({"do_image_splitting": False} if fit.square else {})
        as_it_is |= {"max_soft_tokens": 140} if fit.fill else {}
        trained_on = stock([prepare_image(picture(image), fit)], return_tensors="pt", **as_it_is)["pixel_values"]
        two_levels = 2.01 / 255 / min(stock.image_std)  # Pillow and torchvision round differently.
        found = exported([image], return_tensors="pt")["pixel_values"]
        torch.testing.assert_close(found, trained_on, rtol=0, atol=two_levels)


@pytest.mark.parametrize("format", ["merged", "peft"])
def test_bfloat16_rounding_passes_the_check(bases, format, monkeypatch):
    monkeypatch.setenv("GPRO_DTYPE", "bfloat16")
    result = export(write_checkpoint(bases("qwen2.5")), format=format)
    assert run_card(result.folder, bases("qwen2.5"), monkeypatch)["model"].dtype == torch.bfloat16


def test_a_wrong_merge_fails_although_it_is_too_small_to_change_an_answer(bases, monkeypatch):
    monkeypatch.setenv("GPRO_DTYPE", "bfloat16")
    checkpoint = write_checkpoint(bases("smolvlm"), spread=0.002)
    monkeypatch.setattr(files, "merged_weight", lambda weight, down, up: weight + up @ down)
    with pytest.raises(GproError, match=r"weight .* is not the checkpoint's"):
        export(checkpoint, out="shared/out")
    assert list(Path("shared").iterdir()) == []


@pytest.mark.parametrize(
    ("module", "part", "spoil", "message"),
    [
        (files, "_image_settings", lambda _: {}, "writes a prompt differently"),
        (build, "generation_config", lambda right: right | {"max_new_tokens": 2}, "answers"),
    ],
)
def test_wrong_settings_fail_the_check(bases, monkeypatch, module, part, spoil, message):
    right = getattr(module, part)
    monkeypatch.setattr(module, part, lambda *arguments: spoil(right(*arguments)))
    with pytest.raises(GproError, match=message):
        export(write_checkpoint(bases("smolvlm")), out="out")
    assert not Path("out").exists()


def test_a_trained_checkpoint_is_checked_on_validation_rows_that_stay_private(bases, cli, monkeypatch):
    monkeypatch.setattr(check, "VALIDATION_ROWS", 2)
    rows = write_rows(Path("gpro-run/curricula/rows"), bases("qwen2.5"), colour_questions(4, 0), colour_questions(3, 1))
    trained = train(rows, tune="lora", warm_start={"epochs": 1}, ppo={"steps": 0})
    result = cli("export", "--json").json
    assert [each["generated"] for each in result["checked"]] == [False, False, True, True]
    (off,) = (stage for stage in trained.outcome.stages if stage.name.endswith("slow paths off"))
    assert result["score"] == {"accuracy": off.accuracy, "length": off.length}
    written = [file for file in Path(result["folder"]).rglob("*") if file.is_file()]
    assert not any(b"this colour" in file.read_bytes() for file in written)
    assert sorted(file.name for file in written if file.suffix == ".png") == ["chart-1.png", "chart-2.png"]

    # As if the slow paths had won.
    description = json.loads((trained.checkpoint / "gpro.json").read_text())
    stages = [
        StageScore(name=stage.name, accuracy=accuracy, length=3, kept=accuracy == 0.75).model_dump()
        for stage, accuracy in zip(trained.outcome.stages, (0.25, 0.5, 0.75), strict=True)
    ]
    outcome = {"stages": stages, "validation": {"rows": 4, "accuracy": 0.75, "length": 3}}
    (trained.checkpoint / "gpro.json").write_text(json.dumps(description | {"slow_paths": True, "outcome": outcome}))
    said = cli("export", "--out", "second").out
    assert "The export scored 50.0%" in said and "the checkpoint scored 75.0%" in said
    card = Path("second/README.md").read_text()
    assert "| The base model | 25.0% | 3.0 |\n| This export | 50.0% | 3.0 |\n| The whole checkpoint" in card


def test_released_checkpoints_are_exported_or_refused(tmp_path):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    checkpoints = json.loads(Path("expected.json").read_text(encoding="utf-8"))["checkpoints"]
    result = export(checkpoints["lora"], base="student")
    assert all(each.same for each in result.checked) and not result.checked[0].generated
    assert result.drops_slow_paths and result.score is None
    before, after = (load_file(folder / "model.safetensors") for folder in (Path("student"), result.folder))
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {name for name in before if re.search(r"layers\.\d+\..*_proj\.weight", name)}
    with pytest.raises(GproError, match=r"only GPR weights.*gpro-data train --tune lora .*--curriculum"):
        export(checkpoints["gpr"], base="student")


def test_nothing_is_overwritten_and_bad_requests_are_explained(bases, cli):
    checkpoint = write_checkpoint(bases("smolvlm"), "full")
    kept = shutil.copytree(checkpoint, Path("mine"))
    for arguments, message in [
        (["--out", kept], "nothing is overwritten"),
        (["--out", kept / "gpro.json"], "nothing is overwritten"),
        (["--format", "peft"], "has no adapter"),
        (["--model", bases("smolvlm")], "is not a checkpoint"),
    ]:
        outcome = cli("export", "--model", checkpoint, *arguments)
        assert outcome.code == 2 and message in outcome.err
    assert {f.name: f.read_bytes() for f in kept.iterdir()} == {f.name: f.read_bytes() for f in checkpoint.iterdir()}
