"""`status`: where the work stands, and what comes next."""

from dataclasses import dataclass
from pathlib import Path

from ..attribution.habits import count_habits
from ..attribution.trust import Trust, trust_in
from ..core.layout import Layout, PathLike
from ..models.checkpoint import checkpoint_history
from ..remote.spending import total_spending
from ..store.migrations import SCHEMA_VERSION
from ..store.reading import store_to_read
from ..store.summaries import RunSummary, SourceSummary, latest_answered, summarise_runs, summarise_sources


@dataclass(frozen=True)
class Round:
    """One checkpoint, with its scores and those of its starting model on the validation rows."""

    checkpoint: str
    curriculum_id: str
    accuracy_before: float | None
    accuracy: float | None
    length: float | None


@dataclass(frozen=True)
class Status:
    workspace: str
    schema_version: int
    sources: list[SourceSummary]
    runs: list[RunSummary]
    # These two are of the latest run that has answers.
    trust: Trust
    habits: dict[str, int]
    spending: float
    open_batches: int
    curriculum: str | None
    checkpoint: str | None
    rounds: list[Round]  # The latest checkpoint comes last, after those that it was trained from.
    next_command: str


def status(*, workspace: PathLike | None = None) -> Status:
    layout = Layout.at(workspace)
    sources, runs, spending, open_batches = [], [], 0.0, 0
    trust, habits, latest = Trust([]), {}, None
    evaluated: list[str] = []
    if layout.database.is_file():
        with store_to_read(layout) as store:
            sources, runs, spending = summarise_sources(store), summarise_runs(store), total_spending(store)
            latest = latest_answered(runs)
            trust = trust_in(store, latest.run_id if latest else None)
            habits = count_habits(store, latest.run_id) if latest else {}
            open_batches = len(store.rows("SELECT tag FROM batches WHERE outcome IS NULL"))
            evaluated = [
                Path(row["model"]).name for row in store.rows("FROM runs SEMI JOIN evaluations USING (run_id)")
            ]
    curriculum, checkpoint = layout.curricula.latest(), layout.checkpoints.latest()
    if not latest and not curriculum and not checkpoint:
        next_command = "mine --model MODEL" if sources else "improve --model MODEL --data FILE"
    elif latest and latest.failed and not latest.causes and curriculum is None and checkpoint is None:
        next_command = "attribute --teacher probe"
    elif curriculum is None and checkpoint is None:
        next_command = "build-curriculum"
    else:
        next_command = "train" if checkpoint is None else "report" if checkpoint.name in evaluated else "evaluate"
    return Status(
        workspace=str(layout.root),
        schema_version=SCHEMA_VERSION,
        sources=sources,
        runs=runs,
        trust=trust,
        habits=habits,
        spending=spending,
        open_batches=open_batches,
        curriculum=None if curriculum is None else str(curriculum),
        checkpoint=None if checkpoint is None else str(checkpoint),
        rounds=[
            Round(
                folder.name,
                each.curriculum_id,
                each.outcome.stages[0].accuracy if each.outcome.stages else None,
                each.outcome.validation.get("accuracy"),
                each.outcome.validation.get("length"),
            )
            for folder, each in checkpoint_history(layout)
        ],
        next_command=f"gpro-data {next_command}",
    )
