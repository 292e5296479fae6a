"""Two real processes on the CPU."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch

import gpro_data
from gpro_data.cli.main import run
from gpro_data.core.records import Question
from gpro_data.training.launch import worker_environment
from gpro_data.training.logs import read_log
from support.training import colour_questions, gradient_norms, weights, write_rows

SBATCH = Path(__file__).parents[2] / "examples" / "train.sbatch"
# Order is kept, so the second process gets the odd rows.
SETTINGS = """
tune = "{tune}"
without = ["reasoning"]
[warm_start]
epochs = {epochs}
batch_size = 4
[ppo]
steps = 3
batch_size = 4
rollouts = 8
passes = 2
screening_rollouts = {screening}
advantages = "gae"
validations = 0
[runtime]
micro_batch_tokens = 128
"""


@pytest.fixture
def lopsided(student, tmp_path, monkeypatch, float32):
    """The second process has no image, and so no slow path; then fewer rows; then none that can be asked."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    texts = [Question(f"Pick number {n}." + " Go on." * 700 * (n >= 3), ("1",)) for n in range(6)]
    rows = [question for pair in zip(colour_questions(6, 0), texts, strict=True) for question in pair]
    return write_rows(tmp_path / "rows", student, rows, order="easy-first")


def settings(tmp_path, tune, epochs=1):
    (tmp_path / "train.toml").write_text(SETTINGS.format(tune=tune, epochs=epochs, screening=4 * (tune == "lora")))
    return tmp_path / "train.toml"


def assert_same_training(two, one):
    assert gradient_norms(two) == pytest.approx(gradient_norms(one), rel=2e-3)
    assert [step["rollouts"] for step in two.ppo] == [step["rollouts"] for step in one.ppo]
    assert two.ppo[2]["rollouts"] <= 16 <= two.ppo[0]["rollouts"]
    assert [step["reward"] for step in two.ppo] == pytest.approx([step["reward"] for step in one.ppo], abs=1e-4)
    ours, theirs = (torch.cat([w.flatten() for _, w in sorted(weights(result).items())]) for result in (two, one))
    # Adam makes a whole step of a gradient that is only rounding error, so a few weights may differ.
    assert ((ours - theirs).abs() > 2e-6).float().mean() < 0.01


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_two_processes_make_the_same_updates_as_one_however_lopsided_their_rows(lopsided, tmp_path):
    options = {"curriculum": lopsided, "config": settings(tmp_path, "lora")}
    assert_same_training(
        gpro_data.train(workspace="two", processes=2, **options), gpro_data.train(workspace="one", **options)
    )


def test_a_sharded_slurm_job_saves_when_warned_requeues_and_resumes_on_one_process(lopsided, tmp_path):
    config, tools = settings(tmp_path, "full"), tmp_path / "bin"
    tools.mkdir()
    stand_ins = {
        "scontrol": 'if [ $1 = show ]; then echo 127.0.0.1; else echo "$@" > requeued; fi',
        "srun": 'shift; for n in 0 1; do SLURM_PROCID=$n SLURM_LOCALID=$n SLURM_NTASKS=2 "$@" & echo $! >> tasks; '
        "done; for task in $(cat tasks); do wait $task || failed=1; done; exit ${failed:-0}",
        "scancel": "kill -TERM $(cat tasks)",
        "gpro-data": f'exec {sys.executable} -m gpro_data "$@"',
    }
    for name, script in stand_ins.items():
        (tools / name).write_text(f"#!/bin/bash\n{script}\n")
        (tools / name).chmod(0o755)
    slurm = {"PATH": f"{tools}:{os.environ['PATH']}", "SLURM_JOB_ID": str(os.getpid()), "OMP_NUM_THREADS": "1"}
    command = ["bash", SBATCH, "--curriculum", lopsided, "--config", config, "--workspace", "two"]
    with subprocess.Popen(command, env=os.environ | slurm, stderr=subprocess.PIPE, text=True) as job:
        wait_for(lambda: job.poll() is not None or any(map(read_log, tmp_path.glob("two/training/ppo-*/log.jsonl"))))
        job.send_signal(signal.SIGUSR1)
        said = job.communicate(timeout=120)[1]
    assert "the work so far is saved" in said and "Traceback" not in said
    assert (tmp_path / "requeued").read_text() == f"requeue {os.getpid()}\n"
    assert list(tmp_path.glob("two/training/ppo-*/state.safetensors"))
    options = {"curriculum": lopsided, "config": config}
    assert_same_training(gpro_data.train(workspace="two", **options), gpro_data.train(workspace="one", **options))


def test_a_killed_worker_ends_the_run_with_one_line(lopsided, tmp_path, capfd):
    def kill_the_second():
        wait_for(lambda: any(map(read_log, tmp_path.glob("gpro-run/training/*/*/log.jsonl"))))
        workers = [each for each in psutil.Process().children() if "gpro_data.training.launch" in each.cmdline()]
        next(worker for worker in workers if worker.environ()["RANK"] == "1").kill()
        return workers

    config = settings(tmp_path, "gpr", 999)
    with ThreadPoolExecutor(1) as pool:
        killing = pool.submit(kill_the_second)
        code = run(["train", "--curriculum", str(lopsided), "--config", str(config), "--processes", "2"])
    said = capfd.readouterr().err
    assert code == 1 and "Training process 1 ended with status -9" in said and "Traceback" not in said
    assert not any(worker.is_running() for worker in killing.result())


def test_the_processes_share_the_threads_that_the_user_allows(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "4")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    assert worker_environment(2)["OMP_NUM_THREADS"] == "2"
