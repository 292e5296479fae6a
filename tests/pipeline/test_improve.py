import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import gpro_data
from gpro_data.cli.improve_commands import parse_duration
from gpro_data.core.records import Kind, Question
from gpro_data.data.curriculum_folder import Example, HeldResponse, read_manifest
from gpro_data.inference.local import LocalBackend
from gpro_data.pipeline import improve as module
from gpro_data.pipeline.planning import Rows, Speeds, make_plan
from gpro_data.training.ppo.algorithm import PPO
from gpro_data.training.warm_start import WarmStart
from support.datasets import digit_rows, write_jsonl
from support.training import Killed, weights

QUICK = gpro_data.TrainConfig().changed(warm_start={"epochs": 1}, ppo={"steps": 1, "batch_size": 2})
SPEEDS = Speeds(image=0.5, mined_row=0.3, warm_row=0.15, gpr_row=0.1, ppo_question=1, hidden_size=576)


def test_plain_rows_need_no_other_flag_and_the_stage_commands_go_on_from_there(cli, student, tmp_path, query):
    rows = [{key: row[key] for key in ("question", "answer", "image")} for row in digit_rows(tmp_path, 24)]
    data = write_jsonl(tmp_path / "rows.jsonl", rows)
    outcome = cli("improve", "--model", student, "--data", data, "--max-new-tokens", 12, "--time", "1s")
    assert outcome.code == 0, outcome.err
    assert re.search(r"The plan: mine (\d+) of \1 rows.*takes about 0:", outcome.err, re.DOTALL)
    for said in (
        "No cause was found",
        "95% interval",
        "tokens.",
        "cannot be told from noise",
        "Next: gpro-data export",
    ):
        assert said in outcome.out
    ((tested, mined),) = query(
        "SELECT count(*), count(*) FILTER (sample_id IN (SELECT sample_id FROM attempts)) FROM samples WHERE held_out"
    )
    assert f"On {tested} test questions" in outcome.out and mined == 0
    assert gpro_data.status().next_command == "gpro-data report" and cli("build-curriculum").code == 0


def test_two_rounds_that_are_killed_in_every_stage_end_as_an_unbroken_run_does(student, tmp_path, monkeypatch, float32):
    data = write_jsonl(tmp_path / "rows.jsonl", [row | {"solution": None} for row in digit_rows(tmp_path, 12)])
    test = write_jsonl(tmp_path / "test.jsonl", digit_rows(tmp_path, 4, first=12))
    monkeypatch.setattr(module, "_improved", lambda outcome: True)

    def run(workspace):
        return gpro_data.improve(
            student, data, test=test, rounds=2, prompt="plain", max_new_tokens=4, config=QUICK, workspace=workspace
        )

    unbroken, killed = run("unbroken"), set()

    def kill_once(owner, name, stage):
        real = getattr(owner, name)

        def dying(*arguments, **options):
            if (where := (stage(*arguments), (tmp_path / "broken/checkpoints/latest.txt").exists())) not in killed:
                killed.add(where)
                raise Killed
            return real(*arguments, **options)

        monkeypatch.setattr(owner, name, dying)

    kill_once(LocalBackend, "work", lambda backend, run, *_: run.purpose)
    kill_once(WarmStart, "step", lambda *_: "warm start")
    kill_once(PPO, "step", lambda *_: "PPO")
    resumed = None
    while resumed is None:
        with suppress(Killed):
            resumed = run("broken")
    assert {stage for stage, second in killed if second} == {"mine", "probe", "warm start", "PPO", "evaluate"}
    torch.testing.assert_close(weights(resumed), weights(unbroken), atol=0, rtol=0)
    assert resumed.test.model.accuracy == unbroken.test.model.accuracy and resumed.run.causes == unbroken.run.causes
    history = gpro_data.status(workspace="broken").rounds
    assert [each.checkpoint for each in history] == [each.checkpoint.name for each in resumed.rounds]


def test_rounds_end_when_validation_stops_improving_and_the_better_checkpoint_is_the_latest(
    mined, student, monkeypatch
):
    verdicts = iter([True, False])
    monkeypatch.setattr(module, "_improved", lambda outcome: next(verdicts))
    result = gpro_data.improve(
        student, "digits", rounds=5, prompt="plain", max_new_tokens=48, config=QUICK.changed(ppo={"steps": 0})
    )
    assert len(result.rounds) == 2
    assert result.checkpoint == result.rounds[0].checkpoint and str(result.checkpoint) == gpro_data.status().checkpoint


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [(["--test", "rows.jsonl"], "same file"), (["--time", "soon"], "20m"), (["--teacher", "gpt-4"], "OPENAI_API_KEY")],
)
def test_mistakes_are_refused_before_anything_is_mined(cli, student, tmp_path, arguments, advice):
    write_jsonl(tmp_path / "rows.jsonl", digit_rows(tmp_path, 8))
    outcome = cli("improve", "--model", student, "--data", "rows.jsonl", *arguments)
    assert outcome.code and advice in outcome.err and not gpro_data.status().runs


@given(st.integers(50, 100_000), st.integers(1, 5), st.integers(1, 3), st.floats(600, 40_000))
def test_a_plan_fits_its_budget_and_cuts_only_what_does_not_fit(count, per_image, rounds, budget):
    pool, test = Rows(count, count // per_image), Rows(count // 4, count // 4 // per_image)
    whole, plan = (make_plan("m", pool, test, SPEEDS, gpro_data.TrainConfig(), rounds, each) for each in (None, budget))
    assert (whole.rows, whole.test_rows, whole.config) == (pool.count, test.count, gpro_data.TrainConfig())
    needed, planned = (each.other_seconds + rounds * each.round_seconds for each in (whole, plan))
    assert min(0.5 * budget, needed) <= planned * 1.001 and planned <= budget * 1.001


def test_a_budget_that_cuts_only_ppo_leaves_the_warm_start_to_the_curriculum():
    budgets = range(600, 6000, 100)
    plans = [make_plan("m", Rows(500, 100), Rows(100, 20), SPEEDS, gpro_data.TrainConfig(), 1, b) for b in budgets]
    assert {plan.config.warm_start.epochs for plan in plans if plan.config.ppo.steps} == {None}


def test_ppo_alone_gets_the_time_of_the_warm_start():
    budgets = range(600, 6000, 100)
    plans = [make_plan("m", Rows(500, 100), Rows(100, 20), SPEEDS, gpro_data.TrainConfig(), 1, b) for b in budgets]
    cut = [(plan.config.ppo.steps, plan.ppo_steps_alone) for plan in plans if plan.config.ppo.steps is not None]
    assert all(alone >= max(steps, 5) for steps, alone in cut) and any(alone > max(steps, 5) for steps, alone in cut)


@pytest.mark.parametrize(("tune", "has_ppo"), [("lora", False), ("gpr", True), ("full", True)])
def test_held_responses_are_a_warm_start_only_for_adapters(tune, has_ppo):
    plan = make_plan("m", Rows(500, 100), Rows(100, 20), SPEEDS, gpro_data.TrainConfig(tune=tune), 1, 60)
    held = Example(Question("How many?", ("3",), (), ()), Kind.UNLABELLED, (), held=HeldResponse("One and one.", None))
    assert bool(plan.config_for([held]).ppo.steps) == has_ppo
    assert not plan.config_for([held, replace(held, targets=("3",))]).ppo.steps


def test_other_runtime_settings_resume_the_same_plan(student, tmp_path, monkeypatch):
    data, given = write_jsonl(tmp_path / "rows.jsonl", digit_rows(tmp_path, 12)), []

    def out_of_memory(config, **_):
        given.append(config)
        raise Killed

    monkeypatch.setattr(module, "train", out_of_memory)
    for tokens in (None, 256):
        with pytest.raises(Killed):
            config = QUICK.changed(runtime={"micro_batch_tokens": tokens})
            gpro_data.improve(student, data, time=60, prompt="plain", max_new_tokens=4, config=config)
        monkeypatch.setattr(module, "measure_speeds", None)  # Timing it again would give another plan.
    assert given[1] == given[0].changed(runtime={"micro_batch_tokens": 256})


def test_times_are_read_as_people_write_them():
    assert [parse_duration(text) for text in ("90s", "20m", "20 min", "1.5h", "1h30m")] == [90, 1200, 1200, 5400, 5400]


def test_it_labels_trains_and_tests_only_the_rows_of_its_plan(student, tmp_path, monkeypatch, query):
    asking = {"prompt": "plain", "max_new_tokens": 4}
    other, own = (write_jsonl(tmp_path / f"{n}.jsonl", digit_rows(tmp_path, 30, first=n)) for n in (0, 30))
    gpro_data.mine(student, [other, own], holdout=0.3, rollouts=0, **asking)
    cut = {"rows": 12, "test_rows": 4}
    monkeypatch.setattr(module, "make_plan", lambda *given: make_plan(*given).model_copy(update=cut))
    gpro_data.improve(student, own, config=QUICK.changed(tune="plain-lora", ppo={"steps": 0}), **asking)

    manifest = read_manifest(Path(gpro_data.status().curriculum))
    assert list(manifest.sources) == ["30"] and manifest.rows + manifest.validation_rows <= 12
    assert query("SELECT DISTINCT source FROM labels JOIN samples USING (sample_id)") == [("30",)]
    tested = query("SELECT DISTINCT sample_id FROM scores ORDER BY 1")
    probed = query("SELECT DISTINCT sample_id FROM attempts JOIN samples USING (sample_id) WHERE held_out ORDER BY 1")
    assert len(tested) == 4 and tested == probed


def test_a_budget_that_cut_ppo_gives_it_back_if_no_row_has_a_target(student, tmp_path, monkeypatch):
    monkeypatch.setattr("gpro_data.curation.curriculum.build.choose_targets", lambda rows, *_: [[] for _ in rows])
    monkeypatch.setattr("gpro_data.curation.curriculum.build.look_ups", lambda rows, _: [[] for _ in rows])
    data = write_jsonl(tmp_path / "rows.jsonl", digit_rows(tmp_path, 12))
    config = gpro_data.TrainConfig().changed(ppo={"batch_size": 2})
    result = gpro_data.improve(student, data, time=0.001, prompt="plain", max_new_tokens=4, config=config)
    assert len(result.rounds[0].ppo) == 5
