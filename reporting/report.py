"""`report`: one HTML file with no scripts and no links to anything outside it."""

import os
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined
from markupsafe import Markup

from ..attribution.agreement import agreements
from ..attribution.habits import count_habits
from ..attribution.mmrefine import CREDIT
from ..attribution.trust import trust_in
from ..core.errors import GproError, UsageError
from ..core.files import atomic_write
from ..core.layout import Layout, PathLike
from ..core.records import Route, diagnosed, leading_route
from ..data.curriculum_folder import read_manifest
from ..evaluation.evaluate import HELD_OUT
from ..evaluation.scores import Evaluation, read_evaluation
from ..models.checkpoint import checkpoint_history, public_name
from ..remote.prices import dollars_text
from ..store.database import Store
from ..store.reading import store_to_read
from ..store.runs import mined_run
from ..store.summaries import summarise_runs, summarise_sources
from ..training.run import TrainResult
from . import findings
from .curves import training_curves

MAX_EVALUATIONS = 40

# Each model's newest evaluation on each benchmark, the newest first.
_EVALUATIONS = """
SELECT evaluation_id FROM evaluations
QUALIFY row_number() OVER (PARTITION BY run_id, benchmark ORDER BY evaluated_at DESC) = 1
ORDER BY evaluated_at DESC LIMIT ?
"""

_TEACHERS = """
SELECT teacher, count(cause) AS labels, count(problem) AS problems, sum(input_tokens + output_tokens) AS tokens
FROM labels WHERE run_id = ? GROUP BY ALL ORDER BY labels DESC LIMIT 20
"""


def report(*, model: PathLike | None = None, out: PathLike | None = None, workspace: PathLike | None = None) -> Path:
    """Write the report on the latest mined model, or on `model`, and return its path."""
    layout = Layout.at(workspace)
    path = layout.root / "report.html" if out is None else Path(out).expanduser().resolve()
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise UsageError("Give --out a file name that ends in .html.")
    if path.parent.is_dir() and not os.access(path.parent, os.W_OK):
        raise GproError(f"{path.parent} is read-only. Give --out a file in another folder.")
    with store_to_read(layout) as store:
        content = _mining(store, model) | _training(layout) | _evaluations(store)
    if not content["sources"] and not content["evaluations"]:
        raise GproError(f"{layout.root} has nothing to report yet. Run `gpro-data mine` first.")

    jinja = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    jinja.filters |= {
        "count": "{:,.0f}".format,
        "percent": lambda share, places=0: f"{share:.{places}%}",
        "diagnosed": diagnosed,
        "dollars": dollars_text,
        "public": public_name,
        "leading": lambda routes: leading_route(routes).name.lower(),
        "route": lambda digit: Route(int(digit)).name.lower(),
    }
    page, style = (files(__package__).joinpath(name).read_text("utf-8") for name in ("report.html", "report.css"))
    with atomic_write(path) as draft:
        draft.write_text(jinja.from_string(page).render(content, style=Markup(style)), encoding="utf-8")
    return path


def _mining(store: Store, model: PathLike | None) -> dict[str, Any]:
    runs = [run for run in summarise_runs(store) if run.answered]
    content: dict[str, Any] = {"sources": summarise_sources(store), "run": None, **findings.labellers(store)}
    if not runs and model is None:
        return content
    run_id = mined_run(store, model).run_id
    summary = next(run for run in runs if run.run_id == run_id)
    names = [public_name(run.model) for run in runs]
    trust = {run.run_id: trust_in(store, run.run_id) for run in runs if run.causes or run.run_id == run_id}
    by_model = {
        name if names.count(name) == 1 else f"{name} ({run.run_id})": run.causes
        for name, run in zip(names, runs, strict=True)
        if run.run_id == run_id or (run.causes and not trust[run.run_id].causes_in_doubt)
    }
    return content | {
        "run": summary,
        "mmrefine_credit": CREDIT,
        "trust": trust[run_id],
        "causes": {
            "By model": findings.perception_rates(by_model),
            "By source": findings.causes_by(store, run_id, "source"),
            "By category": findings.causes_by(store, run_id, "category"),
        },
        "difficulty": findings.difficulty(store, run_id),
        "habits": [
            findings.Tally(habit.capitalize(), count, summary.failed + summary.cut_off)
            for habit, count in count_habits(store, run_id).items()
        ],
        "lengths": findings.accuracy_by_length(store, run_id),
        "teachers": store.rows(_TEACHERS, [run_id]),
        "spending": store.rows("FROM spending ORDER BY dollars DESC LIMIT 20"),
        "agreements": agreements(store, run_id)[:20],
        "examples": findings.example_failures(store, run_id),
    }


def _training(layout: Layout) -> dict[str, Any]:
    curriculum, checkpoint = layout.curricula.latest(), layout.checkpoints.latest()
    trained = TrainResult.of(checkpoint) if checkpoint and checkpoint.is_dir() else None
    return {
        "curriculum": read_manifest(curriculum) if curriculum and curriculum.is_dir() else None,
        "trained": trained,
        "rounds": [(folder.name, description.outcome) for folder, description in checkpoint_history(layout)],
        "curves": training_curves(trained) if trained else {},
    }


def _evaluations(store: Store) -> dict[str, Any]:
    ids = [row["evaluation_id"] for row in store.rows(_EVALUATIONS, [MAX_EVALUATIONS])]
    results = [result for evaluation_id in ids for result in read_evaluation(store, evaluation_id)]
    content: dict[str, Any] = {"evaluations": results, "headline": None, "changed_examples": [], "routed": []}
    if compared := [result for result in results if result.against_base]:
        latest = [result for result in compared if result.model.model == compared[0].model.model]
        headline: Evaluation = min(latest, key=lambda result: (result.seen, result.benchmark != HELD_OUT))
        changes, no_failures = findings.changes(store, headline.evaluation_id, headline.seen)
        content |= {
            "headline": headline,
            "changes": changes,
            "no_failures": no_failures,
            "changed_examples": findings.changed_examples(store, headline.evaluation_id, headline.seen),
            "routed": findings.routed_answers(store, headline.evaluation_id, headline.seen),
        }
    return content
