"""Each command's result as tables, with what to type next."""

import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ..core.records import DIAGNOSES, Cause, diagnosed
from ..models.checkpoint import public_name
from .terminal import print_table

if TYPE_CHECKING:
    from ..attribution.trust import Trust
    from ..curation.curriculum.build import CurriculumResult
    from ..curation.mining import MineResult
    from ..pipeline.improve import ImproveResult
    from ..reporting.status import Status
    from ..store.summaries import RunSummary, SourceSummary
    from ..training.run import TrainResult


_ORIGINS = {
    "teacher": "The teacher's solution",
    "data": "The data's solution",
    "student": "The student's own right working",
    "mended student": "The student's working, with its last result put right",
    "hinted student": "The student's working, given the gold as a hint",
    "reading": "A short reading of the answer",
    "answer": "The answer alone",
    "held": "Nothing new: the student keeps its own working, and learns where to stop",
    "none": "None, so only PPO trains on it",
}


def short_path(path: str | Path) -> str:
    return os.path.relpath(path) if Path(path).is_relative_to(Path.cwd()) else str(path)


def command(words: str, workspace: Path | None) -> str:
    return f"gpro-data {words}" + (f" --workspace {shlex.quote(short_path(workspace))}" if workspace else "")


def counted(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items())


def number_text(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def shares_text(shares: Sequence[float] | None) -> str:
    return " / ".join(f"{share:.0%}" for share in shares) if shares else "-"


def show_sources(sources: Sequence["SourceSummary"]) -> None:
    print_table(
        ["Source", "Read", "Kept", "Held out", "Rejected"],
        ([s.source, f"{s.read:,}", f"{s.kept:,}", f"{s.held_out:,}", f"{s.read - s.kept:,}"] for s in sources),
    )
    notes = []
    for source in sources:
        if source.layout:
            notes.append(f"{source.source}: read as {source.layout}.")
        if source.rejected:
            notes.append(f"{source.source}: rejected {counted(source.rejected)} (see the view `rejects`).")
        if source.text_only:
            notes.append(f"{source.source}: {source.text_only:,} rows have no image.")
        if source.conflicting:
            notes.append(
                f"{source.source}: {source.conflicting:,} rows have a twin with another gold, and stay out of "
                "curricula (see the view `conflicts`)."
            )
    if notes:
        print(*notes, "", sep="\n")


def show_runs(runs: Sequence["RunSummary"]) -> None:
    print_table(
        ["Model", "Run", "Answered", "Right", "Failed", "Cut off", "Pass rate of failures"],
        (
            [
                short_path(run.model),
                run.run_id,
                f"{run.answered:,}",
                f"{run.solved:,} ({run.solved / max(run.answered, 1):.1%})",
                f"{run.failed:,}",
                f"{run.cut_off:,}",
                "-" if run.mean_pass_rate is None else f"{run.mean_pass_rate:.1%}",
            ]
            for run in runs
        ),
        left=2,
    )
    for run in runs:
        if run.skipped:
            print(f"{run.run_id}: could not ask {counted(run.skipped)} (see the view `skipped`).\n")


def show_causes(causes: Mapping[str, int], trust: "Trust") -> None:
    total = diagnosed(causes)
    shares = {cause: f"{causes.get(cause, 0) / total:.0%}" if total else "-" for cause in DIAGNOSES}
    shown = [cause for cause in Cause if cause in causes or cause in DIAGNOSES]
    rows = ([cause, f"{causes.get(cause, 0):,}", shares.get(cause, "left out")] for cause in shown)
    title = "Label (in doubt)" if trust.causes_in_doubt else "Cause (model-labelled)"
    print_table([title, "Failures", "Share"], rows)
    show_trust(trust)


def show_trust(trust: "Trust") -> None:
    if any(each.audits or each.doubt for each in trust.labellers):
        rows = []
        for each in trust.labellers:
            labels = f"{sum(each.causes.values()):,}"
            audits = [
                [f"{a.verdict} ({a.cases_from})", f"{a.agreed:,} of {a.cases:,}", a.accuracy or "-"]
                for a in each.audits
            ]
            rows += [[each.teacher, *audit, labels] for audit in audits or [["none", "-", "-"]]]
        print_table(["Labeller", "Audit", "Right", "Balanced accuracy", "Labels"], rows, left=2)
    if notes := [*(f"Warning: {warning}" for warning in trust.warnings), *trust.corrections]:
        print(*notes, "", sep="\n")


def show_mined(result: "MineResult", workspace: Path | None) -> None:
    show_sources(result.sources)
    show_runs([result.run])
    if result.run.failed:
        print("Next:", command("attribute --teacher probe", workspace))


def show_curriculum(result: "CurriculumResult", workspace: Path | None) -> None:
    manifest = result.manifest
    print_table(
        ["Kind", "Rows", "Share"],
        ([k, f"{n:,}", f"{n / manifest.rows:.0%}"] for k, n in manifest.kinds.items()),
    )
    origins = ([_ORIGINS[origin], f"{rows:,}"] for origin, rows in manifest.target_origins.items())
    print_table(["Target", "Rows"], origins)
    if manifest.look_ups:
        print(f"The facts of perception failures add {manifest.look_ups:,} look-up questions to the warm start.")
    print(
        f"Wrote {manifest.rows:,} rows ({manifest.distinct_rows:,} distinct), and {manifest.validation_rows:,} for "
        f"validation, to {short_path(result.folder)}"
    )
    for format in manifest.exports:
        print(f"For {format}: {short_path(result.folder / 'exports' / format)}")
    print("Next:", command("train", workspace))


def show_trained(result: "TrainResult", workspace: Path | None) -> None:
    outcome = result.outcome
    if outcome.stages:
        print(f"On {outcome.validation['rows']:,.0f} validation rows:\n")
        print_table(
            ["Stage", "Compared with", "Accuracy", "Tokens", "Points gained (95% interval)", ""],
            (
                [
                    stage.name + " (kept)" * stage.kept,
                    stage.against or "",
                    f"{stage.accuracy:.1%}",
                    f"{stage.length:.1f}",
                    stage.change or "",
                    "noise" if stage.change and stage.change.is_noise else "",
                ]
                for stage in outcome.stages
            ),
            left=2,
        )
    else:
        print(f"Trained for {len(result.warm_start):,} warm-start steps and {len(result.ppo):,} PPO steps.")
    if outcome.note:
        print(outcome.note)
    if (gain := outcome.gain) and outcome.ppo_step is not None:
        verdict = "These rows cannot tell that from noise" if gain.is_noise else "These rows also chose the stage"
        print(f"The kept stage gains {gain} points on the starting model. {verdict}, so test it on others.")
    print(f"Checkpoint: {short_path(result.checkpoint)}")
    print("Next:", command(f"evaluate --model {shlex.quote(short_path(result.checkpoint))}", workspace))


def show_improved(result: "ImproveResult", workspace: Path | None) -> None:
    """A few lines that can be forwarded."""
    run, test, change = result.run, result.test, result.test.against_base
    assert test.base is not None and change is not None
    print(f"\n{public_name(run.model)} got {run.answered - run.solved:,} of {run.answered:,} questions wrong.", end=" ")
    if result.trust.causes_in_doubt:
        print("Why is not known.")
    elif result.trust.is_mostly_unclear:
        perception, reasoning = (run.causes.get(cause, 0) for cause in (Cause.PERCEPTION, Cause.REASONING))
        print(
            f"Why is unclear for most. {perception:,} were perception errors and {reasoning:,} reasoning errors "
            "(model-labelled)."
        )
    elif total := diagnosed(run.causes):
        share = run.causes.get(Cause.PERCEPTION, 0) / total
        print(
            f"Of the {total:,} failures with a cause, {share:.0%} were perception errors and {1 - share:.0%} "
            "reasoning errors (model-labelled)."
        )
    else:
        print("No cause was found: probes could not decide these rows. A teacher may: give --teacher a model.")
    for note in (*result.trust.warnings, *result.trust.corrections):
        print(note)
    print(
        f"On {test.model.questions:,} test questions, accuracy went from {test.base.accuracy:.1%} to "
        f"{test.model.accuracy:.1%}. That is {change.points:+.1f} points, with a 95% interval of {change.low:+.1f} to "
        f"{change.high:+.1f}.\nResponses went from {test.base.mean_tokens:.1f} to {test.model.mean_tokens:.1f} tokens."
    )
    if test.seen:
        print("The starting checkpoint was trained on these questions, so this is no fair test.")
    if change.is_noise:
        rows = result.test_rows_to_settle
        print("The change cannot be told from noise." + (f" About {rows:,} test rows would settle it." if rows else ""))
    for said in (result.rounds[0].outcome.note, *(each.outcome.stopped_early for each in result.rounds)):
        if said:
            print(said if said.endswith(".") else f"PPO stopped early, because {said}.")
    print(f"Checkpoint: {short_path(result.checkpoint)}\nReport: {short_path(result.report)}")
    print("Next:", command("export --out my-model", workspace))


def show_status(status: "Status", workspace: Path | None) -> None:
    from ..attribution.habits import habits_text
    from ..store.summaries import latest_answered

    print(f"Workspace: {status.workspace}\n")
    if status.sources:
        show_sources(status.sources)
    if status.runs:
        show_runs(status.runs)
    if status.habits:
        print(habits_text(status.habits), end="\n\n")
    if (latest := latest_answered(status.runs)) and latest.causes:
        show_causes(latest.causes, status.trust)
    else:
        show_trust(status.trust)
    if status.spending or status.open_batches:
        print(f"Teachers: ${status.spending:,.2f} spent or reserved, {status.open_batches} batches open.")
    if status.rounds:
        print_table(
            ["Round", "Checkpoint", "Curriculum", "Validation accuracy before", "After", "Tokens"],
            (
                [
                    number,
                    r.checkpoint,
                    r.curriculum_id,
                    *(number_text(a, ".1%") for a in (r.accuracy_before, r.accuracy)),
                    number_text(r.length, ".1f"),
                ]
                for number, r in enumerate(status.rounds, 1)
            ),
            left=3,
        )
    for name, path in (("Curriculum", status.curriculum), ("Checkpoint", status.checkpoint)):
        if path is not None:
            print(f"{name}: {short_path(path)}")
    print("Next:", command(status.next_command.removeprefix("gpro-data "), workspace))
