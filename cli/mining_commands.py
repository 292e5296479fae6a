"""The commands that read data and find failures. Each imports its stage only when it runs."""

from typing import Annotated

import typer

from .options import (
    Column,
    Data,
    Decontaminate,
    EngineName,
    Grader,
    Holdout,
    ImageRoot,
    MaxNewTokens,
    MaxPixels,
    Ray,
    ServerConcurrency,
    Servers,
    StudentPrompt,
    Workspace,
    parse_columns,
    parse_count,
)

app = typer.Typer()


@app.command()
def download(
    model: Annotated[list[str] | None, typer.Option(help="An alias or hub id. Repeatable.")] = None,
    data: Annotated[
        list[str] | None, typer.Option(help="virl39k, mathv360k, mulberry or a hub id. Repeatable.")
    ] = None,
    benchmark: Annotated[list[str] | None, typer.Option(help="A benchmark's name, or all. Repeatable.")] = None,
    workspace: Workspace = None,
) -> None:
    """Fetch models, sources and benchmarks for offline use. Default: the three sources and five benchmarks."""
    from ..curation.download import download
    from . import terminal

    places = download(models=model or (), data=data or (), benchmarks=benchmark or (), workspace=workspace)
    terminal.print_table(["Ready", "Where"], places.items(), left=2)


@app.command()
def ingest(
    data: Data = None,
    column: Column = None,
    image_root: ImageRoot = None,
    grader: Grader = None,
    holdout: Holdout = None,
    decontaminate: Decontaminate = None,
    workspace: Workspace = None,
) -> None:
    """Read and clean data. `mine` does this by itself."""
    from ..curation.sources.ingest import ingest
    from . import views

    sources = ingest(
        data or (),
        columns=parse_columns(column),
        image_root=image_root,
        grader=grader,
        holdout=holdout,
        decontaminate=decontaminate or (),
        workspace=workspace,
    )
    views.show_sources(sources)


@app.command()
def remove_source(
    name: Annotated[str, typer.Argument(help="The source's name, as `status` lists it.")], workspace: Workspace = None
) -> None:
    """Take a source's rows out of the workspace. Its files, responses and labels are kept."""
    from ..curation.sources.ingest import remove_source
    from . import views

    if sources := remove_source(name, workspace=workspace):
        views.show_sources(sources)
    print("Removed. Its responses and labels are kept, and come back if you ingest its rows again.")


@app.command()
def mine(
    model: Annotated[
        str,
        typer.Option(help="An alias (qwen2.5-vl-7b, smolvlm-256m), hub id, folder, checkpoint, or `latest`."),
    ],
    data: Data = None,
    column: Column = None,
    image_root: ImageRoot = None,
    grader: Grader = None,
    holdout: Holdout = None,
    decontaminate: Decontaminate = None,
    limit: Annotated[
        int | None,
        typer.Option(parser=parse_count, metavar="COUNT", help="Mine only this many rows, chosen at random."),
    ] = None,
    rollouts: Annotated[
        int, typer.Option(min=0, help="How many more answers to sample for each failure, to measure its pass rate.")
    ] = 4,
    held_out: Annotated[
        bool, typer.Option("--held-out", help="Mine the held-out rows instead, to label their failures for the report.")
    ] = False,
    prompt: StudentPrompt = None,
    max_new_tokens: MaxNewTokens = None,
    max_pixels: MaxPixels = None,
    temperature: Annotated[
        float | None, typer.Option(help="The temperature of the sampled answers. Default: 1.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="The seed of the sampled answers. Default: 0.")] = None,
    engine: EngineName = None,
    server: Servers = None,
    concurrency: ServerConcurrency = None,
    ray: Ray = None,
    workspace: Workspace = None,
) -> None:
    """Ask the student each question, grade its answers and store them."""
    from ..curation.mining import mine
    from . import views

    result = mine(
        model,
        data or (),
        columns=parse_columns(column),
        image_root=image_root,
        grader=grader,
        holdout=holdout,
        decontaminate=decontaminate or (),
        limit=limit,
        held_out=held_out,
        rollouts=rollouts,
        prompt=prompt,
        max_new_tokens=max_new_tokens,
        max_pixels=max_pixels,
        temperature=temperature,
        seed=seed,
        engine=engine,
        servers=server or (),
        concurrency=concurrency,
        ray=ray,
        workspace=workspace,
    )
    views.show_mined(result, workspace)
