"""The commands. Each imports its stage only when it runs, so that `--help` is instant."""

from pathlib import Path
from typing import Annotated

import typer

from .options import (
    AsJson,
    Column,
    Data,
    Decontaminate,
    Holdout,
    MinedModel,
    Servers,
    Workspace,
    parse_columns,
    parse_count,
)

app = typer.Typer(
    help="Mine a vision-language model's failures, label their cause, and train GPR modules on them.\n\n"
    "Start with `gpro-data demo`. The stages are mine, attribute, build-curriculum and train; each picks up "
    "where the last one ended, and can be stopped and run again.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,  # Its tracebacks can show local variables, keys among them.
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"gpro-data {version('gpro-data')}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    context: typer.Context,
    workspace: Workspace = None,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    context.default_map = {context.invoked_subcommand or "": {"workspace": workspace}}


@app.command()
def demo(
    workspace: Annotated[
        Path | None, typer.Option("--workspace", "-w", help="Default: $GPRO_WORKSPACE, or ./gpro-demo.")
    ] = None,
    model: Annotated[str, typer.Option(help="The student.")] = "smolvlm-256m",
    charts: Annotated[int, typer.Option(min=4, help="Charts to train on; a third as many test it.")] = 120,
) -> None:
    """Run the whole loop on generated charts. Needs no key and no GPU."""
    from .demo import run_demo

    run_demo(workspace, model, charts)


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
    holdout: Holdout = None,
    decontaminate: Decontaminate = None,
    workspace: Workspace = None,
) -> None:
    """Read and clean data. `mine` does this by itself."""
    from ..curation.ingest import ingest
    from . import views

    sources = ingest(
        data or (),
        columns=parse_columns(column),
        holdout=holdout,
        decontaminate=decontaminate or (),
        workspace=workspace,
    )
    views.show_sources(sources)


@app.command()
def mine(
    model: Annotated[
        str,
        typer.Option(help="An alias (qwen2.5-vl-7b, smolvlm-256m), hub id, folder, checkpoint, or `latest`."),
    ],
    data: Data = None,
    column: Column = None,
    holdout: Holdout = None,
    decontaminate: Decontaminate = None,
    limit: Annotated[
        int | None,
        typer.Option(parser=parse_count, metavar="COUNT", help="Mine a fair sample of so many rows."),
    ] = None,
    rollouts: Annotated[int, typer.Option(min=0, help="Sampled attempts on each failure, for its pass rate.")] = 4,
    prompt: Annotated[
        str | None,
        typer.Option(help="think, plain, brief, a template file, or an instruction. Default: by model."),
    ] = None,
    max_new_tokens: Annotated[int | None, typer.Option(min=1, help="The token cap. Default: by model.")] = None,
    max_pixels: Annotated[int | None, typer.Option(help="The pixel budget of an image. Default: by model.")] = None,
    temperature: Annotated[float, typer.Option(help="For the sampled attempts.")] = 1.0,
    seed: Annotated[int, typer.Option(help="For the sampled attempts.")] = 0,
    server: Servers = None,
    concurrency: Annotated[int | None, typer.Option(min=1, help="Requests in flight. Default: 64 a server.")] = None,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Use every GPU of a Ray cluster, or of this machine: `local`.")
    ] = None,
    workspace: Workspace = None,
) -> None:
    """Ask the student each question, grade its answers and store them."""
    from ..curation.mining import mine
    from . import views

    result = mine(
        model,
        data or (),
        columns=parse_columns(column),
        holdout=holdout,
        decontaminate=decontaminate or (),
        limit=limit,
        rollouts=rollouts,
        prompt=prompt,
        max_new_tokens=max_new_tokens,
        max_pixels=max_pixels,
        temperature=temperature,
        seed=seed,
        servers=server or (),
        concurrency=concurrency,
        ray=ray,
        workspace=workspace,
    )
    views.show_mined(result, workspace)


@app.command()
def attribute(
    teacher: Annotated[str, typer.Option(help="A model's name, or `probe` to find causes by experiment.")],
    server: Servers = None,
    model: MinedModel = None,
    limit: Annotated[
        int,
        typer.Option(parser=parse_count, metavar="COUNT", help="Label a fair sample of so many failures."),
    ] = 50_000,
    label_all: Annotated[bool, typer.Option("--all", help="Label every failure.")] = False,
    concurrency: Annotated[int, typer.Option(min=1, help="Requests in flight.")] = 16,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask before sending or spending.")] = False,
    workspace: Workspace = None,
) -> None:
    """Label each failure as a perception or a reasoning error."""
    from ..attribution.attribute import attribute
    from . import terminal, views

    result = attribute(
        teacher,
        servers=server or (),
        model=model,
        limit=None if label_all else limit,
        concurrency=concurrency,
        confirm=None if yes else terminal.confirm,
        workspace=workspace,
    )
    views.show_labelled(result, workspace)


@app.command()
def build_curriculum(
    size: Annotated[int, typer.Option(parser=parse_count, metavar="COUNT", help="Rows, such as 30k.")] = 30_000,
    model: MinedModel = None,
    seed: Annotated[int, typer.Option(min=0, help="The same seed gives the same rows.")] = 0,
    out: Annotated[Path | None, typer.Option(help="The folder to write. Default: in the workspace.")] = None,
    workspace: Workspace = None,
) -> None:
    """Sample failures and solved rows into a self-contained Parquet folder."""
    from ..curation.curriculum import build_curriculum
    from . import views

    views.show_curriculum(build_curriculum(size, model=model, seed=seed, out=out, workspace=workspace), workspace)


@app.command()
def train(
    model: Annotated[str | None, typer.Option(help="The model to train. Default: the mined one.")] = None,
    curriculum: Annotated[Path | None, typer.Option(help="A curriculum folder. Default: the latest.")] = None,
    config: Annotated[Path | None, typer.Option(help="A TOML file of training settings.")] = None,
    steps: Annotated[int | None, typer.Option(min=0, help="PPO steps. Default: one pass over the rows.")] = None,
    workspace: Workspace = None,
) -> None:
    """Train GPR modules: a warm start, then PPO. A rerun resumes."""
    from ..training.trainer import train
    from . import views

    result = train(model=model, curriculum=curriculum, config=config, steps=steps, workspace=workspace)
    views.show_trained(result, workspace)


@app.command()
def grade(file: Annotated[Path, typer.Argument(help="JSONL of question, choices, answer and response.")]) -> None:
    """Print each row with its verdict added."""
    from ..core.errors import GproError
    from ..core.progress import stderr
    from ..evaluation.response_files import grade_file

    ungraded = 0
    for line in grade_file(file):
        if isinstance(line, GproError):
            stderr.print(line)
            ungraded += 1
        else:
            typer.echo(line.encode())
    if ungraded:
        raise GproError(f"{ungraded:,} lines were left out. Fix them and run again.")


@app.command()
def status(as_json: AsJson = False, workspace: Workspace = None) -> None:
    """Show where the work stands."""
    from ..reporting.status import status
    from . import terminal, views

    (terminal.print_json if as_json else views.show_status)(status(workspace=workspace))


@app.command()
def sql(
    query: Annotated[str, typer.Argument(help="Views: samples, attempts, failures, attributions, rejects.")],
    as_json: AsJson = False,
    workspace: Workspace = None,
) -> None:
    """Run a read-only query on the workspace."""
    from ..reporting.queries import sql_rows
    from . import terminal

    names, rows = sql_rows(query, workspace=workspace)
    if as_json:
        terminal.print_json([dict(zip(names, row, strict=True)) for row in rows])
    else:
        terminal.print_result(names, rows)
