"""`demo`: the four stages on generated charts, and what they changed on charts that were not trained on."""

import logging
import os
from pathlib import Path

from ..attribution.attribute import attribute
from ..core.errors import GproError
from ..core.layout import Layout
from ..curation.curriculum.build import build_curriculum
from ..curation.mining import mine
from ..curation.sources.ingest import ingest
from ..data.charts import write_charts
from ..evaluation.evaluate import evaluate
from ..models.loader import ModelLoader
from ..reporting.report import report
from ..training.config import TrainConfig
from ..training.run import train
from . import score_views, views

log = logging.getLogger(__name__)

TOKEN_CAP = 48
CHARTS_PER_PPO_STEP = 30
QUICK = TrainConfig().changed(warm_start={"epochs": 2, "gpr_epochs": 0.5})  # Half of the defaults.


def run_demo(workspace: Path | None, model: str, charts: int) -> None:
    root = Layout.at(workspace or os.environ.get("GPRO_WORKSPACE") or "gpro-demo").root
    folder = root / "demo-charts"
    if Layout(root).database.exists() and not folder.exists():
        raise GproError(f"{root} holds other work, which the demo would mix with. Give --workspace a new folder.")
    loader = ModelLoader()  # Shared, so that each image is encoded once for all the stages.

    log.info("1/5 Mining: %s answers questions about %d generated charts.", model, charts)
    training, test = folder / f"train-{charts}.jsonl", folder / f"test-{charts // 3}.jsonl"
    for file, count, seed in ((training, charts, 1), (test, charts // 3, 2)):
        if not file.exists():
            write_charts(file, count, seed)
    ingest(f"test={test}", holdout=1, workspace=root)
    mine(model, f"train={training}", rollouts=2, max_new_tokens=TOKEN_CAP, workspace=root, loader=loader)

    # The test rows too, which no curriculum takes, so that the report can say which kind of failure was fixed.
    mine(model, "test", held_out=True, rollouts=0, max_new_tokens=TOKEN_CAP, workspace=root, loader=loader)

    log.info("2/5 Attributing: did it misread the chart, or read it and go wrong afterwards?")
    labelled = attribute("probe", workspace=root, loader=loader)

    log.info("3/5 Building a curriculum.")
    build_curriculum(workspace=root, loader=loader)

    log.info("4/5 Training.")
    trained = train(config=QUICK, steps=max(1, charts // CHARTS_PER_PPO_STEP), workspace=root, loader=loader)

    log.info("5/5 Testing on charts that it has not seen.")
    results = evaluate(trained.checkpoint, workspace=root, loader=loader)

    print(f"\n{model} failed {labelled.run.failed} of {labelled.run.answered} questions:\n")
    views.show_causes(labelled.run.causes)
    score_views.show_evaluations(results)
    print(f"The report: {views.short_path(report(workspace=root))}")
    print("\nLook at the causes, then try your own questions:")
    print(" ", views.command("sql 'SELECT cause, evidence FROM attributions LIMIT 10'", root))
    print(" ", views.command(f"mine --model {model} --data YOUR_FILE.jsonl --limit 20", None))
