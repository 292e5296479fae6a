"""`build-curriculum`: sample labelled failures and solved rows into a folder that training can run from."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import polars as pl
import pyarrow as pa

from ..core.errors import GproError, UsageError
from ..core.hashing import content_key
from ..core.layout import Layout, PathLike
from ..core.records import Kind
from ..data.benchmarks import Benchmark
from ..data.curriculum_folder import Decontamination, Manifest
from ..inference.regrading import regrade
from ..store.database import Store, fetch_rows
from ..store.runs import Run, mined_run
from ..store.sources import QuestionMaker, read_sources
from .curriculum_files import Entry, shard_names, write_curriculum
from .selection import select_rows
from .targets import choose_targets, is_bare

log = logging.getLogger(__name__)

# A row whose gold is contradicted elsewhere is left out: one of the two would reward a wrong answer.
_POOL = """
SELECT sample_id, coalesce(cause, 'solved') AS kind, pass_rate, teacher, solution AS teacher_solution
FROM results LEFT JOIN ({labels}) USING (run_id, sample_id) ANTI JOIN conflicts USING (sample_id)
WHERE run_id = $run_id AND NOT held_out AND (result = 'solved' OR cause IN ('perception', 'reasoning'))
"""

# One teacher's labels, where no person has overruled them.
_ONE_TEACHERS = """
FROM attributions WHERE teacher IN ($teacher, 'person')
QUALIFY row_number() OVER (PARTITION BY run_id, sample_id ORDER BY teacher_key != 'person', labelled_at DESC) = 1
"""

_CHOSEN = """
SELECT *
FROM samples JOIN chosen USING (sample_id)
LEFT JOIN (
    SELECT sample_id, list(response) AS right_responses FROM attempts SEMI JOIN chosen USING (sample_id)
    WHERE run_id = $run_id AND correct AND finish_reason = 'stop' GROUP BY ALL
) USING (sample_id)
"""

_SOME_RESPONSES = "SELECT response FROM responses WHERE run_id = $run_id AND rollout = 0 ORDER BY input_id LIMIT 1000"


@dataclass(frozen=True)
class CurriculumResult:
    folder: Path
    manifest: Manifest


def build_curriculum(
    size: int,
    *,
    model: PathLike | None = None,
    teacher: str | None = None,
    seed: int = 0,
    out: PathLike | None = None,
    workspace: PathLike | None = None,
) -> CurriculumResult:
    """Exactly `size` rows for the latest mined model, or for `model`. The same seed gives the same bytes."""
    if size < 1 or seed < 0:
        raise UsageError("--size must be at least 1, and --seed cannot be negative.")
    store = Store(Layout.at(workspace))
    run = mined_run(store, model)
    regrade(store)
    with store.open() as database:
        query = _POOL.format(labels="FROM causes" if teacher is None else _ONE_TEACHERS)
        parameters = {"run_id": run.run_id} | ({} if teacher is None else {"teacher": teacher})
        pool = pl.DataFrame(database.sql(query, params=parameters).to_arrow_table())
    if (pool["kind"] == Kind.SOLVED.value).all():
        by = "" if teacher is None else f" by {teacher}"
        raise GproError(
            f"No failure of {run.model} is labelled perception or reasoning{by}. Run `gpro-data attribute` first."
        )
    selection = select_rows(pool, size, seed)
    by_id = _entries(store, run, pool.filter(pl.col("sample_id").is_in(selection.sample_ids)).to_arrow())
    entries = [by_id[sample_id] for sample_id in selection.sample_ids]
    decontamination = _decontamination(store, {entry.source for entry in entries})
    notes = selection.notes + [
        f"{source} was not checked for items of {', '.join(checks.not_checked)}, so it may hold some."
        for source, checks in decontamination.items()
        if checks.not_checked
    ]
    for note in notes:
        log.warning(note)
    manifest = Manifest(
        id=content_key(run.identity, run.ask.model_dump(), [entry.columns() for entry in entries])[:12],
        model=run.location,
        ask=run.ask,
        seed=seed,
        rows=size,
        distinct_rows=len(by_id),
        kinds={kind: sum(entry.kind is kind for entry in entries) for kind in Kind},
        sources=dict(sorted(Counter(entry.source for entry in entries).items())),
        teachers=dict(sorted(Counter(entry.teacher for entry in entries if entry.teacher).items())),
        decontamination=decontamination,
        notes=notes,
        files={"train": shard_names("train", size)},
    )
    shelf = store.layout.curricula
    folder = shelf.folder / f"{size}-{manifest.id}" if out is None else Path(out).expanduser().resolve()
    write_curriculum(folder, manifest, {"train": entries})
    shelf.set_latest(folder)
    return CurriculumResult(folder, manifest)


def _decontamination(store: Store, sources: set[str]) -> dict[str, Decontamination]:
    def names(benchmarks: Sequence[str]) -> list[str]:
        return [Benchmark.named(text).name for text in benchmarks]

    return {
        name: Decontamination(checked=names(record.benchmarks_checked), not_checked=names(record.benchmarks_unchecked))
        for name, record in sorted(read_sources(store).items())
        if name in sources
    }


def _entries(store: Store, run: Run, chosen: pa.Table) -> dict[str, Entry]:
    make_question, parameters = QuestionMaker(store), {"run_id": run.run_id}
    with store.open() as database:
        database.register("chosen", chosen)
        rows = fetch_rows(database, _CHOSEN, parameters)
        responses = database.execute(_SOME_RESPONSES, parameters).fetchall()
    terse = 2 * sum(is_bare(response) for (response,) in responses) > len(responses)
    entries = {}
    for row in rows:
        question, kind = make_question(row), Kind(row["kind"])
        targets = choose_targets(
            question,
            row["right_responses"] or [],
            row["teacher_solution"],
            row["solution"],
            solved=kind is Kind.SOLVED,
            student_is_terse=terse,
        )
        entries[row["sample_id"]] = Entry(
            question, row["source"], row["category"], kind, row["pass_rate"], row["teacher"], targets
        )
    return entries
