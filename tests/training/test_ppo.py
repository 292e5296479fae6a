import logging
from dataclasses import replace

import pytest
import torch

import gpro_data
from gpro_data.core.records import Kind, Question
from gpro_data.data.curriculum_folder import Example
from gpro_data.models.backbone.prefill import PromptReader
from gpro_data.training.distributed import ProcessGroup, join_process_group
from gpro_data.training.ppo import algorithm
from gpro_data.training.ppo.rollouts import replay
from gpro_data.training.trainer import Trainer
from gpro_data.training.warm_start import route_budgets
from support.training import QUICK, colour_questions, train, weights, write_rows

ALONE = {"warm_start": {"epochs": 0}}
FAST_LEARNING = {"batch_size": 16, "rollouts": 8, "learning_rate": 5e-3, "controller_learning_rate": 5e-3}


@pytest.fixture
def colours(student, tmp_path):
    return write_rows(tmp_path / "colours", student, colour_questions(32, seed=0), colour_questions(32, seed=1))


def trainer_for(student, questions, **changes):
    model = gpro_data.load(student, prompt="plain", max_new_tokens=4)
    examples = [Example(question, Kind.PERCEPTION, question.answers) for question in questions]
    return Trainer(model.policy, examples, model.settings, QUICK.changed(**changes), ProcessGroup())


@pytest.mark.parametrize("advantages", ["group", "gae"])
def test_ppo_alone_learns_a_task_that_needs_a_slow_path(colours, advantages, float32):
    result = train(colours, **ALONE, ppo=FAST_LEARNING | {"steps": 20, "advantages": advantages})
    assert result.validation[0]["accuracy"] < 0.4 and result.outcome.validation["accuracy"] >= 0.5


@pytest.mark.parametrize("tune", ["gpr", "lora", "full"])
def test_the_clip_fraction_counts_the_tokens_that_moved_too_far_from_how_they_were_sampled(student, tune, float32):
    rates = {"learning_rate": 0.03, "decoder_learning_rate": 0.01, "batch_size": 8, "temperature": 0.7}
    rates |= {"screening_rollouts": 0, "supervised_weight": 0}
    with join_process_group(shards=tune == "full"):
        once, twice = (
            trainer_for(student, colour_questions(8, 0), tune=tune, ppo=rates | {"minibatches": 1, "passes": passes})
            for passes in (1, 2)
        )
        rollouts = [rollout for group in algorithm.PPO(once)._collect(0) for rollout in group.rollouts]

        def ratios():
            scores = replay(once.scorer, once.contexts(rollouts), rollouts, 0.7)
            return (scores.log_probs - torch.cat([each.trace.log_probs for each in rollouts])).exp()

        assert (ratios() - 1).abs().max() < 1e-3
        algorithm.PPO(once).step(0)
        moved = float(((ratios() - 1).abs() > 0.2).float().mean())
        assert moved > 0.1 and algorithm.PPO(twice).step(0)["clip_fraction"] == pytest.approx(moved / 2, abs=0.01)


@pytest.mark.parametrize("decided", [True, False])
def test_the_way_of_routing_is_chosen_for_the_weights_that_are_kept(colours, monkeypatch, decided, float32):
    def step(self, _):
        for layer in self._trainer.gpr.layers:
            layer.controller.head.weight.data.zero_()
            layer.controller.head.bias.data = torch.tensor([0, 9.0, -9] if decided else [0.2, 0, 0])
        return {"fast_share": 0.5}

    monkeypatch.setattr(algorithm.PPO, "step", step)
    checkpoint = train(colours, **ALONE, ppo={"steps": 1, "validations": 0}).checkpoint
    assert gpro_data.load(checkpoint).policy.sample_routes != decided


def test_only_questions_whose_first_rollouts_disagree_get_the_rest(student):
    trainer = trainer_for(student, colour_questions(24, 0), tune="lora", ppo={"batch_size": 24, "rollouts": 8})
    groups = algorithm.PPO(trainer)._collect(0)
    assert {len(group.rollouts) for group in groups} == {4, 8}
    assert all((len(g.rollouts) == 8) == (len({each.correct for each in g.rollouts[:4]}) == 2) for g in groups)


@pytest.mark.parametrize(("weight", "learns"), [(1, True), (0, False)])
def test_a_question_that_no_rollout_solves_is_learned_from_its_target(student, weight, learns, float32):
    settings = {"steps": 25, "batch_size": 2, "decoder_learning_rate": 0.02, "supervised_weight": weight}
    ppo = algorithm.PPO(trainer_for(student, [Question("Which?", ("7",))], tune="plain-lora", ppo=settings))
    steps = [ppo.step(step) for step in range(ppo.steps)]
    assert steps[0]["accuracy"] == 0 and any(step["accuracy"] for step in steps) == learns


def test_rollouts_differ_although_the_model_ships_greedy_settings(student):
    groups = algorithm.PPO(trainer_for(student, colour_questions(4, 0), ppo={"rollouts": 16}))._collect(0)
    assert all(len({tuple(rollout.tokens) for rollout in group.rollouts}) > 1 for group in groups)


def test_a_prompt_that_is_too_long_is_skipped_and_counted_never_cut(student):
    fine = colour_questions(3, 0)
    trainer = trainer_for(student, [*fine, replace(fine[0], text="word " * 900)])
    assert algorithm.PPO(trainer).step(0)["rollouts"] == 12
    assert trainer.skipped_rows() == {"prompt too long": 1}


def test_a_row_that_the_device_could_never_train_on_is_skipped_and_counted(student, monkeypatch):
    monkeypatch.setattr("gpro_data.training.trainer.longest_row", lambda config, needs: 150)
    fine = colour_questions(3, 0)
    trainer = trainer_for(student, [*fine, replace(fine[0], text="word " * 40)])
    assert algorithm.PPO(trainer).step(0)["rollouts"] == 12
    assert trainer.skipped_rows() == {"too long for the device's memory": 1}


def test_a_curriculum_of_which_no_row_can_be_asked_gives_no_checkpoint(student, tmp_path):
    with pytest.raises(gpro_data.GproError, match=r"could be asked \(prompt too long"):
        train(write_rows(tmp_path / "rows", student, [Question("word " * 900, ("1",))]))


def test_groups_without_signal_are_counted_and_warned_of(student, caplog):
    trainer = algorithm.PPO(trainer_for(student, [Question(f"What is {n}?", ("77",)) for n in range(4)]))
    with caplog.at_level(logging.WARNING):
        steps = [trainer.step(step) for step in range(10)]
    assert all(step["flat_group_share"] == 1 and step["token_loss"] == 0 for step in steps)
    assert "all right or all wrong" in caplog.text


def test_a_collapse_to_all_fast_stops_ppo_and_is_reported(colours, cli, tmp_path, float32):
    (tmp_path / "costly.toml").write_text(
        "tune = 'gpr'\n[warm_start]\nepochs = 0\n[reward]\ncost_weight = 0.99\ncalibration_weight = 0\n"
        "[ppo]\nsteps = 60\nbatch_size = 32\nlearning_rate = 1e-9\ncontroller_learning_rate = 0.1\nkl_weight = 0\n"
        "route_entropy_weight = 0\n"
    )
    outcome = cli("train", "--curriculum", colours, "--config", "costly.toml")
    assert outcome.code == 1 and "routing has collapsed" in outcome.err and "Checkpoint:" in outcome.out
    assert len(gpro_data.train(curriculum=colours, config="costly.toml").ppo) < 60


def test_a_loss_that_is_not_finite_is_never_applied(colours, monkeypatch):
    monkeypatch.setattr(algorithm, "entropy", lambda distributions: distributions.sum(-1) * torch.nan)
    result = train(colours)
    assert "not finite" in result.outcome.stopped_early and result.outcome.ppo_step == 0
    assert all(weight.isfinite().all() for weight in weights(result).values())


@pytest.mark.parametrize("path", ["perception", "reasoning"])
def test_an_ablated_path_has_no_weights_and_is_never_taken(colours, path):
    result = train(colours, without=[path], ppo={"steps": 1})
    assert result.ppo[0]["fast_share"] < 1
    assert not [name for name in weights(result) if f".{path}." in name]
    assert {record.get(f"{path}_share", 0) for record in result.warm_start + result.ppo + result.validation} == {0}
    assert gpro_data.load(result.checkpoint).ask("Which?", colour_questions(1, 0)[0].pictures[0].read()).tokens


def test_without_labels_every_row_gets_the_same_mix():
    examples = [
        Example(colour_questions(1, 0)[0], kind, ()) for kind in (Kind.SOLVED, *[Kind.PERCEPTION, Kind.REASONING] * 2)
    ]
    assert len(set(map(tuple, route_budgets(examples, QUICK)))) == 3
    assert route_budgets(examples, QUICK.changed(without=["labels"])) == [pytest.approx([0.73, 0.17, 0.1])] * 5


@pytest.mark.parametrize("order", ["hard-first", "shuffled"])
def test_a_curriculums_order_is_kept(student, tmp_path, monkeypatch, order):
    visited, own_rows = [], Trainer.own_rows
    monkeypatch.setattr(Trainer, "own_rows", lambda *a: (rows := own_rows(*a), visited.extend(r for _, r in rows))[0])
    train(write_rows(tmp_path / "rows", student, colour_questions(12, 0), order=order), **ALONE)
    assert sorted(visited) == list(range(12)) and (visited == sorted(visited)) == (order == "hard-first")


def test_caches_stay_within_their_budget_however_many_rows_pass(student):
    trainer = trainer_for(student, [])
    trainer.reader = PromptReader(trainer.reader.backbone, cache_bytes=100_000)
    for question in colour_questions(80, 0):
        assert trainer.read([question]) and 0 < trainer.reader.cached_bytes <= 100_000
