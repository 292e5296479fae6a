"""`mine`: ask the student every question, and find out how hard its failures are."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from pathlib import Path

from ..core.console import Progress
from ..core.errors import GproError, UsageError
from ..core.layout import Layout, PathLike, Paths, as_strings
from ..core.locks import claim
from ..data.readers.files import READERS
from ..inference.engine import Engine, EngineOptions, choose_engine
from ..inference.keeping import keeping_engines
from ..inference.runner import regrade, run_tasks, temperature_note
from ..inference.tasks import Task
from ..models.catalog import ModelSpec
from ..models.loader import ModelLoader
from ..store.database import Snapshot, Store
from ..store.reuse import reuse_greedy_answers
from ..store.runs import Purpose, Run, answered_runs, is_known, save_run
from ..store.selection import SELECTED, RowSelection
from ..store.sources import QuestionMaker
from ..store.summaries import RunSummary, SourceSummary, summarise_run
from .cut_offs import cut_off_advice
from .sources.ingest import ingest

log = logging.getLogger(__name__)

# In group order, so that questions about one image meet in a batch. Groups are named by hashes, so a run
# that is stopped early has still mined a random sample. Rows that were skipped before come last and in any order,
# so that they cannot keep others from being asked.
_PENDING = f"""
WITH progress AS (
    SELECT
        sample_id, bool_or(outcome IN ('wrong', 'no_answer') AND NOT cut_off) FILTER (rollout = 0) AS failed,
        count(*) FILTER (rollout BETWEEN 1 AND $rollouts) AS sampled
    FROM grades WHERE run_id = $run_id GROUP BY ALL
), pending AS (
    FROM ({SELECTED}) LEFT JOIN progress USING (sample_id)
    WHERE failed IS NULL OR (failed AND sampled < $rollouts)
    QUALIFY row_number() OVER (PARTITION BY input_id ORDER BY sample_id) = 1
), done AS (
    SELECT input_id, list(rollout) AS done FROM responses SEMI JOIN pending USING (input_id)
    WHERE run_id = $run_id GROUP BY ALL
)
SELECT source, question, choices, answer, also_accepted, images, failed, coalesce(done, []) AS done, skipped
FROM pending LEFT JOIN done USING (input_id)
LEFT JOIN (SELECT input_id, true AS skipped FROM ask_errors WHERE run_id = $run_id) USING (input_id)
JOIN source_rows USING (source, position)
ORDER BY CASE WHEN skipped THEN random() END NULLS FIRST, group_id, pending.input_id
"""

_SKIPPED_ROLLOUTS = f"""
SELECT count(*) AS n, min(reason || ': ' || detail) AS example
FROM skipped_rollouts SEMI JOIN ({SELECTED}) USING (sample_id)
WHERE run_id = $run_id AND rollout <= $rollouts
"""


@dataclass(frozen=True)
class MineResult:
    """`run` counts everything that this model has been asked in this way, by earlier calls too."""

    sources: list[SourceSummary]
    run: RunSummary


@dataclass(frozen=True)
class _RunOptions:
    """The settings that tell one run of a model from another. None means the default."""

    prompt: str | None
    max_new_tokens: int | None
    max_pixels: int | None
    temperature: float | None
    seed: int | None

    def run_for(self, engine: Engine, defaults: Run | None) -> Run:
        spec, ask = engine.spec, (defaults or engine.spec).ask
        return Run(
            purpose=Purpose.MINE,
            model=spec.name,
            location=spec.location,
            identity=spec.identity,
            ask=replace(spec, ask=ask).asked(self.prompt, self.max_new_tokens, self.max_pixels),
            temperature=self.temperature or (defaults.temperature if defaults else 1.0),
            seed=self.seed if self.seed is not None else defaults.seed if defaults else 0,
            servers=engine.servers,
            by_vllm=engine.is_vllm,
        )


def mine(
    model: PathLike,
    data: Paths = (),
    *,
    columns: Mapping[str, str] | None = None,
    image_root: PathLike | None = None,
    grader: str | None = None,
    holdout: float | None = None,
    decontaminate: Paths = (),
    limit: int | None = None,
    held_out: bool = False,
    rollouts: int = 4,
    prompt: str | None = None,
    max_new_tokens: int | None = None,
    max_pixels: int | None = None,
    temperature: float | None = None,
    seed: int | None = None,
    engine: str | None = None,
    servers: Sequence[str] = (),
    concurrency: int | None = None,
    ray: str | None = None,
    workspace: PathLike | None = None,
    loader: ModelLoader | None = None,
) -> MineResult:
    """One greedy attempt per row, then `rollouts` sampled ones on each failure. A rerun does what is missing.

    With `held_out`, it mines the held-out rows instead, so that their failures can be labelled for the report.
    They join the model's latest run, whose settings are then the defaults, and never change which run is latest.

    It uses every GPU, through vLLM where that is installed; `engine` is "builtin" or "vllm" to choose. With a
    `loader`, the model runs in this process.
    """
    if rollouts < 0 or (limit is not None and limit < 1) or (temperature is not None and not 0 < temperature <= 2):
        raise UsageError("--limit must be at least 1, --rollouts at least 0, and --temperature above 0, up to 2.")
    layout = Layout.at(workspace)
    student = choose_engine(model, layout, EngineOptions(servers, concurrency, ray, loader, engine))
    earlier = answered_runs(Store(layout), Purpose.MINE) if held_out and layout.database.exists() else []
    options = _RunOptions(prompt, max_new_tokens, max_pixels, temperature, seed)
    run = options.run_for(student, defaults=_latest_run_of(student.spec, earlier))
    only_files = data and all(Path(text).suffix.lower() in READERS for text in as_strings(data))
    if not only_files and not (layout.database.exists() and is_known(Store(layout), run)):
        student.check()  # Before hours go into downloading and reading a corpus.
    sources = ingest(
        data,
        columns=columns,
        image_root=image_root,
        grader=grader,
        holdout=holdout,
        decontaminate=decontaminate,
        workspace=layout.root,
    )
    store, selection = Store(layout), RowSelection([source.source for source in sources], limit, held_out)
    run = _ask_what_is_missing(store, student.asking(run.ask), run, selection, rollouts)
    summary = _checked_summary(store, run)
    if note := temperature_note(store, run):
        log.warning("%s", note)
    if earlier and earlier[0].run_id != run.run_id:
        log.info("The latest run stays %s. To label these rows, give --model %s.", earlier[0].run_id, run.run_id)
    _check_rollouts(store, run, selection, rollouts)
    return MineResult(sources, summary)


def _latest_run_of(spec: ModelSpec, runs: Sequence[Run]) -> Run | None:
    same_weights = [run for run in runs if run.identity == spec.identity]
    return next(iter(same_weights or [run for run in runs if run.location == spec.location]), None)


@keeping_engines()
def _ask_what_is_missing(store: Store, engine: Engine, run: Run, selection: RowSelection, rollouts: int) -> Run:
    """Returns the run that holds the answers. For a served model, that depends on which weights the server has."""
    chosen = store.rows(f"SELECT count(DISTINCT input_id) AS n FROM ({SELECTED})", asdict(selection))[0]["n"]
    if not chosen:
        why = "No row is held out" if selection.held_out else "Every row is held out or rejected"
        raise GproError(f"{why}, so there is nothing to mine. Give --data other rows.")

    run = engine.recognised(store, run)
    backend, save = cache(engine.start), partial(save_run, store, run, as_latest=not selection.held_out)
    wanted = asdict(selection) | {"run_id": run.run_id, "rollouts": rollouts}
    with claim(store.layout.run_lock(run.run_id), f"Mining {run.model} in this way"):
        if reuse_greedy_answers(store, run, SELECTED, asdict(selection)):
            save()
            regrade(store)
        # Rows that differ only in their gold are asked once. Grading the rest may turn up more failures.
        while (pending := store.snapshot(_PENDING, wanted)).count:
            log.info("%s of %s rows to mine with %s.", f"{pending.count:,}", f"{chosen:,}", run.model)
            started, tasks = backend(), _tasks(pending, QuestionMaker(store), rollouts)
            save()
            run_tasks(store, run, started, tasks, Progress("Mining", chosen, done=chosen - pending.count))
            if not regrade(store):
                break
        save()
    return run


def _check_rollouts(store: Store, run: Run, selection: RowSelection, rollouts: int) -> None:
    (skipped,) = store.rows(_SKIPPED_ROLLOUTS, asdict(selection) | {"run_id": run.run_id, "rollouts": rollouts})
    if skipped["n"]:
        raise GproError(
            f"{skipped['n']:,} failures lack sampled attempts; the view `skipped_rollouts` lists them. All else is "
            f"stored, so you can go on, or run again to retry them ({skipped['example']})"
        )


def _tasks(pending: Snapshot, make_question: QuestionMaker, rollouts: int) -> Iterator[Task]:
    for row in pending.rows:
        wanted = tuple(rollout for rollout in range(1, rollouts + 1) if rollout not in row["done"])
        yield Task(
            make_question(row), wanted, greedy_failed_before=bool(row["failed"]), skipped_before=bool(row["skipped"])
        )


def _checked_summary(store: Store, run: Run) -> RunSummary:
    summary = summarise_run(store, run.run_id)
    if not summary.answered:
        raise GproError(
            f"No row could be asked ({', '.join(summary.skipped)}). See why with `gpro-data sql 'FROM skipped'`."
        )
    if summary.cut_off > 0.1 * summary.answered:
        log.warning("%s", cut_off_advice(store, run, summary))
    return summary
