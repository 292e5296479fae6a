"""The commands that make a curriculum and train on it. Each imports its stage only when it runs."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from .options import (
    MinedModel,
    Workspace,
    parse_count,
)

app = typer.Typer()


@app.command()
def build_curriculum(
    size: Annotated[int, typer.Option(parser=parse_count, metavar="COUNT", help="Rows, such as 30k.")] = 30_000,
    model: MinedModel = None,
    teacher: Annotated[str | None, typer.Option(help="Whose labels to use. Default: each row's newest.")] = None,
    seed: Annotated[int, typer.Option(min=0, help="The same seed gives the same rows.")] = 0,
    order: Annotated[
        Literal["shuffled", "easy-first", "hard-first"], typer.Option(help="shuffled, easy-first or hard-first.")
    ] = "shuffled",
    targets: Annotated[
        Literal["whole", "condensed", "answers"],
        typer.Option(help="What the warm start learns: whole responses, condensed ones, or answers alone."),
    ] = "whole",
    formats: Annotated[
        list[str] | None, typer.Option("--format", help="Also write for trl, verl or easyr1. Repeatable.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="The folder to write. Default: in the workspace.")] = None,
    workspace: Workspace = None,
) -> None:
    """Sample failures and solved rows into a self-contained Parquet folder."""
    from ..curation.curriculum.build import build_curriculum
    from . import views

    result = build_curriculum(
        size,
        model=model,
        teacher=teacher,
        seed=seed,
        order=order,
        targets=targets,
        formats=formats or (),
        out=out,
        workspace=workspace,
    )
    views.show_curriculum(result, workspace)


@app.command()
def train(
    model: Annotated[str | None, typer.Option(help="The model to train. Default: the mined one.")] = None,
    curriculum: Annotated[Path | None, typer.Option(help="A curriculum folder. Default: the latest.")] = None,
    config: Annotated[str | None, typer.Option(help="A TOML file of settings, paper-3b or paper-7b.")] = None,
    steps: Annotated[int | None, typer.Option(min=0, help="PPO steps. Default: one pass over the rows.")] = None,
    tune: Annotated[
        Literal["gpr", "lora", "full"] | None,
        typer.Option(help="gpr (the default); lora adds adapters, and full the decoder's layers."),
    ] = None,
    without: Annotated[
        list[str] | None,
        typer.Option(metavar="PART", help="An ablation: perception, reasoning, calibration or labels. Repeatable."),
    ] = None,
    processes: Annotated[int | None, typer.Option(min=1, help="On this machine. Default: one for each GPU.")] = None,
    workspace: Workspace = None,
) -> None:
    """Train GPR modules: a warm start, then PPO. A rerun resumes."""
    from ..core.environment import read_environment
    from ..core.errors import GproError
    from ..training.run import train
    from . import views

    result = train(
        model=model,
        curriculum=curriculum,
        config=config,
        steps=steps,
        tune=tune,
        without=without or (),
        processes=processes,
        workspace=workspace,
    )
    if read_environment().rank == 0:
        views.show_trained(result, workspace)
        if result.outcome.stopped_early:
            raise GproError(f"PPO stopped early, because {result.outcome.stopped_early}.")
