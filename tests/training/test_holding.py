"""A held response may be wrong, so the warm start must learn its ending and none of its words."""

from functools import partial

import pytest
import torch

from gpro_data import TrainConfig
from gpro_data.core.layout import Layout
from gpro_data.data.curriculum_folder import HeldResponse
from gpro_data.training.plan import make_plan
from gpro_data.training.warm_start import Target, WarmStart, token_weights
from support.training import Killed, colour_questions, gradient_norms, train, weights, write_rows

SAID = "2 + 2 = 5\nIt is 5."
WARM_START = {"tune": "lora", "ppo": {"steps": 0, "validations": 0}}


@pytest.fixture
def holding(student, tmp_path, float32):
    def write(shortened):
        held = HeldResponse(SAID, shortened)
        return write_rows(tmp_path / "held", student, colour_questions(12, 0), max_new_tokens=32, held=held)

    return write


def test_the_words_of_a_held_response_are_not_learned(holding):
    first = train(holding(None), **WARM_START).warm_start[0]
    assert first["loss"] == pytest.approx(0, abs=1e-5) and first["gradient_norm"] == pytest.approx(0, abs=1e-4)


def test_it_learns_to_stop_after_the_line_that_finds_the_answer(holding, monkeypatch):
    seen, real_targets = [], WarmStart._targets

    def watched(phase, step):
        seen.append((phase._trainer.reader.tokenizer, (targets := real_targets(phase, step))[0]))
        return targets

    monkeypatch.setattr(WarmStart, "_targets", watched)
    warm_start = {"epochs": 8, "gpr_epochs": 0, "decoder_learning_rate": 3e-3}
    steps = train(holding("2 + 2 = 5"), warm_start=warm_start, **WARM_START).warm_start
    tokenizer, target = seen[0]
    assert "".join(tokenizer.pieces(target.tokens[: target.held])) == "2 + 2 = 5\n"
    assert target.tokens[target.held :] == tokenizer.response("")
    assert 0 < steps[-1]["loss"] < steps[0]["loss"]


def test_a_killed_run_holds_to_the_same_start_and_small_passes_give_the_same_update(holding, monkeypatch):
    run, real_step = partial(train, holding("2 + 2 = 5"), warm_start={"epochs": 3}, **WARM_START), WarmStart.step
    unbroken = run("unbroken")

    def dying_step(phase, step):
        if step == 2:
            raise Killed
        return real_step(phase, step)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(WarmStart, "step", dying_step)
        run("broken")
    torch.testing.assert_close(weights(run("broken")), weights(unbroken), atol=0, rtol=0)

    monkeypatch.setattr("gpro_data.models.scoring.LOGITS_AT_ONCE", 10_000)
    split = run("split", runtime={"micro_batch_tokens": 300, "gradient_checkpointing": True})
    assert gradient_norms(split) == pytest.approx(gradient_norms(unbroken), rel=1e-2, abs=1e-5)


@pytest.mark.parametrize(("asked", "vision"), [({}, False), ({"lora_vision": True}, True)])
def test_a_curriculum_that_mostly_holds_gets_a_light_warm_start(holding, asked, vision):
    config = make_plan(Layout.at(None), None, holding(None), TrainConfig(**asked)).config
    assert (config.lora_vision, config.warm_start.epochs, config.warm_start.batch_size) == (vision, 2, 8)


def test_the_choice_to_work_counts_most_and_dropping_the_working_costs_more_than_keeping_it():
    bare, worked = Target(None, 1, [7, 8, 9], seed=0), Target(None, 1, [4, 5, 6, 9], seed=0, held=3)
    assert token_weights([bare, worked]).tolist() == [5, 1, 1, 10, 2, 2, 1]


def test_the_papers_method_learns_the_targets_instead(holding):
    assert train(holding(None), ppo={"steps": 0, "validations": 0}).warm_start[0]["loss"] > 0.1


@pytest.mark.parametrize("phase", [{"epochs": 0.1, "gpr_epochs": 0}, {"epochs": 0, "gpr_epochs": 0.1}])
@pytest.mark.parametrize("moved", ["decoder", "vision", "neither"])
def test_each_phase_pulls_back_to_the_start_whichever_adapters_have_moved(holding, monkeypatch, moved, phase):
    real_step = WarmStart.step

    def step_from_elsewhere(phase, step):
        with torch.no_grad():
            for name, weight in phase._trainer.base_weights.items():
                if "lora_B" in name and moved == ("vision" if name.startswith("vision.") else "decoder"):
                    weight.normal_(std=0.5, generator=torch.Generator().manual_seed(0))
        phase._trainer.reader.forget()
        phase._trainer.reader.images.forget()
        return real_step(phase, step)

    monkeypatch.setattr(WarmStart, "step", step_from_elsewhere)
    (first,) = train(holding(None), lora_vision=True, warm_start=phase, **WARM_START).warm_start
    assert (first["loss"] > 1e-4) == (moved != "neither")
