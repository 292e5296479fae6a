"""Real worker processes on the CPU. Each takes seconds to import torch, so the tests start as few as they can."""

import os
import signal

import psutil
import pytest

import gpro_data
from gpro_data.inference import worker_pool
from gpro_data.inference.keeping import keeping_engines
from gpro_data.inference.worker_pool import Seat, seats_for
from support.datasets import digit_rows, write_jsonl
from support.processes import alive, script, wait_for
from support.training import train

EVERYTHING = (
    "SELECT purpose, input_id, rollout, response FROM responses JOIN runs USING (run_id) ORDER BY ALL",
    "SELECT sample_id, rollout, correct FROM attempts ORDER BY ALL",
    "SELECT sample_id, cause FROM attributions ORDER BY ALL",
)

# It runs in the workers, and notes which of them graded.
GRADER = """
import os, pathlib

def is_right(response, answer):
    print("This must not reach the pool as a report.")
    pathlib.Path(__file__).with_name(f"{os.getpid()}.graded").touch()
    return response == answer
"""


def children():
    return set(alive(psutil.Process().children(recursive=True)))


def test_workers_give_one_devices_results_in_every_stage_and_a_lost_one_costs_nothing_stored(
    student, curriculum, tmp_path, monkeypatch, query, caplog, float32
):
    rows, before = digit_rows(tmp_path, 40), children()
    data = write_jsonl(tmp_path / "rows.jsonl", [row | {"image": rows[n % 15]["image"]} for n, row in enumerate(rows)])
    (tmp_path / "rules.py").write_text(GRADER)
    checkpoint = train(curriculum, model=student, ppo={"steps": 0}, workspace="trained").checkpoint

    def every_stage(workspace):
        asking = {"prompt": "plain", "max_new_tokens": 8, "workspace": workspace}
        gpro_data.mine(student, data, grader="rules.py:is_right", **asking)
        gpro_data.attribute("probe", workspace=workspace)
        scores = gpro_data.evaluate(checkpoint, data=data, limit=12, slow_paths=True, workspace=workspace)
        return [each.against_base for each in scores], [query(each, workspace) for each in EVERYTHING]

    alone = every_stage("alone")
    with monkeypatch.context() as patch, keeping_engines():
        seats = [*seats_for([], 2, 1), Seat("GPU 7", {"PYTHONHASHSEED": "with this, Python does not start"})]
        patch.setattr(worker_pool, "seats_for", lambda *_: seats)
        patch.setenv("GPRO_WORKERS", "3")
        assert every_stage("shared") == alone
        workers = children() - before
        assert len(workers) == 2 and "Going on without GPU 7" in caplog.text
        assert all((tmp_path / f"{worker.pid}.graded").exists() for worker in workers)
        features = [{path.name for path in tmp_path.glob(f"{each}/features/*/*")} for each in ("alone", "shared")]
        assert features[0] == features[1]

        write = gpro_data.store.database.Store.write

        def write_and_kill(store, **tables):
            write(store, **tables)
            if tables.get("responses") and len(alive(workers)) == 2:
                min(workers, key=lambda worker: worker.pid).kill()

        patch.setattr(gpro_data.store.database.Store, "write", write_and_kill)
        patch.setitem(worker_pool.WAITING_TASKS, "cpu", 1)
        with pytest.raises(gpro_data.GproError, match=r"CPU worker 0: the worker was killed.*Run the same command"):
            gpro_data.mine(student, data, prompt="plain", max_new_tokens=8, grader="rules.py:is_right")
        assert not alive(workers)
    assert query(EVERYTHING[1]) and set(query(EVERYTHING[1])) <= set(alone[1][1])
    gpro_data.mine(student, prompt="plain", max_new_tokens=8)
    assert query(EVERYTHING[1]) == alone[1][1]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "kill -9"])
def test_no_worker_outlives_a_script(tmp_path, number):
    source = """
from gpro_data.inference.worker_pool import WorkerPool, seats_for
print("started", flush=True)
with WorkerPool(seats_for([], 2, 1), 1) as pool:
    pool.load("nothing that it could finish with")
"""
    with script(tmp_path, source) as process:
        wait_for(lambda: len(process.children()) == 2)
        workers = process.children()
        os.killpg(process.pid, number)
        assert process.communicate()[0] == "started\n", "the script must run only once"
    wait_for(lambda: not alive(workers))


def test_an_error_that_every_worker_meets_is_the_commands_error(tmp_path):
    (tmp_path / "torch.py").write_text("from gpro_data import GproError\nraise GproError('Install it again.')")
    with pytest.MonkeyPatch.context() as patch, worker_pool.WorkerPool(seats_for([], 1, 1), 1) as pool:
        patch.syspath_prepend(tmp_path)  # Workers find modules where their parent does.
        with pytest.raises(gpro_data.GproError, match=r"^On CPU worker 0: Install it again\.$"):
            pool.load("any model")


def test_a_gpu_keeps_its_name_in_its_worker(monkeypatch):
    def shown(gpus, count):
        return [seat.variables["CUDA_VISIBLE_DEVICES"] for seat in seats_for(gpus, count, 8)]

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert shown([0, 1, 2], 2) == ["0", "1"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5, GPU-8932f937,2")
    assert shown([0, 1, 2], 3) == ["5", "GPU-8932f937", "2"]


@pytest.mark.parametrize(
    ("gpus", "wanted", "count"), [(8, "", 8), (8, "2", 2), (2, "8", 2), (1, "", 1), (0, "", 1), (0, "3", 3)]
)
def test_there_is_a_worker_for_every_gpu(monkeypatch, gpus, wanted, count):
    monkeypatch.setattr("gpro_data.models.devices.gpus_in_use", lambda: list(range(gpus)))
    monkeypatch.setenv("GPRO_WORKERS", wanted)
    assert worker_pool.worker_count() == count
