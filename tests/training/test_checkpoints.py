import json
import shutil

import pytest
import torch
import transformers

import gpro_data
from gpro_data.core.layout import Layout
from gpro_data.data.curriculum_folder import read_examples, read_manifest
from gpro_data.models.catalog import resolve_model
from support.datasets import noise_image
from support.training import train


@pytest.fixture(scope="module")
def _trained_once(curriculum, tmp_path_factory):
    return train(curriculum, tmp_path_factory.mktemp("trained")).checkpoint


@pytest.fixture
def checkpoint(_trained_once, tmp_path):
    """A copy, beside the note of where its base is."""
    return shutil.copytree(_trained_once.parent, tmp_path / "shelf") / _trained_once.name


def test_mine_loads_a_moved_checkpoint_and_asks_it_as_it_was_trained(curriculum, mined, tmp_path, query):
    checkpoint = shutil.move(train(curriculum, "other").checkpoint, tmp_path / "elsewhere")
    result = gpro_data.mine(checkpoint, rollouts=0)
    assert result.run.answered == 32
    counts = query(f"SELECT tokens, list_sum(route_counts) FROM attempts WHERE run_id = '{result.run.run_id}'")
    assert all(routed == 2 * tokens for tokens, routed in counts)
    assert len(query("SELECT DISTINCT settings->'ask' FROM runs")) == 1


def test_it_is_ready_to_upload(checkpoint, tmp_path_factory):
    from huggingface_hub import ModelCard

    files = [path for path in checkpoint.rglob("*") if path.is_file()]
    assert {path.suffix for path in files} == {".safetensors", ".json", ".jsonl", ".md"}
    assert not any(str(tmp_path_factory.getbasetemp()).encode() in path.read_bytes() for path in files)
    card = ModelCard.load(checkpoint / "README.md")
    assert card.data.library_name == "gpro-data" and "model-labelled" in card.text
    settings = json.loads((checkpoint / "gpro.json").read_text())["train_config"]
    assert settings["ppo"]["learning_rate"] == 3e-5 and settings["runtime"]["micro_batch_tokens"] == 1024


def test_stock_loaders_refuse_it(checkpoint):
    import peft

    for loader in (transformers.AutoModelForImageTextToText, peft.PeftConfig):
        with pytest.raises((OSError, ValueError)):
            loader.from_pretrained(checkpoint)


def test_on_another_machine_it_asks_for_its_base_and_checks_it(checkpoint, student, tmp_path):
    moved = shutil.move(checkpoint, tmp_path / "downloaded")
    with pytest.raises(gpro_data.GproError, match="base model, student0, was not found"):
        gpro_data.load(moved)
    other = shutil.copytree(student, tmp_path / "other")
    (other / "config.json").write_text((other / "config.json").read_text() + " ")
    with pytest.raises(gpro_data.GproError, match="not the model that this checkpoint was trained on"):
        gpro_data.load(moved, base=other)
    reply = gpro_data.load(moved, base=student).ask("How many?", noise_image(0))
    assert "".join(reply.pieces).strip() == reply.text and len(reply.routes) == reply.tokens
    assert gpro_data.load(moved).ask("How many?", noise_image(0)) == reply


def test_a_base_folder_named_like_an_alias_is_never_swapped_for_the_hubs_model(checkpoint, student, tmp_path):
    description = checkpoint / "gpro.json"
    description.write_text(json.dumps(json.loads(description.read_text()) | {"base_model": "qwen2.5-vl-7b"}))
    assert resolve_model(checkpoint, Layout.at(None)).base.location == str(student)
    with pytest.raises(gpro_data.GproError, match="was not found"):
        resolve_model(shutil.move(checkpoint, tmp_path / "alone"), Layout.at(None))


def test_one_from_the_hub_opens_by_its_id(checkpoint, student, tmp_path, monkeypatch):
    repository, commit = tmp_path / "hub" / "models--lab--gpr", "c" * 40
    shutil.copytree(checkpoint, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    assert gpro_data.load("lab/gpr", base=student).ask("Why?") == gpro_data.load(checkpoint).ask("Why?")


def test_damage_and_newer_formats_are_named(checkpoint, cli):
    (checkpoint / "gpr.safetensors").write_bytes(b"cut short")
    with pytest.raises(gpro_data.GproError, match="missing or damaged"):
        gpro_data.load(checkpoint)
    description = checkpoint / "gpro.json"
    description.write_text(json.dumps(json.loads(description.read_text()) | {"format_version": 99}))
    assert "Upgrade gpro-data" in cli("mine", "--model", checkpoint).err


@pytest.mark.parametrize("tune", ["lora", "full"])
def test_a_tuned_decoder_is_saved_loaded_and_leaves_the_shared_base_alone(curriculum, student, tune, float32):
    loader = gpro_data.ModelLoader()
    warm_start = {"epochs": 12, "decoder_learning_rate": 5e-3}
    decoder_alone = {"tune": tune, "without": ["perception", "reasoning"]}
    result = train(curriculum, **decoder_alone, warm_start=warm_start, ppo={"steps": 1}, loader=loader)
    assert result.warm_start[-1]["loss"] < 0.6 * result.warm_start[0]["loss"]
    assert "fast_share" not in result.ppo[-1] and not result.outcome.stopped_early
    questions = [
        example.question for example in read_examples(curriculum, read_manifest(curriculum).files["validation"])
    ]
    model = gpro_data.load(result.checkpoint)
    lengths = [model.ask(question.text, question.pictures[0].read()).tokens for question in questions]
    assert sum(lengths) / len(lengths) == pytest.approx(result.outcome.validation["length"]) != 2

    shared = loader.load(resolve_model(student, Layout.at(None))).backbone.stack.state_dict()
    torch.testing.assert_close(shared, gpro_data.load(student).policy.backbone.stack.state_dict(), atol=0, rtol=0)
    with pytest.raises(gpro_data.GproError, match=f"give --tune {tune}"):
        train(curriculum, model=result.checkpoint)
    further = train(curriculum, model=result.checkpoint, **decoder_alone, warm_start={"epochs": 0.5}, ppo={"steps": 0})
    assert further.warm_start[0]["loss"] < 0.7 * result.warm_start[0]["loss"]
