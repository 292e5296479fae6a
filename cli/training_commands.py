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
    size: Annotated[
        int | None,
        typer.Option(parser=parse_count, metavar="COUNT", help="Rows, such as 30k. Default: every row, up to 30k."),
    ] = None,
    model: MinedModel = None,
    teacher: Annotated[str | None, typer.Option(help="Whose labels to use. Default: each row's newest.")] = None,
    seed: Annotated[int, typer.Option(min=0, help="The same seed gives the same rows.")] = 0,
    order: Annotated[
        Literal["shuffled", "easy-first", "hard-first"], typer.Option(help="shuffled, easy-first or hard-first.")
    ] = "shuffled",
    shares: Annotated[
        str | None,
        typer.Option(
            metavar="P,R,S", help="Of perception failures, reasoning failures and solved rows. Default: 40,40,20."
        ),
    ] = None,
    targets: Annotated[
        Literal["auto", "whole", "condensed", "answers"],
        typer.Option(help="What the warm start learns. auto gives each question working only if it needs it."),
    ] = "auto",
    formats: Annotated[
        list[str] | None, typer.Option("--format", help="Also write for trl, verl or easyr1. Repeatable.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="The folder to write. Default: in the workspace.")] = None,
    workspace: Workspace = None,
) -> None:
    """Sample failures and solved rows into a self-contained Parquet folder."""
    from ..curation.curriculum.build import build_curriculum
    from . import views

    try:
        parts = None if shares is None else [float(part) for part in shares.split(",")]
    except ValueError as error:
        raise typer.BadParameter(f"--shares takes three numbers, such as 40,40,20, not {shares!r}") from error
    result = build_curriculum(
        size,
        model=model,
        teacher=teacher,
        seed=seed,
        order=order,
        shares=parts,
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
    steps: Annotated[int | None, typer.Option(min=0, help="PPO steps. Default: by the size of the curriculum.")] = None,
    tune: Annotated[
        Literal["lora", "plain-lora", "gpr", "full"] | None,
        typer.Option(
            help="lora (the default) trains adapters and GPR modules; plain-lora, adapters alone with no PPO; gpr, the "
            "modules alone, as in the paper; full, the decoder's layers and the modules."
        ),
    ] = None,
    lora_vision: Annotated[
        bool | None, typer.Option(help="Adapt the end of the vision tower too. Default: with --tune lora.")
    ] = None,
    without: Annotated[
        list[str] | None,
        typer.Option(metavar="PART", help="An ablation: perception, reasoning, calibration or labels. Repeatable."),
    ] = None,
    grader: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FILE.py:FUNCTION",
            help="The function that grades the curriculum, if it was built in another workspace. Repeatable.",
        ),
    ] = None,
    processes: Annotated[int | None, typer.Option(min=1, help="On this machine. Default: one for each GPU.")] = None,
    workspace: Workspace = None,
) -> None:
    """Fine-tune on the targets, run PPO, and keep the stage that validates best. A rerun resumes."""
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
        lora_vision=lora_vision,
        without=without or (),
        grader=grader,
        processes=processes,
        workspace=workspace,
    )
    if read_environment().rank == 0:
        views.show_trained(result, workspace)
        if result.outcome.stopped_early:
            raise GproError(f"PPO stopped early, because {result.outcome.stopped_early}.")
