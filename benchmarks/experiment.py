"""What GPRO does, with controls, through the public API alone. Stop it at any time: a rerun resumes.

    python benchmarks/experiment.py SCRATCH_FOLDER charts
    python benchmarks/experiment.py SCRATCH_FOLDER tabmwp chartqa --real-data FOLDER

FOLDER holds tabmwp/ and chartqa/, each with train.jsonl, test.jsonl and their images. Test rows are never ingested,
so nothing is trained or tuned on them. Each part prints a Markdown table.
"""

import argparse
import logging
from pathlib import Path

import gpro_data

PPO_STEPS = 12
# PPO's last weights are kept, so that its effect shows whether good or bad.
CONFIG = gpro_data.TrainConfig().changed(ppo={"validations": 0})
# 4.6M weights on SmolVLM-256M, where the GPR modules have 4.7M.
LORA = CONFIG.changed(tune="lora", lora_rank=15, without=["perception", "reasoning"])
CHART_VARIANTS = {
    "Warm start": (CONFIG, 0),
    "Warm start + PPO": (CONFIG, PPO_STEPS),
    "… without the calibration reward": (CONFIG.changed(without=["calibration"]), PPO_STEPS),
    "… without the perception path": (CONFIG.changed(without=["perception"]), PPO_STEPS),
    "… without the reasoning path": (CONFIG.changed(without=["reasoning"]), PPO_STEPS),
    "… without attribution labels": (CONFIG.changed(without=["labels"]), PPO_STEPS),
    "LoRA alone, warm start": (LORA, 0),
}


def print_header(*differences):
    columns = ["Variant", "Accuracy", "Tokens", "Fast / perception / reasoning", "Seconds an answer", *differences]
    print(f"\n| {' | '.join(columns)} |\n|---{'|--:' * (len(columns) - 1)}|")


def print_row(name, score, *differences):
    cells = [
        name,
        f"{score.accuracy:.1%}",
        f"{score.mean_tokens:.1f}",
        " / ".join(f"{100 * share:.0f}" for share in score.route_shares or ()),
        f"{score.seconds_per_answer:.2f}",
        *(f"{d.points:+.1f} ({d.low:+.1f} to {d.high:+.1f})" if d else "" for d in differences),
    ]
    print(f"| {' | '.join(cells)} |", flush=True)


def unseen(results):
    return next(result for result in results if not result.seen)


def charts(folder):
    model, shared = "smolvlm-256m", {"workspace": folder / "workspace", "loader": gpro_data.ModelLoader()}
    train, test = folder / "train.jsonl", folder / "test.jsonl"
    for file, count, seed in ((train, 120, 1), (test, 100, 3)):
        if not file.exists():
            gpro_data.write_charts(file, count, seed)
    gpro_data.mine(model, train, rollouts=2, max_new_tokens=48, **shared)
    gpro_data.attribute("probe", **shared)
    gpro_data.build_curriculum(840, workspace=shared["workspace"])
    trained = {
        name: gpro_data.train(config=config, steps=steps, **shared).checkpoint
        for name, (config, steps) in CHART_VARIANTS.items()
    }

    whole = trained["Warm start + PPO"]
    control = unseen(gpro_data.evaluate(whole, data=test, random_routes=True, **shared))
    print_header("Less the base", "Warm start + PPO, less this")
    print_row("Base", control.base, None, control.against_base)
    for name, checkpoint in trained.items():
        result = unseen(gpro_data.evaluate(checkpoint, data=test, **shared))
        behind = (
            None if checkpoint == whole else unseen(gpro_data.evaluate(whole, data=test, against=checkpoint, **shared))
        )
        print_row(name, result.model, result.against_base, behind and behind.against_base)
    print_row("… with random routes at each layer's shares", control.random_routes, None, control.against_random_routes)


def real(folder, data, teacher, columns):
    model, shared = "smolvlm2-500m", {"workspace": folder / "workspace", "loader": gpro_data.ModelLoader()}
    mined = gpro_data.mine(
        model, data / "train.jsonl", columns=columns, prompt="think", max_new_tokens=192, rollouts=2, **shared
    )
    labelled = gpro_data.attribute(teacher, **shared)
    print(f"\n{data.name}: {mined.run.failed} of {mined.run.answered} failed; {teacher} labelled {labelled.causes}")
    gpro_data.build_curriculum(mined.run.answered, workspace=shared["workspace"])
    checkpoint = gpro_data.train(config=CONFIG, steps=0, **shared).checkpoint

    test = {"data": data / "test.jsonl", **shared}
    result = unseen(gpro_data.evaluate(checkpoint, **test))
    brief = unseen(gpro_data.evaluate(model, prompt="brief", max_new_tokens=192, **test))
    print_header("Less the base")
    print_row("Base, asked to think", result.base, None)
    print_row("Warm start, asked to think", result.model, result.against_base)
    print_row("Base, asked to be brief", brief.model, None)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("parts", nargs="+", choices=["charts", "tabmwp", "chartqa"])
    parser.add_argument("--real-data", type=Path, default=Path())
    options = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("gpro_data").setLevel(logging.INFO)
    for part in options.parts:
        if part == "charts":
            charts(options.scratch / part)
        elif part == "tabmwp":
            real(options.scratch / part, options.real_data / part, "probe", {"description": "table"})
        else:
            real(options.scratch / part, options.real_data / part, "smolvlm2-500m", {})


if __name__ == "__main__":
    main()
