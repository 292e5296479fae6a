"""The newer families, from their aliases to a trained checkpoint. Their arithmetic is in test_invariants.py."""

import pytest

import gpro_data
from gpro_data.core.errors import UsageError
from gpro_data.core.layout import Layout
from gpro_data.core.settings import ImageFit
from gpro_data.models.backbone.families import FAMILIES
from gpro_data.models.catalog import ALIASES, family_of, resolve_model
from support.datasets import noise_image
from support.tiny_models import tiny_gemma4, tiny_qwen35
from support.training import colour_questions, gradient_norms, train, write_rows


def test_every_alias_has_a_family_and_experts_have_none():
    assert {family_of({"model_type": alias.model_type}) for alias in ALIASES.values()} == set(FAMILIES) - {None}
    assert family_of({"model_type": "gemma4", "text_config": {"enable_moe_block": True}}) is None


def test_gemma_gets_only_the_pixel_budgets_that_it_was_trained_with():
    spec = resolve_model("gemma-4-e4b", Layout.at(None))
    budgets = [spec.asked(max_pixels=pixels).image_fit.max_pixels // 48**2 for pixels in (None, 200_000, 10**8)]
    assert budgets == [280, 70, 1120]
    with pytest.raises(UsageError, match="at least 161,280"):
        spec.asked(max_pixels=100_000)
    assert ImageFit(max_pixels=1).model_dump().keys() == {"max_pixels", "multiple", "square"}, "stored keys stand"


@pytest.mark.parametrize(("make", "tune"), [(tiny_qwen35, "lora"), (tiny_gemma4, "full")])
def test_it_trains_with_gpr_modules_in_bfloat16(make, tune, tmp_path, monkeypatch):
    monkeypatch.setenv("GPRO_DTYPE", "bfloat16")
    monkeypatch.setattr("gpro_data.training.stages.announce", lambda *given: None)
    for part in make():
        part.save_pretrained(tmp_path / "base")
    rows = write_rows(tmp_path / "rows", tmp_path / "base", colour_questions(2, 0))
    steps = {"warm_start": {"epochs": 2, "gpr_epochs": 1, "batch_size": 2}, "ppo": {"steps": 1, "batch_size": 1}}
    result = train(rows, tune=tune, **steps)
    assert len(gradient_norms(result)) == 4 and all(norm > 0 for norm in gradient_norms(result))
    assert gpro_data.load(result.checkpoint, slow_paths=True).ask("What?", noise_image(0)).routes
