"""Every benchmark runs to its end at a tiny size, so that a published figure can be measured again."""

import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
BENCHMARKS = TESTS.parent / "benchmarks"
# Each one's arguments, and a pattern for what it must print.
TINY_RUNS = {
    "against_trl": ("scratch --tiny", r"lora, PPO is [\d.]+ times as fast.*gpr, PPO is"),
    "experiment": ("scratch charts labels --tiny STUDENT", "Plain LoRA.*Default.*Shuffled labels"),
    "gpu": (
        "--sizes tiny --batches 2 --tokens 4 --questions 1 --cap 4",
        "(holds.*){5}ragged.*holds.*PPO step, 1 x 8 rollouts",
    ),
    "grader": ("--tiny", r"gpro-data \| 100.00% \(20/20\).*math-verify's rate"),
    "ingest": ("scratch --tiny", r"100 \| 12 \|"),
    "killed_improve": ("scratch --tiny STUDENT", "1 kills in 1 rounds.*without kills: True"),
    "large_workspace": ("scratch --tiny", "10 rows selected.*beside a slow sql"),
    "local_mining": ("--tiny --greedy", "vision tower.*decoding.*2.jsonl.* [12] failures .*On every file"),
    "picture_matching": ("--tiny", "of 3 re-saved images match"),
    "ppo_alone": ("scratch --tiny", "cost weight 0.7, seed 0"),
    "probes": (
        "scratch charts --tiny STUDENT",
        r"Plain rows \| multi-step.*Probes always win.*Probing plain rows took",
    ),
    "ragged_decoding": ("--tiny", "100.0% of its decoded slots"),
    "real_rows": ("--tiny", "2 of 2 right"),
    "routed_decoding": ("--tiny", "temperature 1.* times"),
    "served_mining": ("scratch --tiny", "bare loop.*mine, 16 rows"),
    "training_caches": ("--tiny", "50 rows"),
}


def test_every_benchmark_has_a_tiny_run():
    """Here, or in another test file that names the script and --tiny."""
    others = [text for file in TESTS.rglob("test_*.py") if "--tiny" in (text := file.read_text(encoding="utf-8"))]
    scripts = [script for script in BENCHMARKS.glob("*.py") if script.stem not in TINY_RUNS]
    assert [script.name for script in scripts if not any(script.name in text for text in others)] == []


@pytest.mark.parametrize("name", TINY_RUNS)
def test_a_tiny_run_reaches_its_last_figure(name, student, monkeypatch, capfd, tmp_path):
    arguments, printed = TINY_RUNS[name]
    monkeypatch.setattr(sys, "argv", [name, *arguments.replace("STUDENT", str(student)).split()])
    monkeypatch.setattr(sys, "path", list(sys.path))
    # For the commands that a benchmark starts.
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    # The same student, without training it again.
    monkeypatch.setattr(
        "support.tiny_models.save_guessing_student", lambda folder: shutil.copytree(student, folder, dirs_exist_ok=True)
    )
    runpy.run_path(str(BENCHMARKS / f"{name}.py"), run_name="__main__")
    assert re.search(printed, capfd.readouterr().out, re.DOTALL)
