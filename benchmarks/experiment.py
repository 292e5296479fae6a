"""What GPRO does, with controls, through the public API alone. Stop it at any time: a rerun resumes.

    python benchmarks/experiment.py SCRATCH_FOLDER charts ablations
    python benchmarks/experiment.py SCRATCH_FOLDER tabmwp chartqa --real-data FOLDER

FOLDER holds tabmwp/ and chartqa/, each with train.jsonl, test.jsonl and their images. Test rows are never ingested,
so nothing is trained or tuned on them. Each part prints a Markdown table.
"""

import argparse
import logging
from pathlib import Path

import numpy as np

import gpro_data

PPO_STEPS = 12
TOKEN_CAP = 192  # On the real data.
# PPO's last weights are kept, so that its effect shows whether good or bad.
DEFAULT = gpro_data.TrainConfig().changed(ppo={"validations": 0})
# Half of the default for curricula this small, which halves the cost of the many variants.
SHORT = DEFAULT.changed(warm_start={"epochs": 2})
# 4.6M weights on SmolVLM-256M, where the GPR modules have 4.7M.
LORA = SHORT.changed(tune="lora", lora_rank=15, without=["perception", "reasoning"])
ABLATIONS = {
    "… without the calibration reward": (SHORT.changed(without=["calibration"]), PPO_STEPS),
    "… without the perception path": (SHORT.changed(without=["perception"]), PPO_STEPS),
    "… without the reasoning path": (SHORT.changed(without=["reasoning"]), PPO_STEPS),
    "… without attribution labels": (SHORT.changed(without=["labels"]), PPO_STEPS),
    "LoRA alone, warm start": (LORA, 0),
}
# Each is a curriculum's size and targets, and the warm start's settings.
TABMWP = {
    "Whole targets, 33 steps": (269, "whole", SHORT),
    "Condensed targets, 34 steps": (269, "condensed", SHORT),
    "Condensed targets, 135 steps": (538, "condensed", DEFAULT),
}
CHARTQA = {"Whole targets": (450, "whole", DEFAULT), "Answers as targets": (450, "answers", DEFAULT)}


def print_header(*more):
    columns = ["Variant", "Accuracy", "Tokens", "Fast / perception / reasoning", "Seconds an answer", *more]
    print(f"\n| {' | '.join(columns)} |\n|---{'|--:' * (len(columns) - 1)}|")


def print_row(name, score, *more):
    shares = " / ".join(f"{100 * share:.0f}" for share in score.route_shares or ())
    cells = [name, f"{score.accuracy:.1%}", f"{score.mean_tokens:.1f}", shares, f"{score.seconds_per_answer:.2f}"]
    print(f"| {' | '.join([*cells, *more])} |", flush=True)


def points(difference):
    return f"{difference.points:+.1f} ({difference.low:+.1f} to {difference.high:+.1f})"


def length_change(before, after, workspace):
    """With a paired 95% interval, by drawing whole images with replacement."""
    query = "SELECT group_id, sum(tokens)::INT AS tokens FROM scores WHERE evaluation_id = '{}' AND role = 'model'"
    old, new = (
        gpro_data.sql(
            f"{query.format(each.evaluation_id)} AND NOT seen GROUP BY 1 ORDER BY 1", workspace=workspace
        ).tokens.to_numpy()
        for each in (before, after)
    )
    draws = np.random.default_rng(0).integers(len(old), size=(10_000, len(old)))
    low, high = np.quantile(new[draws].sum(1) / old[draws].sum(1) - 1, [0.025, 0.975])
    return f"{new.sum() / old.sum() - 1:+.0%} ({low:+.0%} to {high:+.0%})"


def unseen(results):
    return next(result for result in results if not result.seen)


def charts(folder, config, others):
    model, workspace = "smolvlm-256m", folder / "workspace"
    shared = {"workspace": workspace, "loader": gpro_data.ModelLoader()}
    train, test = folder / "train.jsonl", folder / "test.jsonl"
    for file, count, seed in ((train, 120, 1), (test, 100, 3)):
        if not file.exists():
            gpro_data.write_charts(file, count, seed)
    gpro_data.mine(model, train, rollouts=2, max_new_tokens=48, **shared)
    gpro_data.attribute("probe", **shared)
    gpro_data.build_curriculum(840, workspace=workspace)
    variants = {"Warm start": (config, 0), "Warm start + PPO": (config, PPO_STEPS), **others}
    trained = {name: gpro_data.train(config=c, steps=n, **shared).checkpoint for name, (c, n) in variants.items()}

    whole = unseen(gpro_data.evaluate(trained["Warm start + PPO"], data=test, random_routes=True, **shared))
    results = {
        name: unseen(gpro_data.evaluate(checkpoint, data=test, **shared)) for name, checkpoint in trained.items()
    }
    print_header("Less the base", "Warm start + PPO, less this")
    print_row("Base", whole.base, "", points(whole.against_base))
    for name, result in results.items():
        behind = "" if name == "Warm start + PPO" else points(gpro_data.compare(result, whole, workspace=workspace))
        print_row(name, result.model, points(result.against_base), behind)
    print_row("… with random routes", whole.random_routes, "", points(whole.against_random_routes))


def real(folder, data, teacher, columns, variants):
    model, workspace = "smolvlm2-500m", folder / "workspace"
    shared = {"workspace": workspace, "loader": gpro_data.ModelLoader()}
    mined = gpro_data.mine(
        model, data / "train.jsonl", columns=columns, prompt="think", max_new_tokens=TOKEN_CAP, rollouts=2, **shared
    )
    labelled = gpro_data.attribute(teacher, **shared)
    print(f"\n{data.name}: {mined.run.failed} of {mined.run.answered} failed; {teacher} labelled {labelled.causes}")
    asked = {"data": data / "test.jsonl", "max_new_tokens": TOKEN_CAP, "against": "none", **shared}
    base = unseen(gpro_data.evaluate(model, prompt="think", **asked))
    results = {"Base, told to be brief": unseen(gpro_data.evaluate(model, prompt="brief", **asked))}
    for name, (rows, targets, config) in variants.items():
        gpro_data.build_curriculum(rows, targets=targets, workspace=workspace)
        checkpoint = gpro_data.train(config=config, steps=0, **shared).checkpoint
        results[name] = unseen(gpro_data.evaluate(checkpoint, **asked))

    print_header("Accuracy, less the base", "Length, against the base")
    print_row("Base", base.model, "", "")
    for name, result in results.items():
        change = gpro_data.compare(base, result, workspace=workspace)
        print_row(name, result.model, points(change), length_change(base, result, workspace))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("parts", nargs="+", choices=["charts", "ablations", "tabmwp", "chartqa"])
    parser.add_argument("--real-data", type=Path, default=Path())
    options = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("gpro_data").setLevel(logging.INFO)
    for part in options.parts:
        if part == "charts":
            charts(options.scratch / "charts", DEFAULT, {})
        elif part == "ablations":
            charts(options.scratch / "charts", SHORT, ABLATIONS)
        elif part == "tabmwp":
            real(options.scratch / part, options.real_data / part, "probe", {"description": "table"}, TABMWP)
        else:
            real(options.scratch / part, options.real_data / part, "smolvlm2-500m", {}, CHARTQA)


if __name__ == "__main__":
    main()
