"""`improve`: from a file of questions to a better model, through the stages that also exist as commands."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

from ..attribution.attribute import attribute
from ..attribution.failures import PROBE
from ..attribution.teachers.teacher import choose_teacher
from ..attribution.trust import Trust, trust_in
from ..core.errors import GproError, UsageError
from ..core.files import atomic_write
from ..core.hashing import content_key
from ..core.layout import Layout, PathLike, Paths, as_strings
from ..core.records import diagnosed
from ..core.settings import read_description
from ..core.statistics import rough_duration, two_figures
from ..curation.curriculum.build import build_curriculum
from ..curation.mining import mine
from ..curation.sources.ingest import ingest
from ..data.curriculum_folder import read_examples
from ..evaluation.evaluate import evaluate
from ..evaluation.scores import Evaluation
from ..inference.engine import EngineOptions, choose_engine
from ..inference.keeping import keeping_engines
from ..models.catalog import LATEST_CHECKPOINT, resolve_model
from ..models.checkpoint import TrainOutcome
from ..models.loader import ModelLoader
from ..remote.endpoints import Endpoint, require_key
from ..reporting.report import report
from ..store.database import Store
from ..store.runs import mined_run
from ..store.selection import SELECTED, RowSelection
from ..store.summaries import RunSummary, SourceSummary, summarise_run
from ..training.config import TrainConfig, read_config
from ..training.run import TrainResult, train
from ..training.schedule import EQUAL_LENGTH
from .planning import Plan, Rows, make_plan, measure_speeds, trial_rows

log = logging.getLogger(__name__)

# Unless the user says otherwise, so many of the rows are held out for the test.
TEST_SHARE, MAX_TEST_ROWS = 0.2, 1000

_ROWS = f"""
SELECT count(DISTINCT sample_id) AS count, count(DISTINCT digest) AS images FROM (
    SELECT sample_id, unnest(list_append(list_transform(images, lambda image: image.digest), NULL)) AS digest
    FROM samples SEMI JOIN ({SELECTED}) USING (sample_id)
)
"""


@dataclass(frozen=True)
class ImproveResult:
    """`run` is what mining and labelling found for the starting model. `test` compares the checkpoint with it."""

    checkpoint: Path
    run: RunSummary
    rounds: list[TrainResult]
    test: Evaluation
    report: Path
    trust: Trust  # In the labels of `run`.

    @property
    def test_rows_to_settle(self) -> int | None:
        """About how many test rows would tell a change of this size from noise. None if there is no change."""
        change = self.test.against_base
        if change is None or not change.points:
            return None
        # With the margin at 0.7 of the change, four tests in five would find it.
        return int(two_figures(self.test.model.questions * ((change.high - change.low) / 2 / 0.7 / change.points) ** 2))


def improve(
    model: PathLike,
    data: Paths,
    *,
    test: PathLike | None = None,
    teacher: str = PROBE,
    rounds: int = 1,
    time: float | timedelta | None = None,
    columns: Mapping[str, str] | None = None,
    image_root: PathLike | None = None,
    grader: str | None = None,
    prompt: str | None = None,
    max_new_tokens: int | None = None,
    max_pixels: int | None = None,
    config: PathLike | TrainConfig | None = None,
    servers: Sequence[str] = (),
    max_cost: float | None = None,
    yes: bool = False,
    skip_audit: bool = False,
    workspace: PathLike | None = None,
) -> ImproveResult:
    """Mine, label, build a curriculum and train, for up to `rounds` rounds, and then test. A rerun resumes.

    Without `test`, some rows are held out. `time` is a budget, in seconds if it is a number. `servers`, `max_cost`,
    `yes` and `skip_audit` are for the teacher.
    """
    budget = time.total_seconds() if isinstance(time, timedelta) else time
    if rounds < 1 or (budget is not None and not budget > 0) or not as_strings(data):
        raise UsageError("Give --data your questions. --rounds must be at least 1, and --time above 0.")
    if not isinstance(config, TrainConfig):
        config = TrainConfig() if config is None else read_config(config)
    layout = Layout.at(workspace)
    resolve_model(model, layout).asked(prompt, max_new_tokens, max_pixels)
    # A mistake in the teacher's name or key should not wait for the mining.
    if teacher != PROBE and isinstance(place := choose_teacher(teacher, layout, servers).place, Endpoint):
        require_key(place)

    reading: dict[str, Any] = {"columns": columns, "image_root": image_root, "grader": grader, "workspace": layout.root}
    sources, test_sources = _split(data, test, reading)
    store, names = Store(layout), [source.source for source in sources]
    gpus = _gpu_count()
    # Where every stage runs in this process, they share one loaded model.
    shares_model = gpus == 1 and not choose_engine(model, layout, EngineOptions()).is_vllm
    shared: dict[str, Any] = {"workspace": layout.root, "loader": ModelLoader() if shares_model else None}
    asking = {"prompt": prompt, "max_new_tokens": max_new_tokens, "max_pixels": max_pixels, **shared}

    training, testing = RowSelection(names), RowSelection(test_sources, held_out=True)
    pool, held_out = (Rows(**store.rows(_ROWS, vars(each))[0]) for each in (training, testing))
    asked = (os.fspath(model), names, test_sources, prompt, max_new_tokens, max_pixels, budget and rounds, budget)
    # Without `runtime`, which a user changes to resume a run that ran out of memory.
    key = content_key(asked, vars(pool), vars(held_out), config.model_dump(exclude={"runtime"}))
    plan_file = layout.plans / f"{key[:12]}.json"
    if plan_file.is_file():
        plan = read_description(plan_file, Plan, 1)
        plan = plan.model_copy(update={"config": plan.config.model_copy(update={"runtime": config.runtime})})
    else:
        run = mined_run(store, mine(model, names, limit=trial_rows(), **asking).run.run_id)
        speeds = measure_speeds(store, run, config, pool.count, shared["loader"] or ModelLoader(), gpus)
        plan = make_plan(run.location, pool, held_out, speeds, config, rounds, budget)
        with atomic_write(plan_file) as draft:
            draft.write_text(plan.model_dump_json(indent=2), encoding="utf-8")
    _announce(plan, pool, rounds, teacher, budget)

    # The workspace may hold other data, and more mined rows than the plan has time for.
    training, testing = replace(training, first=plan.rows), replace(testing, first=plan.test_rows)
    paying: dict[str, Any] = {"servers": servers, "max_cost": max_cost, "yes": yes, "skip_audit": skip_audit}
    current: PathLike = plan.model
    results: list[TrainResult] = []
    run_ids = []
    for number in range(1, rounds + 1):
        log.info("Round %d of up to %d: mining and labelling.", number, rounds)
        with keeping_engines():  # Until training needs the GPUs.
            run_ids.append(run_id := mine(current, names, limit=plan.rows, **asking).run.run_id)
            attribute(teacher, model=run_id, within=training, **paying, **shared)
            curriculum = build_curriculum(model=run_id, within=training, **shared)
        log.info("Round %d of up to %d: training.", number, rounds)
        settings = plan.config_for(read_examples(curriculum.folder, curriculum.manifest.files["train"]))
        results.append(result := train(model=current, curriculum=curriculum.folder, config=settings, **shared))
        improved = _improved(result.outcome)
        if improved or number == 1:
            current = result.checkpoint
        if not improved and number < rounds:
            log.info("Round %d did not improve on the validation rows, so there are no more rounds.", number)
            break
    layout.checkpoints.set_latest(checkpoint := Path(current))

    log.info("Testing on rows that were not used for anything else.")
    with keeping_engines():
        tested = evaluate(checkpoint, within=testing, against=plan.model, **shared)[0]
        # To report which causes were fixed. Mining takes over the evaluation's answers, so only the probes ask.
        if teacher == PROBE and diagnosed(summarise_run(store, run_ids[0]).causes):
            mine(plan.model, test_sources, held_out=True, rollouts=0, limit=plan.test_rows, **asking)
            attribute(PROBE, model=run_ids[0], within=testing, **shared)
    if os.fspath(model) == LATEST_CHECKPOINT:  # From now on, that means the new checkpoint.
        plan_file.unlink()
    page = report(model=run_ids[0], workspace=layout.root)
    return ImproveResult(
        checkpoint, summarise_run(store, run_ids[0]), results, tested, page, trust_in(store, run_ids[0])
    )


def _split(data: Paths, test: PathLike | None, reading: Mapping[str, Any]) -> tuple[list[SourceSummary], list[str]]:
    """Read the data. Returns its sources, and the names of those that hold the test rows."""
    sources = ingest(data, **reading)
    if test is not None:
        if Path(test).resolve() in {Path(each).resolve() for each in as_strings(data)}:
            raise UsageError("--test is the same file as --data. Leave out --test, and some rows are held out.")
        # As held-out rows, so that no row that shares an image with them is trained on.
        return sources, [source.source for source in ingest(test, holdout=1, **reading)]
    if not any(source.held_out for source in sources):
        kept = sum(source.kept for source in sources)
        sources = ingest(data, holdout=min(TEST_SHARE, MAX_TEST_ROWS / kept), **reading)
    if not any(source.held_out for source in sources):
        raise GproError("These rows show too few images to hold some out for a test. Give more rows, or --test FILE.")
    return sources, [source.source for source in sources]


def _gpu_count() -> int:
    from ..training.launch import processes_to_start

    return processes_to_start(None)


def _improved(outcome: TrainOutcome) -> bool:
    """It is more accurate than the model that it started from, or as accurate and shorter."""
    if outcome.gain is None:
        return True
    return outcome.gain.points > 0 or outcome.validation["length"] < (1 - EQUAL_LENGTH) * outcome.stages[0].length


def _announce(plan: Plan, pool: Rows, rounds: int, teacher: str, budget: float | None) -> None:
    seconds = plan.other_seconds + rounds * plan.round_seconds
    log.info(
        "The plan: mine %s of %s rows, label the failures with %s, and train, %s. Then test on %s other rows.",
        *(f"{plan.rows:,}", f"{pool.count:,}", "probes" if teacher == PROBE else teacher),
        *("once" if rounds == 1 else f"up to {rounds} times", f"{plan.test_rows:,}"),
    )
    log.info(
        "From the start, that takes about %s%s. You can stop it, and run the same command to go on.",
        rough_duration(seconds),
        "" if teacher == PROBE else ", plus the teacher's time",
    )
    if budget is not None and seconds > 1.1 * budget:
        log.warning("Even the least work that is of use takes longer than --time on this machine.")
