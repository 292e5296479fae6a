"""`build-curriculum`: sample failures and solved rows into a folder that training can run from."""

import logging
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import get_args

import polars as pl

from ...attribution.probes.labelling import update_probe_labels
from ...attribution.trust import Trust, trust_in
from ...core.errors import GproError, RowError, UsageError
from ...core.hashing import content_key
from ...core.layout import Layout, PathLike
from ...core.model_places import note_place
from ...core.records import Fact, Kind, Reply
from ...data.curriculum_folder import Decontamination, Manifest, Order, TargetStyle
from ...data.graders import note_function, read_grader
from ...data.readers.published import PUBLICATIONS
from ...evaluation.benchmarks import Benchmark
from ...inference.keeping import keeping_engines
from ...inference.runner import regrade
from ...models.checkpoint import public_name
from ...models.loader import ModelLoader
from ...store.database import Store, fetch_rows
from ...store.runs import Run, mined_run
from ...store.selection import RowSelection, narrowing
from ...store.sources import QuestionMaker, SourceRecord, read_sources
from ..sources.ingest import mend_sources
from .exports import EXPORTS, check_exportable
from .needs import Mined
from .selection import MAX_NEVER_SOLVED_SHARE, MAX_REPEATS, SHARES, select_rows
from .splits import adopt_earlier_sides, fix_sides, validation_ids, with_sides
from .targets import Material, Student, choose_targets, held_responses, look_ups
from .writing import Entry, export_names, graders_of, shard_names, write_curriculum

log = logging.getLogger(__name__)

# A row whose gold is contradicted elsewhere is left out: one of the two would reward a wrong answer. So is one that
# shows the image of a benchmark that was evaluated here. Failures that a teacher found unclear only validate, since
# a score without them would flatter the starting model. Where probes do not decide, or the response was cut off, that
# says nothing against the row, so it trains as one without a label.
_POOL = """
SELECT
    sample_id, pass_rate, source, group_id, teacher, teacher_key, place,
    CASE WHEN result = 'solved' THEN result WHEN cause IN ('perception', 'reasoning') THEN cause ELSE 'unlabelled' END
        AS kind,
    cause IS DISTINCT FROM 'unclear' OR teacher_key = 'probe' AS can_train
FROM results JOIN (SELECT sample_id, group_id FROM sample_index) USING (sample_id)
LEFT JOIN (SELECT run_id, sample_id, cause, teacher, teacher_key FROM ({labels})) USING (run_id, sample_id)
ANTI JOIN conflicts USING (sample_id)
WHERE run_id = $run_id AND NOT held_out AND coalesce(cause, '') NOT IN ('not_a_failure', 'bad_question')
    AND {within} AND sample_id NOT IN (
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
    SELECT
        sample_id,
        list(response) FILTER (correct AND finish_reason = 'stop') AS right_responses,
        list(response) FILTER (NOT correct AND contains(response, '=')) AS wrong_responses,
        first({'text': response, 'finish_reason': finish_reason}) FILTER (rollout = 0) AS greedy
    FROM attempts SEMI JOIN chosen USING (sample_id) WHERE run_id = $run_id GROUP BY sample_id
) USING (sample_id)
LEFT JOIN (
    SELECT
        sample_id,
        first(solution ORDER BY labels.teacher_key != chosen.teacher_key, labelled_at DESC, labels.teacher_key)
            AS teacher_solution
    FROM labels JOIN chosen USING (sample_id)
    WHERE run_id = $run_id AND solution IS NOT NULL AND cause IS NOT NULL AND kind != 'solved' GROUP BY sample_id
) USING (sample_id)
LEFT JOIN (
    SELECT sample_id, max(facts) AS teacher_facts FROM (
        SELECT run_id, sample_id, teacher_key, facts FROM labels
        UNION ALL SELECT run_id, sample_id, teacher_key, facts FROM causes  -- Where probes corrected a teacher.
    ) SEMI JOIN chosen USING (sample_id, teacher_key)
    WHERE run_id = $run_id GROUP BY sample_id
) USING (sample_id)
ORDER BY sample_id
"""

_MINED_SAMPLE = """
SELECT samples.*, response, correct, finish_reason = 'length' AS cut_off
FROM attempts SEMI JOIN sampled USING (sample_id) JOIN samples USING (sample_id)
WHERE run_id = $run_id AND rollout = 0 ORDER BY group_id, sample_id
"""
_SAMPLE_ROWS = 1000

_NO_VALIDATION = "No image could be spared for validation, so `train` cannot check that it helps."


@dataclass(frozen=True)
class CurriculumResult:
    folder: Path
    manifest: Manifest


@dataclass(frozen=True)
class _Request:
    size: int | None
    teacher: str | None
    seed: int
    order: Order
    shares: Mapping[Kind, float] | None
    targets: TargetStyle
    formats: Sequence[str]
    out: PathLike | None
    within: RowSelection | None


@keeping_engines()
def build_curriculum(
    size: int | None = None,
    *,
    model: PathLike | None = None,
    within: RowSelection | None = None,
    teacher: str | None = None,
    seed: int = 0,
    order: Order = "shuffled",
    shares: Sequence[float] | None = None,
    targets: TargetStyle = "auto",
    formats: Sequence[str] = (),
    out: PathLike | None = None,
    workspace: PathLike | None = None,
    loader: ModelLoader | None = None,
) -> CurriculumResult:
    """Exactly `size` rows, or what the pool has up to 30,000, for the latest mined model or for `model`.

    `shares` are those of perception failures, reasoning failures and solved rows. `targets` is what the warm start
    learns. With "auto", that follows from what each question needs, and the student may be asked to find that out.
    The pool is all mined rows, or those `within` a selection. The same seed gives the same bytes.
    """
    if (size is not None and size < 1) or seed < 0:
        raise UsageError("--size must be at least 1, and --seed cannot be negative.")
    formats = sorted({formats} if isinstance(formats, str) else set(formats) - {"gpro"})
    if order not in get_args(Order) or not EXPORTS.keys() >= set(formats):
        raise UsageError(f"--order is one of {', '.join(get_args(Order))}, and --format one of {', '.join(EXPORTS)}.")
    if targets not in get_args(TargetStyle):
        raise UsageError(f"--targets is one of {', '.join(get_args(TargetStyle))}.")
    if shares is not None and not (len(shares) == len(SHARES) and min(shares) >= 0 and 0 < sum(shares) < math.inf):
        raise UsageError("Give --shares three numbers, for perception, reasoning and solved rows, such as 40,40,20.")
    by_kind = None if shares is None else {kind: each / sum(shares) for kind, each in zip(SHARES, shares, strict=True)}
    store = Store(Layout.at(workspace))
    request = _Request(size, teacher, seed, order, by_kind, targets, formats, out, within)
    build = partial(_build, store, mined_run(store, model), request, loader)
    try:
        return build()
    except RowError as error:  # That raised its source's alarm, so the next attempt mends it first.
        log.info("An image has changed or gone, so its source is read again (%s).", error.reason)
    try:
        return build()
    except RowError as error:
        raise GproError(f"An image cannot be read, so no curriculum was written ({error})") from error


def _build(store: Store, run: Run, request: _Request, loader: ModelLoader | None) -> CurriculumResult:
    teacher = request.teacher
    mend_sources(store)
    regrade(store)
    update_probe_labels(store, run)
    adopt_earlier_sides(store)
    with store.open() as database:
        condition, given = narrowing(request.within)
        query = _POOL.format(labels="FROM causes" if teacher is None else _ONE_TEACHERS, within=condition)
        parameters = {"run_id": run.run_id, **given} | ({} if teacher is None else {"teacher": teacher})
        pool = pl.DataFrame(database.sql(query, params=parameters).to_arrow_table())
        if teacher is not None and pool["teacher"].is_null().all():
            raise GproError(f"{teacher} has labelled no failure of {run.model}. Run `gpro-data attribute` first.")
        pool = with_sides(database, pool)
        training_side = pool.filter(pl.col("side") == "train")
        if (candidates := training_side.filter("can_train")).is_empty():
            raise GproError(f"No row that {run.model} answered can be trained on. See why with `gpro-data status`.")
        selection = select_rows(candidates, request.size, request.seed, request.order, request.shares)
        fix_sides(database, pool)
    ids = {"train": selection.sample_ids, "validation": validation_ids(pool)}
    chosen = pool.filter(pl.col("sample_id").is_in([*ids["train"], *ids["validation"]])).drop("place")
    records = read_sources(store)
    check_exportable(request.formats, {read_grader(records[name].grader) for name in chosen["source"].unique()})
    student, sampled = Student(store, run, loader), training_side.sort("place", "sample_id").head(_SAMPLE_ROWS)
    by_id = _entries(store, run, chosen, sampled, request.targets, student)
    notes = list(selection.notes)
    if student.was_missed:
        notes.append(
            f"{public_name(run.model)} could not be asked, so it is assumed that its working helps it, and no target "
            "was made with a hint."
        )
    splits = {split: [by_id[sample_id] for sample_id in each] for split, each in ids.items() if each}
    used = {entry.source for entry in by_id.values()}
    sources = {public_name(name): record for name, record in sorted(records.items()) if public_name(name) in used}
    functions = [grader for grader in graders_of(splits) if grader.is_function]
    if request.formats:
        notes += [f"Each export's reward.py holds a copy of the whole file of {each.name}." for each in functions]
    manifest = _manifest(run, request, splits, sources, notes, trust_in(store, run.run_id))
    for note in manifest.notes + manifest.doubts:
        log.warning(note)
    shelf = store.layout.curricula
    folder = shelf.folder / "-".join([str(manifest.rows), manifest.id, *request.formats])
    if request.out is not None:
        folder = Path(request.out).expanduser().resolve()
    note_place(store.layout.root, manifest.model_key, run.location)
    for grader in functions:
        note_function(store.layout, grader)
    write_curriculum(folder, manifest, splits)
    shelf.set_latest(folder)
    return CurriculumResult(folder, manifest)


def _manifest(
    run: Run,
    request: _Request,
    splits: dict[str, list[Entry]],
    sources: dict[str, SourceRecord],
    notes: list[str],
    trust: Trust,
) -> Manifest:
    def names(benchmarks: Sequence[str]) -> list[str]:
        return [Benchmark.named(text).name for text in benchmarks]

    entries = splits["train"]
    distinct = {entry.question.sample_id: entry for entry in entries}
    kinds = {kind: sum(entry.kind is kind for entry in entries) for kind in Kind}
    teachers = dict(sorted(Counter(entry.teacher for entry in entries if entry.teacher).items()))
    keys = {entry.teacher_key for entry in entries}
    labellers = sorted(
        (each for each in trust.labellers if each.teacher_key in keys), key=lambda each: each.teacher_key
    )
    rows = {split: [entry.columns() for entry in each] for split, each in splits.items()}
    return Manifest(
        id=content_key(run.identity, run.ask.model_dump(), request.order, rows)[:12],
        model=public_name(run.location),
        model_key=content_key(run.identity) if Path(run.location).is_absolute() else "",
        ask=run.ask,
        prompt_hash=content_key(run.ask.prompt)[:12],
        seed=request.seed,
        order=request.order,
        targets=request.targets,
        selection={f"share_of_{kind}": share for kind, share in (request.shares or SHARES).items()}
        | {"max_repeats": MAX_REPEATS, "max_never_solved_share": MAX_NEVER_SOLVED_SHARE},
        rows=len(entries),
        distinct_rows=len(distinct),
        validation_rows=len(splits.get("validation", ())),
        kinds={kind: count for kind, count in kinds.items() if count or kind is not Kind.UNLABELLED},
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
        + notes
        + [
            f"{name} was not checked for items of {', '.join(names(record.benchmarks_unchecked))}, so it may hold some."
            for name, record in sources.items()
            if record.benchmarks_unchecked
        ],
        files={split: shard_names(split, len(each)) for split, each in splits.items()},
        exports={format: export_names(format, splits) for format in request.formats},
        target_origins=dict(Counter(entry.origin for entry in entries).most_common()),
        look_ups=sum(len(entry.look_ups) for entry in distinct.values()),
        graders=[grader.key for grader in graders_of(splits) if grader.key],
        audits={each.teacher_key: each.standing for each in labellers},
        doubts=[f"{e.teacher} {e.doubt}, so its labels cannot be taken for causes." for e in labellers if e.doubt],
    )


def _entries(
    store: Store, run: Run, chosen: pl.DataFrame, sampled: pl.DataFrame, style: TargetStyle, student: Student
) -> dict[str, Entry]:
    """By sample id. Validation rows get no targets, and have no say in those of the others."""
    make_question, parameters = QuestionMaker(store), {"run_id": run.run_id}
    with store.open() as database:
        database.register("chosen", chosen.to_arrow())
        database.register("sampled", sampled.select("sample_id").to_arrow())
        rows = fetch_rows(database, _CHOSEN, parameters)
        mined = fetch_rows(database, _MINED_SAMPLE, parameters)
    entries = {
        row["sample_id"]: Entry(
            make_question(row),
            public_name(row["source"]),
            row["category"],
            Kind(row["kind"]),
            row["pass_rate"],
            row["teacher"] and public_name(row["teacher"]),
            row["teacher_key"],
            [image["phash"] for image in row["images"]],
        )
        for row in rows
    }
    materials = [
        Material(
            entries[row["sample_id"]].question,
            Kind(row["kind"]),
            row["right_responses"] or (),
            row["teacher_solution"],
            row["solution"],
            [Fact(**fact) for fact in row["facts"] or row["teacher_facts"] or ()],
            row["wrong_responses"] or (),
            row["greedy"] and Reply(**row["greedy"], tokens=None),
        )
        for row in rows
        if row["side"] == "train"
    ]
    answered = [Mined(make_question(row), row["response"], bool(row["correct"]), row["cut_off"]) for row in mined]
    targets = choose_targets(materials, style, answered, run.ask, student.ask)
    is_auto, prompt = style == "auto", run.ask.prompt
    readings = look_ups(materials, prompt) if is_auto else [[] for _ in materials]
    responses = held_responses(materials, targets, prompt) if is_auto else [None] * len(materials)
    for material, own, more, held in zip(materials, targets, readings, responses, strict=True):
        sample_id = material.question.sample_id
        entries[sample_id] = replace(entries[sample_id], targets=own, look_ups=more, held=held)
    return entries
