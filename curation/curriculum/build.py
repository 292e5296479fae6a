"""`build-curriculum`: sample labelled failures and solved rows into a folder that training can run from."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import get_args

import polars as pl
import pyarrow as pa

from ...attribution.probes import update_probe_labels
from ...core.errors import GproError, RowError, UsageError
from ...core.hashing import content_key
from ...core.layout import Layout, PathLike
from ...core.model_places import note_place
from ...core.records import Kind
from ...data.curriculum_folder import Decontamination, Manifest, Order, TargetStyle
from ...data.readers.published import PUBLICATIONS
from ...evaluation.benchmarks import Benchmark
from ...inference.runner import regrade
from ...models.checkpoint import public_name
from ...store.database import Store, fetch_rows
from ...store.runs import Run, mined_run
from ...store.sources import QuestionMaker, SourceRecord, read_sources
from ..sources.ingest import mend_sources
from .exports import EXPORTS
from .selection import MAX_NEVER_SOLVED_SHARE, MAX_REPEATS, SHARES, Selection, select_rows
from .splits import adopt_earlier_sides, fix_sides, validation_ids, with_sides
from .targets import choose_targets, is_bare, restyle
from .writing import Entry, export_names, shard_names, write_curriculum

log = logging.getLogger(__name__)

# A row whose gold is contradicted elsewhere is left out: one of the two would reward a wrong answer.
# So is one that shows the image of a benchmark that was evaluated here.
_POOL = """
SELECT sample_id, coalesce(cause, 'solved') AS kind, pass_rate, source, group_id, teacher, teacher_key
FROM results JOIN (SELECT sample_id, group_id FROM sample_index) USING (sample_id)
LEFT JOIN (SELECT run_id, sample_id, cause, teacher, teacher_key FROM ({labels})) USING (run_id, sample_id)
ANTI JOIN conflicts USING (sample_id)
WHERE run_id = $run_id AND NOT held_out AND (result = 'solved' OR cause IN ('perception', 'reasoning'))
    AND sample_id NOT IN (
        SELECT sample_id FROM (SELECT sample_id, unnest(group_keys) AS digest FROM source_rows)
        SEMI JOIN benchmark_images USING (digest)
    )
"""

# One teacher's labels, where no person has overruled them.
_ONE_TEACHERS = """
FROM attributions WHERE teacher IN ($teacher, 'person')
QUALIFY row_number() OVER (PARTITION BY run_id, sample_id ORDER BY teacher_key != 'person', labelled_at DESC) = 1
"""

# Texts are read only for the chosen rows. A label without a solution of its own borrows another teacher's.
_CHOSEN = """
SELECT *
FROM samples JOIN chosen USING (sample_id, source, group_id)
LEFT JOIN (
    SELECT sample_id, list(response) AS right_responses FROM attempts SEMI JOIN chosen USING (sample_id)
    WHERE run_id = $run_id AND correct AND finish_reason = 'stop' GROUP BY ALL
) USING (sample_id)
LEFT JOIN (
    SELECT
        sample_id,
        first(solution ORDER BY labels.teacher_key != chosen.teacher_key, labelled_at DESC, labels.teacher_key)
            AS teacher_solution
    FROM labels JOIN chosen USING (sample_id)
    WHERE run_id = $run_id AND solution IS NOT NULL AND cause IS NOT NULL AND kind != 'solved' GROUP BY sample_id
) USING (sample_id)
"""

_SOME_RESPONSES = "SELECT response FROM responses WHERE run_id = $run_id AND rollout = 0 ORDER BY input_id LIMIT 1000"

_NO_VALIDATION = "No image could be spared for validation, so `train` cannot check that PPO helps."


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
    order: Order = "shuffled",
    targets: TargetStyle = "whole",
    formats: Sequence[str] = (),
    out: PathLike | None = None,
    workspace: PathLike | None = None,
) -> CurriculumResult:
    """Exactly `size` rows for the latest mined model, or for `model`. The same seed gives the same bytes.

    `targets` is what the warm start learns: right responses whole, condensed to their working, or the answers alone.
    """
    if size < 1 or seed < 0:
        raise UsageError("--size must be at least 1, and --seed cannot be negative.")
    formats = sorted({formats} if isinstance(formats, str) else set(formats) - {"gpro"})
    if order not in get_args(Order) or not EXPORTS.keys() >= set(formats):
        raise UsageError(f"--order is one of {', '.join(get_args(Order))}, and --format one of {', '.join(EXPORTS)}.")
    if targets not in get_args(TargetStyle):
        raise UsageError(f"--targets is one of {', '.join(get_args(TargetStyle))}.")
    store = Store(Layout.at(workspace))
    run = mined_run(store, model)
    build = partial(_build, store, run, size, teacher, seed, order, targets, formats, out)
    try:
        return build()
    except RowError as error:  # That raised its source's alarm, so the next attempt mends it first.
        log.info("An image has changed or gone, so its source is read again (%s).", error.reason)
    try:
        return build()
    except RowError as error:
        raise GproError(f"An image cannot be read, so no curriculum was written ({error})") from error


def _build(
    store: Store,
    run: Run,
    size: int,
    teacher: str | None,
    seed: int,
    order: Order,
    targets: TargetStyle,
    formats: Sequence[str],
    out: PathLike | None,
) -> CurriculumResult:
    mend_sources(store)
    regrade(store)
    update_probe_labels(store, run)
    adopt_earlier_sides(store)
    with store.open() as database:
        query = _POOL.format(labels="FROM causes" if teacher is None else _ONE_TEACHERS)
        parameters = {"run_id": run.run_id} | ({} if teacher is None else {"teacher": teacher})
        pool = pl.DataFrame(database.sql(query, params=parameters).to_arrow_table())
        if (pool["kind"] == Kind.SOLVED.value).all():
            by = "" if teacher is None else f" by {teacher}"
            raise GproError(
                f"No failure of {run.model} is labelled perception or reasoning{by}. Run `gpro-data attribute` first."
            )
        pool = with_sides(database, pool)
        selection = select_rows(pool.filter(pl.col("side") == "train"), size, seed, order)
        fix_sides(database, pool)
    ids = {"train": selection.sample_ids, "validation": validation_ids(pool)}
    chosen = pool.filter(pl.col("sample_id").is_in([*ids["train"], *ids["validation"]]))
    by_id = _entries(store, run, chosen.to_arrow(), targets)
    splits = {split: [by_id[sample_id] for sample_id in each] for split, each in ids.items() if each}
    used = {entry.source for entry in by_id.values()}
    sources = {
        public_name(name): record for name, record in sorted(read_sources(store).items()) if public_name(name) in used
    }
    manifest = _manifest(run, selection, splits, sources, seed, order, targets, formats)
    for note in manifest.notes:
        log.warning(note)
    shelf = store.layout.curricula
    folder = (
        shelf.folder / "-".join([str(size), manifest.id, *formats]) if out is None else Path(out).expanduser().resolve()
    )
    note_place(store.layout.root, manifest.model_key, run.location)
    write_curriculum(folder, manifest, splits)
    shelf.set_latest(folder)
    return CurriculumResult(folder, manifest)


def _manifest(
    run: Run,
    selection: Selection,
    splits: dict[str, list[Entry]],
    sources: dict[str, SourceRecord],
    seed: int,
    order: Order,
    targets: TargetStyle,
    formats: Sequence[str],
) -> Manifest:
    def names(benchmarks: Sequence[str]) -> list[str]:
        return [Benchmark.named(text).name for text in benchmarks]

    entries = splits["train"]
    teachers = dict(sorted(Counter(entry.teacher for entry in entries if entry.teacher).items()))
    rows = {split: [entry.columns() for entry in each] for split, each in splits.items()}
    return Manifest(
        id=content_key(run.identity, run.ask.model_dump(), order, rows)[:12],
        model=public_name(run.location),
        model_key=content_key(run.identity) if Path(run.location).is_absolute() else "",
        ask=run.ask,
        prompt_hash=content_key(run.ask.prompt)[:12],
        seed=seed,
        order=order,
        targets=targets,
        selection={f"share_of_{kind}": share for kind, share in SHARES.items()}
        | {"max_repeats": MAX_REPEATS, "max_never_solved_share": MAX_NEVER_SOLVED_SHARE},
        rows=len(entries),
        distinct_rows=len(set(selection.sample_ids)),
        validation_rows=len(splits.get("validation", ())),
        kinds={kind: sum(entry.kind is kind for entry in entries) for kind in Kind},
        sources=dict(sorted(Counter(entry.source for entry in entries).items())),
        teachers=teachers,
        teacher_keys={name: sorted({e.teacher_key or "" for e in entries if e.teacher == name}) for name in teachers},
        licences={
            name: PUBLICATIONS[record.kind].licence
            if record.kind in PUBLICATIONS
            else "Not recorded; its own terms apply"
            for name, record in sources.items()
        },
        decontamination={
            name: Decontamination(checked=names(each.benchmarks_checked), not_checked=names(each.benchmarks_unchecked))
            for name, each in sources.items()
        },
        notes=([] if "validation" in splits else [_NO_VALIDATION])
        + selection.notes
        + [
            f"{name} was not checked for items of {', '.join(names(record.benchmarks_unchecked))}, so it may hold some."
            for name, record in sources.items()
            if record.benchmarks_unchecked
        ],
        files={split: shard_names(split, len(each)) for split, each in splits.items()},
        exports={format: export_names(format, splits) for format in formats},
    )


def _entries(store: Store, run: Run, chosen: pa.Table, style: TargetStyle) -> dict[str, Entry]:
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
            question,
            public_name(row["source"]),
            row["category"],
            kind,
            row["pass_rate"],
            row["teacher"] and public_name(row["teacher"]),
            row["teacher_key"],
            [image["phash"] for image in row["images"]],
            restyle(targets, style, question, run.ask.prompt),
        )
    return entries
