import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import gpro_data
from gpro_data.training import validation
from gpro_data.training.validation import Candidate, choose, validations_without_improvement
from support.training import colour_questions, train, weights, write_rows

GROUPS = [str(row) for row in range(200)]


def candidates(*scores, rows=200):
    """From (rows right, length) pairs."""
    return [
        Candidate(
            step=step,
            slow_paths=False,
            sample_routes=False,
            correct={row: row < right for row in range(rows)},
            length=length,
            route_shares={},
        )
        for step, (right, length) in enumerate(scores, -1)
    ]


@pytest.mark.parametrize(
    ("scores", "rows", "step"),
    [
        ([(80, 70), (26, 8)], 200, -1),
        ([(80, 5), (150, 23), (149, 18), (150, 23)], 200, 1),
        ([(80, 5), (150, 23), (140, 5)], 200, 0),
        ([(80, 70), (79, 70)], 200, -1),
        ([(3, 5), (4, 5), (2, 9)], 4, 1),
        ([(20, 5), (2, 5)], 20, -1),
    ],
    ids=[
        "harm",
        "shorter among equals",
        "accuracy first",
        "never below the start for nothing",
        "too few",
        "few, but clear harm",
    ],
)
def test_the_choice(scores, rows, step):
    assert choose(candidates(*scores, rows=rows), GROUPS).step == step


@pytest.mark.parametrize(("lost", "length", "step"), [(20, 50, 0), (20, 66, -1), (24, 50, -1)])
def test_a_clearly_shorter_stage_may_trail_by_one_standard_error(lost, length, step):
    start, trained = candidates((80, 70), (0, length))
    trained = trained.model_copy(update={"correct": {row: lost <= row < 80 + 16 for row in range(200)}})
    assert choose([start, trained], GROUPS).step == step


@pytest.mark.parametrize(("lost", "step"), [(14, 0), (16, -1)])
def test_the_wide_noise_of_few_rows_excuses_only_a_small_loss(lost, step):
    start, trained = candidates((36, 86), (0, 55), rows=80)
    trained = trained.model_copy(update={"correct": {row: lost <= row < 36 + 12 for row in range(80)}})
    assert -trained.minus(start, GROUPS).standard_error / 100 < trained.accuracy - start.accuracy
    assert choose([start, trained], GROUPS).step == step


@given(st.lists(st.tuples(st.integers(95, 105), st.integers(1, 30)), min_size=1, max_size=12))
def test_what_is_kept_is_near_the_best_and_below_the_start_only_if_shorter(scores):
    listed = candidates(*scores)
    kept = choose(listed, GROUPS)
    assert kept.accuracy >= listed[0].accuracy or kept.length < 0.9 * listed[0].length
    assert kept.accuracy >= max(each.accuracy for each in listed) - 0.0201
    assert kept in (listed[-1], choose(listed[:-1] or listed, GROUPS)), "weights that were deleted never win again"


def test_shorter_at_equal_accuracy_counts_as_improving():
    assert validations_without_improvement(candidates((100, 20), (100, 20), (90, 5))) == 2
    assert validations_without_improvement(candidates((100, 20), (100, 15), (90, 5))) == 1


@pytest.fixture
def rows(student, tmp_path):
    return write_rows(tmp_path / "rows", student, colour_questions(12, 0), colour_questions(40, 1))


@pytest.fixture
def scripted(monkeypatch):
    """Gives each (step, slow paths) so many right rows, and returns the weights that were measured at each step."""
    measured, measure = {}, validation.Validator._measure

    def script(right):
        def fake(self, step, slow_paths, sample_routes):
            measured[step] = {name.removeprefix("decoder."): w.clone() for name, w in self._trainer.weights().items()}
            correct = {row: row < right.get((step, slow_paths), 5) for row in range(40)}
            return measure(self, step, slow_paths, sample_routes).model_copy(update={"correct": correct, "length": 2})

        monkeypatch.setattr(validation.Validator, "_measure", fake)
        monkeypatch.setattr("gpro_data.training.stages.validation_steps", lambda steps, _: set(range(steps + 1)))
        return measured

    return script


@pytest.mark.parametrize(("step", "slow_paths"), [(0, False), (1, True)])
def test_the_best_stage_is_the_checkpoint_and_its_slow_paths_can_be_switched(
    rows, scripted, tmp_path, step, slow_paths
):
    measured = scripted({(step, slow_paths): 30})
    result = train(rows, tune="lora", ppo={"steps": 2})
    torch.testing.assert_close(weights(result), measured[step], atol=0, rtol=0)
    assert not list(tmp_path.glob("gpro-run/training/ppo-*/**/*.safetensors")), "the checkpoint is the one copy"
    assert result.outcome.ppo_step == step and result.outcome.gain.points == 62.5 and not result.outcome.gain.is_noise
    for switch, routed in ((None, slow_paths), (True, True), (False, False)):
        assert bool(gpro_data.load(result.checkpoint, slow_paths=switch).ask("Which?").routes) == routed
    data = gpro_data.write_charts(tmp_path / "charts.jsonl", 1)
    on, off = (gpro_data.evaluate(data=data, limit=1, against="none", slow_paths=each)[0] for each in (True, False))
    assert on.model.route_shares and not off.model.route_shares


def test_training_that_harms_the_model_hands_back_the_starting_model_and_says_so(student, tmp_path, cli, float32):
    questions = colour_questions(12, 0), colour_questions(60, 1)
    rows = write_rows(tmp_path / "rows", student, *questions, target="no")
    (tmp_path / "harm.toml").write_text("[warm_start]\nepochs = 20\ndecoder_learning_rate = 0.01")
    outcome = cli("train", "--curriculum", rows, "--tune", "plain-lora", "--config", "harm.toml")
    assert outcome.code == 0 and "Starting model (kept)" in outcome.out and "did not improve" in outcome.out
    trained, base = gpro_data.load("latest"), gpro_data.load(student, prompt="plain", max_new_tokens=4)
    assert trained.ask("Which?") == base.ask("Which?")


def test_ppo_stops_when_validation_has_stopped_improving(rows, scripted):
    scripted({(1, False): 20})
    result = train(rows, tune="plain-lora", ppo={"steps": 9, "patience": 2})
    assert len(result.ppo) == 3 and result.outcome.ppo_step == 1 and not result.outcome.stopped_early
