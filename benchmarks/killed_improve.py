"""That two rounds of `improve` survive kill -9 in every stage.

    python benchmarks/killed_improve.py SCRATCH_FOLDER [--tiny MODEL]

The command is killed the first time that each stage reports progress in each round, and started again. What it ends
with is compared with a run that nobody killed. Both run in float32, where a row does not depend on its batch.
"""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

import gpro_data

CONFIG = (
    "warm_start = {epochs = 2, gpr_epochs = 0.5, batch_size = 8}\n"
    "ppo = {steps = 2, batch_size = 2}\n"
    "runtime = {save_every_seconds = 0}\n"
)
# The ordinary command, but it prints every step of progress, and takes a second round whatever so few rows score.
COMMAND = (
    "import gpro_data.core.console as console; console.LOG_EVERY_SECONDS = 0; "
    "import gpro_data.pipeline.improve as rounds; rounds._improved = lambda outcome: True; "
    "from gpro_data.cli.main import main; main()"
)
PART, PROGRESS = re.compile(r"Round \d+|Testing"), re.compile(r"(.+): [\d,/]+ \w+, [\d.,e+]+/s")


def improve(arguments, is_fatal):
    """Returns its summary, or None if it was killed."""
    command, part, said = [sys.executable, "-c", COMMAND, "improve", *map(str, arguments)], "Planning", []
    environment = os.environ | {"GPRO_DTYPE": "float32"}
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=environment
    ) as process:
        for line in process.stderr:
            said.append(line)
            part = found[0] if (found := PART.match(line)) else part
            if (found := PROGRESS.match(line)) and is_fatal(f"{part}: {found[1]}"):
                process.kill()
                return None
        summary = process.stdout.read()
    assert process.returncode == 0, "".join(said)
    return summary


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--tiny", metavar="MODEL", help="one kill with this model, to see that it runs")
    options = parser.parse_args()
    scratch, killed = options.scratch, []
    data = gpro_data.write_charts(scratch / "charts.jsonl", 3 if options.tiny else 12)
    (scratch / "config.toml").write_text(CONFIG, encoding="utf-8")
    arguments = ["--model", options.tiny or "smolvlm-256m", "--data", data, "--config", scratch / "config.toml"]
    arguments += ["--max-new-tokens", 4 if options.tiny else 40, "--rounds", 1 if options.tiny else 2, "--workspace"]

    def is_new(stage):
        if stage in killed or (options.tiny and killed):
            return False
        killed.append(stage)
        print("Killed in", stage, flush=True)
        return True

    while (summary := improve([*arguments, scratch / "killed"], is_new)) is None:
        pass
    unbroken = scratch / ("killed" if options.tiny else "unbroken")
    expected = summary if options.tiny else improve([*arguments, unbroken], lambda stage: False)
    print(summary)

    statuses = [gpro_data.status(workspace=workspace) for workspace in (scratch / "killed", unbroken)]
    first, second = (
        {
            name: weight
            for file in Path(each.checkpoint).glob("*.safetensors")
            for name, weight in load_file(file).items()
        }
        for each in statuses
    )
    same_weights = first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)
    same_scores = summary.split("Checkpoint:")[0] == expected.split("Checkpoint:")[0]
    print(f"{len(killed)} kills in {len(statuses[0].rounds)} rounds.", end=" ")
    print(f"Same weights as without kills: {same_weights}. Same causes and scores: {same_scores}.")


if __name__ == "__main__":
    main()
