"""Hide what is known of the images, find causes with no key, and compare with the probes that know it.

    python benchmarks/probes.py SCRATCH charts
    python benchmarks/probes.py SCRATCH tabmwp --real-data FOLDER
    python benchmarks/probes.py SCRATCH charts --tiny MODEL

FOLDER holds tabmwp/train-large.jsonl, with its images. With --dev, it takes the rows that the method was chosen on.
Every reply is kept in SCRATCH, so another rule costs no model time. Times are of the first run, on the CPU.
"""

import argparse
import json
import os
import random
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import gpro_data
from gpro_data.attribution.failures import first_failures
from gpro_data.attribution.probes.by_description import by_description
from gpro_data.attribution.probes.by_facts import by_facts
from gpro_data.attribution.probes.experiment import answer_text, look_up, run_experiments
from gpro_data.attribution.probes.tables import cells_in, needed_cells
from gpro_data.attribution.probes.verification import verification
from gpro_data.core.layout import Layout
from gpro_data.core.records import DIAGNOSES, Cause, Fact
from gpro_data.data.charts import invent_charts, write_charts
from gpro_data.inference.engine import student_starter
from gpro_data.models.loader import ModelLoader
from gpro_data.store.database import Store
from gpro_data.store.runs import mined_run

CHARTS, CHART_SEEDS = 80, {"dev": 1, "test": 17}
TABMWP_ROWS = {"dev": slice(700, 860), "test": slice(860, None)}
# Of the test rows. Model-labelled, from each table and response, without sight of what the probes said.
TABMWP_CAUSES = Path(__file__).with_name("tabmwp_causes.json")


def read_rows(file):
    rows = [json.loads(line) for line in file.read_text(encoding="utf-8").splitlines()]
    return [row | {"image": str(file.parent.resolve() / row["image"])} for row in rows]


def chart_rows(options):
    count, seed = 2 if options.tiny else CHARTS, CHART_SEEDS[options.split]
    file = options.scratch / f"drawn-{options.split}.jsonl"
    rows = read_rows(file if file.is_file() else write_charts(file, count, seed))
    charts = [chart for chart, questions in invent_charts(count, seed) for _ in questions]
    return [
        row
        | {
            "description": f'A {chart.kind} chart titled "{chart.title}". {chart.reading(*chart.values)}',
            "kinds": ["multi-step", row["category"]] * (len(row["facts"]) > 1),
        }
        for row, chart in zip(rows, charts, strict=True)
    ]


def tabmwp_rows(options):
    """A question is multi-step unless it asks for one entry of a schedule or record."""
    rows = read_rows(options.real_data / "tabmwp" / "train-large.jsonl")[TABMWP_ROWS[options.split]]
    for row in rows:
        kinds = ["multi-step", "stem-and-leaf plot" if row["table"].startswith("Stem") else "other table"]
        is_a_look_up = "schedule" in row["question"] or "financial record" in row["question"]
        row |= {"description": row["table"], "kinds": [] if is_a_look_up else kinds}
    return rows


class Trial:
    """One model on one set of rows, whose file gains and loses the fields that give an image's content away."""

    def __init__(self, options, name, rows):
        self.rows, self.file = {row["id"]: row for row in rows}, options.scratch / f"{name}-{options.split}.jsonl"
        self.workspace, self.loader = self.file.with_suffix(""), ModelLoader()
        self.image_root = Path(rows[0]["image"]).parent.parent
        self.times_file = self.file.with_suffix(".seconds.json")
        self.times = json.loads(self.times_file.read_bytes()) if self.times_file.is_file() else {}

    def timed(self, name, work):
        before = sum(os.times()[:4])
        work()
        self.times.setdefault(name, sum(os.times()[:4]) - before)
        self.times_file.write_text(json.dumps(self.times))

    def show(self, *fields):
        fields = ("id", "question", "answer", "choices", "image", *fields)
        self.file.write_text("".join(json.dumps({f: row.get(f) for f in fields}) + "\n" for row in self.rows.values()))
        gpro_data.ingest(self.file, image_root=self.image_root, workspace=self.workspace)

    def mine(self, model, **asking):
        self.show()
        self.timed("mining", lambda: gpro_data.mine(model, workspace=self.workspace, loader=self.loader, **asking))
        self.store = Store(Layout.at(self.workspace))
        self.run = mined_run(self.store)
        self.ids = {row["sample_id"]: row["id"] for row in self.store.rows("SELECT sample_id, id FROM samples")}

    def probe(self, name, *fields):
        self.show(*fields)
        self.timed(name, lambda: gpro_data.attribute("probe", workspace=self.workspace, loader=self.loader))
        return {self.ids[row["sample_id"]]: row["cause"] for row in self.store.rows("FROM attributions")}

    def probe_without_ocr(self):
        with patch("gpro_data.attribution.probes.labelling.tables_in", return_value={}):
            return self.probe("no OCR")

    def try_experiment(self, design):
        """`design` is given each failure and its row. Failures for which it gives None are left out."""
        failures = {self.ids[f.question.sample_id]: f for f in first_failures(self.store, self.run.run_id, None).rows}
        experiments = {id: each for id, failure in failures.items() if (each := design(failure, self.rows[id]))}
        start = student_starter(self.store, self.run, (), self.loader)
        labels = run_experiments(self.store, self.run, start, list(experiments.values()))
        return {id: label.cause for id, label in zip(experiments, labels, strict=True)}


def balanced_accuracy(pairs):
    """Over the failures that were given a cause. None if those are all of one known cause."""
    said = [[given == cause for known, given in pairs if known == cause and given in DIAGNOSES] for cause in DIAGNOSES]
    return sum(sum(hits) / len(hits) for hits in said) / 2 if all(said) else None


def print_scores(title, trial, known, methods):
    """The interval is a bootstrap over images, as questions about one image fail together."""
    print(
        f"\n{title}\n\n| Method | Questions | Failures | Given a cause | Perception found | Reasoning found |", end=""
    )
    print(" Balanced accuracy (95% interval) |\n|---|---|--:|--:|--:|--:|--:|")
    for name, causes in methods.items():
        for kind in dict.fromkeys(["all", *(kind for id in sorted(causes) for kind in trial.rows[id]["kinds"])]):
            ids = [id for id in causes if kind in ("all", *trial.rows[id]["kinds"])]
            by_image = defaultdict(list)
            for id in ids:
                by_image[trial.rows[id]["image"]].append((known.get(id), causes[id]))
            groups, rng = list(by_image.values()), random.Random(0)
            pairs = [pair for group in groups for pair in group]
            draws = ([pair for group in rng.choices(groups, k=len(groups)) for pair in group] for _ in range(1000))
            spread = sorted(score for draw in draws if (score := balanced_accuracy(draw)) is not None)
            score, cut = balanced_accuracy(pairs), len(spread) // 40
            shown = "-" if score is None else f"{score:.0%} ({spread[cut]:.0%} to {spread[-1 - cut]:.0%})"
            found = [f"{pairs.count((c, c))} of {sum(pairs.count((c, d)) for d in DIAGNOSES)}" for c in DIAGNOSES]
            decided = sum(given in DIAGNOSES for _, given in pairs) / max(len(pairs), 1)
            print(f"| {name} | {kind} | {len(pairs)} | {decided:.0%} | {' | '.join(found)} | {shown} |", flush=True)


def with_a_teachers_facts(failure, row):
    """As a teacher that reads perfectly would give them: the values that the question needs, in other words."""
    question = failure.question
    cells = needed_cells(cells_in(row["description"]), question, answer_text(question, question.answers[0]), "")
    facts = tuple(Fact(look_up(question, cell.name).text, cell.numbers[0]) for cell in cells if len(cell.numbers) == 1)
    is_usable = 0 < len(facts) == len(cells) <= 4 and cells[0].heading != "Stem"
    return replace(failure, facts=facts) if is_usable else None


def print_disagreement_rules(trial, known):
    def verified(judge):
        def design(failure, row):
            if row["kinds"] and known.get(row["id"]) in DIAGNOSES and (failure := with_a_teachers_facts(failure, row)):
                return verification(failure, judge(row["id"])) if judge else by_facts(failure, as_mined=False)
            return None

        causes = trial.try_experiment(design)
        return {id: cause if cause in DIAGNOSES or not judge else judge(id) for id, cause in causes.items()}

    rules = {
        "Probes always win": verified(None),
        "Our rule, and a teacher that always says reasoning": verified(lambda id: Cause.REASONING),
        "Our rule, and a teacher that is always right": verified(lambda id: Cause(known[id])),
    }
    print_scores("Who should win when a teacher's facts are probed", trial, known, rules)


def asked_again(trial):
    return trial.try_experiment(lambda failure, row: by_description(replace(failure, description=row["description"])))


def charts(options):
    trial = Trial(options, "charts", chart_rows(options))
    trial.mine(options.tiny or "smolvlm-256m", max_new_tokens=4 if options.tiny else None)
    methods = {"Plain rows, no OCR": trial.probe_without_ocr(), "Plain rows": trial.probe("OCR")}
    known = trial.probe("facts", "facts")
    methods |= {"With a description": trial.probe("description", "description"), "Asking again": asked_again(trial)}
    print_scores("Generated charts, against the probes that have the facts", trial, known, methods)
    print_disagreement_rules(trial, known)
    return trial


def tabmwp(options):
    trial = Trial(options, "tabmwp", tabmwp_rows(options))
    trial.mine("smolvlm2-500m", prompt="think", max_new_tokens=256, rollouts=0)
    methods = {"Plain rows, no OCR": trial.probe_without_ocr(), "Plain rows": trial.probe("OCR")}
    with_table = trial.probe("description", "description")
    print_scores("TabMWP, against the probes that have the table", trial, with_table, methods)
    labelled = {f"tabmwp-{id}": cause for cause, ids in json.loads(TABMWP_CAUSES.read_bytes()).items() for id in ids}
    print_scores("TabMWP, against a model's labels", trial, labelled, methods | {"With the table": with_table})
    print_disagreement_rules(trial, labelled)
    print_scores("TabMWP, against a model's labels", trial, labelled, {"Asking again": asked_again(trial)})
    return trial


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("rows", choices=["charts", "tabmwp"])
    parser.add_argument("--real-data", type=Path, default=Path())
    parser.add_argument("--dev", dest="split", action="store_const", const="dev", default="test")
    parser.add_argument("--tiny", metavar="MODEL", help="a few charts with this model, to see that it runs")
    options = parser.parse_args()
    options.scratch.mkdir(parents=True, exist_ok=True)
    times = {"charts": charts, "tabmwp": tabmwp}[options.rows](options).times
    probing = times["no OCR"] + times["OCR"]
    print(f"\nMining took {times['mining']:.0f} s. Probing plain rows took {probing:.0f} s,", end=" ")
    print(f"or {times['no OCR']:.0f} s without OCR.")


if __name__ == "__main__":
    main()
