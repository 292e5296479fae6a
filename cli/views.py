"""Each command's result as tables, with what to type next."""

import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING

from ..core.records import DIAGNOSES, Cause, Route, diagnosed
from .terminal import print_table

if TYPE_CHECKING:
    from ..curation.curriculum.build import CurriculumResult
    from ..curation.mining import MineResult
    from ..reporting.status import Status
    from ..store.summaries import RunSummary, SourceSummary
    from ..training.run import TrainResult


def short_path(path: str | Path) -> str:
    return os.path.relpath(path) if Path(path).is_relative_to(Path.cwd()) else str(path)


def command(words: str, workspace: Path | None) -> str:
    return f"gpro-data {words}" + (f" --workspace {shlex.quote(short_path(workspace))}" if workspace else "")


def counted(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items())


def shares_text(shares: Sequence[float] | None) -> str:
    return " / ".join(f"{share:.0%}" for share in shares) if shares else "-"


def show_sources(sources: Sequence["SourceSummary"]) -> None:
    print_table(
        ["Source", "Read", "Kept", "Held out", "Rejected"],
        ([s.source, f"{s.read:,}", f"{s.kept:,}", f"{s.held_out:,}", f"{s.read - s.kept:,}"] for s in sources),
    )
    notes = []
    for source in sources:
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


def show_causes(causes: Mapping[str, int]) -> None:
    total = diagnosed(causes)
    shares = {cause: f"{causes.get(cause, 0) / total:.0%}" if total else "-" for cause in DIAGNOSES}
    shown = [cause for cause in Cause if cause in causes or cause in DIAGNOSES]
    rows = ([cause, f"{causes.get(cause, 0):,}", shares.get(cause, "left out")] for cause in shown)
    print_table(["Cause (model-labelled)", "Failures", "Share"], rows)


def show_mined(result: "MineResult", workspace: Path | None) -> None:
    show_sources(result.sources)
    show_runs([result.run])
    if result.run.failed:
        teacher = "probe" if any(source.probeable for source in result.sources) else "gpt-4"
        print("Next:", command(f"attribute --teacher {teacher}", workspace))


def show_curriculum(result: "CurriculumResult", workspace: Path | None) -> None:
    manifest = result.manifest
    print_table(
        ["Kind", "Rows", "Share"],
        ([k, f"{n:,}", f"{n / manifest.rows:.0%}"] for k, n in manifest.kinds.items()),
    )
    print(
        f"Wrote {manifest.rows:,} rows ({manifest.distinct_rows:,} distinct), and {manifest.validation_rows:,} for "
        f"validation, to {short_path(result.folder)}"
    )
    for format in manifest.exports:
        print(f"For {format}: {short_path(result.folder / 'exports' / format)}")
    print("Next:", command("train", workspace))


def show_trained(result: "TrainResult", workspace: Path | None) -> None:
    rows = []
    for name, steps, metric in (("Warm start", result.warm_start, "loss"), ("PPO", result.ppo, "reward")):
        if logged := [step for step in steps if metric in step]:
            part = max(1, len(logged) // 5)
            first, last = (fmean(step[metric] for step in some) for some in (logged[:part], logged[-part:]))
            shares = [fmean(step[f"{route.name.lower()}_share"] for step in logged[-part:]) for route in Route]
            rows.append([name, len(steps), f"{metric} {first:.2f} -> {last:.2f}", shares_text(shares)])
    print_table(["Phase", "Steps", "First -> last fifth", "Fast / perception / reasoning"], rows)
    kept, scores = result.outcome.ppo_step, result.outcome.validation
    if scores:
        print(
            f"Kept the weights after {f'PPO step {kept}' if kept else 'the warm start'}, the best on "
            f"{scores['rows']:.0f} validation rows: {scores['accuracy']:.1%} right, against "
            f"{result.validation[0]['accuracy']:.1%} before PPO."
        )
        if scores["fast_share"] == 1:
            print("Every token took the fast path there, so the GPR modules change nothing.")
    print(f"Checkpoint: {short_path(result.checkpoint)}")
    print("Next:", command(f"evaluate --model {shlex.quote(short_path(result.checkpoint))}", workspace))


def show_status(status: "Status") -> None:
    print(f"Workspace: {status.workspace}\n")
    if status.sources:
        show_sources(status.sources)
    if status.runs:
        show_runs(status.runs)
        if status.runs[-1].causes:
            show_causes(status.runs[-1].causes)
    if status.spending or status.open_batches:
        print(f"Teachers: ${status.spending:,.2f} spent or reserved, {status.open_batches} batches open.")
    for name, path in (("Curriculum", status.curriculum), ("Checkpoint", status.checkpoint)):
        if path is not None:
            print(f"{name}: {short_path(path)}")
    print("Next:", status.next_command)
