"""What the default `train` does, beside plain LoRA and other controls. Stop it at any time: a rerun resumes.

    python benchmarks/experiment.py SCRATCH charts labels scarce --seeds 0 1
    python benchmarks/experiment.py SCRATCH tabmwp chartqa --real-data FOLDER
    python benchmarks/experiment.py SCRATCH paper solutions --real-data FOLDER
    python benchmarks/experiment.py SCRATCH charts --tiny MODEL

FOLDER holds tabmwp/train-large.jsonl, tabmwp/test-large.jsonl, chartqa/train.jsonl and chartqa/test.jsonl, with their
images. Nothing is trained on test rows. With --dev, other charts are scored: use those to choose settings.
"""

import argparse
import json
import logging
import random
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd

import gpro_data
from gpro_data.core.files import atomic_write
from gpro_data.core.statistics import difference
from gpro_data.training.run import TrainResult

# The seeds of the generated charts, and how many there are of each. Every chart has five questions.
CHARTS = {"train": (1, 120), "dev": (2, 60), "test": (7, 100)}
# The rows between these two were used to choose settings for SmolVLM-256M.
TABMWP_TRAIN, TABMWP_TEST = slice(400), slice(700, 1000)
# These keep their last weights unchecked, as another tool would.
PLAIN_LORA = {"tune": "plain-lora", "ppo": {"validations": 0}}
WARM_START = {"ppo": {"steps": 0, "validations": 0}}
# To fit 2 cores, SmolVLM2-500M gets few rows. All variants but the default from plain rows get this short training.
PAPER_TRAIN, SHORT_TRAINING = slice(400), {"warm_start": {"epochs": 2}, "ppo": {"steps": 0}}


@dataclass
class Experiment:
    options: argparse.Namespace
    loader: gpro_data.ModelLoader = field(default_factory=gpro_data.ModelLoader)

    def workspace(self, name):
        """All workspaces share their image features."""
        workspace = self.options.scratch / name / "workspace"
        for each in (workspace, features := self.options.scratch / "features"):
            each.mkdir(parents=True, exist_ok=True)
        if not (workspace / "features").exists():
            (workspace / "features").symlink_to(features.resolve())
        return workspace

    def mined(self, name, rows, **options):
        """A workspace in which the model has answered these rows."""
        workspace = self.workspace(name)
        data = write_rows(workspace.parent / "train.jsonl", rows)
        gpro_data.mine(self.options.tiny or "smolvlm-256m", data, workspace=workspace, loader=self.loader, **options)
        return workspace

    def config(self, seed):
        config = gpro_data.TrainConfig(seed=seed)
        if self.options.tiny:
            return config.changed(warm_start={"epochs": 1}, ppo={"epochs": 0.1, "batch_size": 2})
        return config

    def trained(self, workspace, seed, targets="auto", **changes):
        shared = {"workspace": workspace, "loader": self.loader}
        out = workspace / "curricula" / targets
        if not out.exists():
            gpro_data.build_curriculum(targets=targets, out=out, **shared)
        return gpro_data.train(curriculum=out, config=self.config(seed).changed(**changes), **shared).checkpoint

    def scores(self, model, workspace, test, **options):
        """A row for each test question."""
        asked = {"data": test, "against": "none", "workspace": workspace, "loader": self.loader}
        (result, *_) = gpro_data.evaluate(model, **asked, **options)
        columns = "position, group_id, score, tokens, seconds, seen"
        query = f"SELECT {columns} FROM scores WHERE evaluation_id = '{result.evaluation_id}'"
        scores = gpro_data.sql(query, workspace=workspace).set_index("position").sort_index()
        scores["hours"] = training_hours(model)
        logging.info("%s: %.1f%% right in %.1f tokens", model, 100 * scores.score.mean(), scores.tokens.mean())
        return scores

    def chart_rows(self, split):
        seed, count = CHARTS[split]
        file = self.options.scratch / "generated" / f"{split}.jsonl"
        if not file.exists():
            gpro_data.write_charts(file, 1 if self.options.tiny else count, seed)
        return file, read_rows(file)

    def chart_workspace(self, name, rows):
        workspace = self.mined(name, rows, max_new_tokens=48)
        if not (workspace / "curricula").exists():
            gpro_data.attribute("probe", workspace=workspace, loader=self.loader)
        return workspace

    def on_charts(self, workspace, *, slow_paths=None, **changes):
        test, _ = self.chart_rows("dev" if self.options.dev else "test")
        checkpoints = (self.trained(workspace, seed, **changes) for seed in self.options.seeds)
        return [self.scores(checkpoint, workspace, test, slow_paths=slow_paths) for checkpoint in checkpoints]

    def charts(self):
        """Every row has the generator's solution."""
        workspace = self.chart_workspace("charts", self.chart_rows("train")[1])
        test, _ = self.chart_rows("dev" if self.options.dev else "test")
        return {
            "Plain LoRA": self.on_charts(workspace, targets="whole", **PLAIN_LORA),
            "Default": self.on_charts(workspace),
            "Its warm start, slow paths off": self.on_charts(workspace, slow_paths=False, **WARM_START),
            "Its warm start, slow paths on": self.on_charts(workspace, **WARM_START),
            "Base": [self.scores(self.options.tiny or "smolvlm-256m", workspace, test, max_new_tokens=48)],
        }

    def labels(self):
        """The adapters' warm start, with the probes' labels dealt out again at random, and with them as they are."""
        rows = self.chart_rows("train")[1]
        true, shuffled = (self.chart_workspace(name, rows) for name in ("charts", "shuffled"))
        if not (shuffled / "curricula").exists():
            with duckdb.connect(shuffled / "workspace.duckdb") as database:
                ids, causes = zip(
                    *database.sql("SELECT sample_id, cause FROM labels ORDER BY 1").fetchall(), strict=True
                )
                dealt = list(zip(random.Random(0).sample(causes, len(causes)), ids, strict=True))
                database.executemany("UPDATE labels SET cause = ? WHERE sample_id = ?", dealt)
        return {
            "Shuffled labels": self.on_charts(shuffled, lora_vision=True, **PLAIN_LORA),
            "True labels": self.on_charts(true, slow_paths=False, **WARM_START),
        }

    def scarce(self):
        """Only the questions about every fifth chart have solutions, and the facts that those read off."""
        rows = [plain(row) if n // 5 % 5 else row for n, row in enumerate(self.chart_rows("train")[1])]
        workspace = self.chart_workspace("scarce", rows)
        return {"Warm start": self.on_charts(workspace, ppo={"steps": 0}), "Default": self.on_charts(workspace)}

    def real(self, name, train, test):
        train, test = ([plain(row) for row in rows] for rows in (train, test))
        workspace = self.mined(name, train)
        test = write_rows(workspace.parent / "test.jsonl", test)
        variants = {"Default": {}, "LoRA on the bare answers": {"targets": "answers", **PLAIN_LORA}}
        trained = {
            variant: [self.trained(workspace, seed, **changes) for seed in self.options.seeds]
            for variant, changes in variants.items()
        }
        models = {"Base": [self.options.tiny or "smolvlm-256m"], **trained}
        return {variant: [self.scores(model, workspace, test) for model in each] for variant, each in models.items()}

    def tabmwp(self):
        rows = read_rows(self.options.real_data / "tabmwp" / "train-large.jsonl")
        return self.real("tabmwp", rows[TABMWP_TRAIN], rows[TABMWP_TEST])

    def chartqa(self):
        folder = self.options.real_data / "chartqa"
        return self.real("chartqa", read_rows(folder / "train.jsonl"), read_rows(folder / "test.jsonl"))

    def thinking(self, workspace, shape, variants, **changes):
        """`improve` on a model that thinks step by step, and `variants` of its training on the same rows."""
        model, few = self.options.tiny or "smolvlm2-500m", slice(12 if self.options.tiny else None)
        train, test = (
            read_rows(self.options.real_data / "tabmwp" / f"{n}-large.jsonl")[few] for n in ("train", "test")
        )
        data = write_rows(workspace.parent / "train.jsonl", map(shape, train[PAPER_TRAIN]))
        test = write_rows(self.workspace("paper, plain rows").parent / "test.jsonl", map(plain, test))
        asked = {"prompt": "think", "max_new_tokens": 128 if self.options.tiny else 256}
        config = self.config(seed := self.options.seeds[0]).changed(**changes)
        default = gpro_data.improve(model, data, test=test, config=config, workspace=workspace, **asked).checkpoint
        others = {name: self.trained(workspace, seed, **SHORT_TRAINING | each) for name, each in variants.items()}
        return {
            "Base": [self.scores(model, workspace, test, **asked)],
            "Base, told to be brief": [self.scores(model, workspace, test, **asked | {"prompt": "brief"})],
        } | {name: [self.scores(each, workspace, test)] for name, each in {**others, "Default": default}.items()}

    def paper(self):
        variants = {"LoRA on the bare answers": {"targets": "answers", **PLAIN_LORA}, "Default, without PPO": {}}
        return self.thinking(self.workspace("paper, plain rows"), plain, variants, ppo={"patience": 1})

    def solutions(self):
        """The same rows with their tables and solutions. It starts from the answers that `paper` has stored."""
        workspace = self.options.scratch / "paper, solutions" / "workspace"
        if not workspace.exists():
            training = shutil.ignore_patterns("curricula", "training", "checkpoints", "plans")
            with atomic_write(workspace) as draft:
                shutil.copytree(self.workspace("paper, plain rows"), draft, symlinks=True, ignore=training)
        lora = {"LoRA on the solutions": {"targets": "whole", **PLAIN_LORA}}
        return self.thinking(workspace, with_solution, lora, **SHORT_TRAINING)


def training_hours(model):
    """Of the steps alone, without validation."""
    if not (Path(model) / "gpro.json").is_file():
        return 0
    result = TrainResult.of(Path(model))
    return sum(step["seconds"] for step in result.warm_start + result.ppo) / 3600


def with_solution(row):
    return plain(row) | {"description": row["table"], "solution": row["solution"]}


def plain(row):
    return {key: row[key] for key in ("question", "answer", "choices", "image") if key in row}


def read_rows(file):
    rows = map(json.loads, file.read_text(encoding="utf-8").splitlines())
    return [row | {"image": str((file.parent / row["image"]).resolve())} for row in rows]


def write_rows(file, rows):
    if not file.exists():
        file.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return file


def length_change(before, after):
    """With a paired 95% interval, from drawing whole images with replacement."""
    old, new = (scores.groupby("group_id").tokens.sum().to_numpy() for scores in (before, after))
    draws = np.random.default_rng(0).integers(len(old), size=(10_000, len(old)))
    low, high = np.quantile(new[draws].sum(1) / old[draws].sum(1) - 1, [0.025, 0.975])
    return f"{new.sum() / old.sum() - 1:+.0%} ({low:+.0%} to {high:+.0%})"


def print_table(part, variants):
    """Each question's score is averaged over the seeds. Questions that resemble a training row are left out."""
    unseen = ~pd.concat([scores.seen for seeds in variants.values() for scores in seeds], axis=1).any(axis=1)
    variants = {name: [scores[unseen] for scores in seeds] for name, seeds in variants.items()}
    means = {
        name: pd.concat(seeds).groupby("position").agg({"group_id": "first", "score": "mean", "tokens": "mean"})
        for name, seeds in variants.items()
    }
    controls = [next(iter(means)), *(name for name in means if name.startswith("LoRA") or "without PPO" in name)]
    print(f"\n{part}, {unseen.sum()} questions\n")
    compared = "".join(f" Points minus {name} | Length against {name} |" for name in controls)
    print(f"| Variant | Accuracy | By seed | Tokens | Seconds an answer | Hours of training |{compared}")
    print(f"|---{'|--:' * (5 + 2 * len(controls))}|")
    for name, mean in means.items():
        cells = [name, f"{mean.score.mean():.1%}", ", ".join(f"{each.score.mean():.1%}" for each in variants[name])]
        every = pd.concat(variants[name])
        cells += [f"{mean.tokens.mean():.1f}", f"{every.seconds.mean():.2f}", f"{every.hours.mean():.2f}"]
        for control in controls:
            points = difference(list(zip(mean.group_id, mean.score - means[control].score, strict=True)))
            cells += ["", ""] if name == control else [str(points), length_change(means[control], mean)]
        print(f"| {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scratch", type=Path)
    parts = ["charts", "labels", "scarce", "tabmwp", "chartqa", "paper", "solutions"]
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--real-data", type=Path, default=Path())
    parser.add_argument("--seeds", nargs="+", type=int, default=[0], help="of training")
    parser.add_argument("--dev", action="store_true", help="score the development charts, not the test charts")
    parser.add_argument("--tiny", metavar="MODEL", help="a few rows and steps with this model, to see that it runs")
    options = parser.parse_args()
    logging.basicConfig(format="%(asctime)s %(message)s", level=logging.INFO)
    experiment = Experiment(options)
    for part in options.parts:
        print_table(part, getattr(experiment, part)())


if __name__ == "__main__":
    main()
