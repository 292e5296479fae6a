"""The real hub clients against a hub on loopback. They read their settings at import, so these are subprocesses."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpro_data
from gpro_data.core.downloads import announce_download
from gpro_data.data.readers.published import PUBLICATIONS
from gpro_data.evaluation.benchmarks import BENCHMARKS
from support.datasets import encoded, noise_image
from support.hub_server import hub
from support.published import RECORDS, lay_out

# The data set viewer is a second host, which a test must not look for. Retries need not wait.
SCRIPT = """
import json, sys, time, datasets
from gpro_data.cli.main import run
datasets.config.USE_PARQUET_EXPORT = False
sleep, time.sleep = time.sleep, lambda seconds: sleep(min(seconds, 0.01))
sys.exit(max(map(run, json.loads(sys.argv[1]))))
"""


def parquet_repository(folder, split, question, seed, config="default", column="image"):
    (folder / "data").mkdir(parents=True)
    row = {"question": question, "gold": "4", column: {"bytes": encoded(noise_image(seed)), "path": None}}
    pq.write_table(pa.Table.from_pylist([row]), folder / "data" / f"{split}-0.parquet")
    files = f"  data_files:\n  - split: {split}\n    path: data/{split}-*"
    (folder / "README.md").write_text(f"---\nconfigs:\n- config_name: {config}\n{files}\n---\n")
    return folder


def run_against(server, home, commands):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment |= {"HF_ENDPOINT": server.url.removesuffix("/v1"), "HF_HOME": str(home)}
    environment |= {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_XET_TELEMETRY_ENABLED": "0"}
    arguments = [sys.executable, "-c", SCRIPT, json.dumps([command.split() for command in commands])]
    return subprocess.run(arguments, env=environment, capture_output=True, text=True)


def test_a_failed_xet_download_is_one_line_and_no_download_speaks_of_a_dry_run(tmp_path, serve):
    (model := tmp_path / "model").mkdir()
    (model / "config.json").write_text('{"model_type": "qwen2_5_vl"}')
    (model / "model.safetensors").write_bytes(b"weights")
    hub_id, *_, split = BENCHMARKS["mathvision"].hub.split(":")
    repositories = {
        "Qwen/Qwen2.5-VL-7B-Instruct": model,
        PUBLICATIONS["virl39k"].hub_id: lay_out(tmp_path / "virl39k", "virl39k", [RECORDS["virl39k"](0)]),
        "lab/shapes": parquet_repository(tmp_path / "shapes", "train", "How many corners?", "shapes"),
        hub_id: parquet_repository(tmp_path / "mathvision", split, "Which one?", "mathvision"),
    }
    wanted = ["--model qwen2.5-vl-7b", "--data virl39k", "--data lab/shapes", "--benchmark mathvision"]
    commands = [f"download {each}" for each in wanted]
    done = run_against(serve(hub(repositories, broken_xet=True)), tmp_path / "home", commands)
    assert "Traceback" not in done.stderr and "dry-run" not in done.stderr, done.stderr
    errors = [line for line in done.stderr.splitlines() if "Error: Cannot" in line]
    assert (done.returncode, len(errors)) == (1, 4) and all("400" in line for line in errors), done.stderr


def test_after_download_everything_is_ingested_and_checked_with_the_network_off(tmp_path, serve):
    repositories = {
        publication.hub_id: lay_out(tmp_path / name, name, [RECORDS[name](number) for number in range(3)])
        for name, publication in PUBLICATIONS.items()
    }
    for name, benchmark in BENCHMARKS.items():
        hub_id, *rest = benchmark.hub.split(":")
        item = ("How tall is bar 1?", "DVQA/images/1.png") if name == "mathvista" else ("Which one?", name)
        config = rest[0] if len(rest) == 2 else "default"
        repositories[hub_id] = parquet_repository(tmp_path / name, ["test", *rest][-1], *item, config, "decoded_image")
    repositories["lab/shapes"] = parquet_repository(tmp_path / "shapes", "train", "How many corners?", "shapes")
    server = serve(hub(repositories))

    def run(*commands):
        done = run_against(server, tmp_path / "home", commands)
        assert done.returncode == 0, done.stderr
        return done.stderr

    assert "Downloading mulberry: 0.0 MB, with" in run("download", "download --data lab/shapes")
    server.requests.clear()
    assert "could not be checked" not in run("ingest")
    assert server.requests == []
    server.close()
    run("ingest --data lab/shapes --column answer=gold")
    assert {s.source: (s.kept, s.rejected) for s in gpro_data.status().sources} == {
        "virl39k": (3, {}),
        "mathv360k": (2, {"benchmark leak": 1}),
        "mulberry": (3, {}),
        "lab/shapes": (1, {}),
    }


def test_a_download_that_cannot_fit_is_refused(monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=10**9))
    with pytest.raises(gpro_data.GproError, match=r"needs 25.0 GB, but .* has 1.0 GB free.*HF_HOME"):
        announce_download("mulberry", 25 * 10**9)


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (("ingest",), "--data virl39k=FOLDER"),
        (("ingest", "--data", "lab/absent"), "Check its name and the network"),
        (("mine", "--model", "lab/absent"), "hf auth login"),
    ],
)
def test_a_hub_out_of_reach_is_one_line(cli, arguments, advice, monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    outcome = cli(*arguments)
    assert outcome.code == 1 and advice in outcome.err and outcome.err.count("\n") == 1
