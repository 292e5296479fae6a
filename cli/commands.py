"""The commands. Each imports its stage only when it runs, so that `--help` is instant."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

import typer

from .options import (
    AsJson,
    Column,
    Concurrency,
    Data,
    Decontaminate,
    DryRun,
    Holdout,
    MaxCost,
    MinedModel,
    ReplyTokens,
    Servers,
    TeacherPrompt,
    Workspace,
    Yes,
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
    teacher: Annotated[str, typer.Option(help="A hosted, served or local model, or `probe` to experiment.")],
    server: Servers = None,
    model: MinedModel = None,
    limit: Annotated[
        int, typer.Option(parser=parse_count, metavar="COUNT", help="Label a fair sample of so many failures.")
    ] = 50_000,
    label_all: Annotated[bool, typer.Option("--all", help="Label every failure.")] = False,
    dry_run: DryRun = False,
    max_cost: MaxCost = None,
    yes: Yes = False,
    batch: Annotated[bool, typer.Option("--batch", help="Use the Batch API: half price, up to a day.")] = False,
    queue_tokens: Annotated[
        int | None, typer.Option(parser=parse_count, metavar="COUNT", help="The account's enqueued-token limit.")
    ] = None,
    verify: Annotated[bool, typer.Option("--verify", help="Then probe the student with the teacher's facts.")] = False,
    retry_problems: Annotated[
        bool, typer.Option("--retry-problems", help="Ask again where a reply gave no label.")
    ] = False,
    prompt: TeacherPrompt = None,
    reply_tokens: ReplyTokens = None,
    concurrency: Concurrency = 16,
    workspace: Workspace = None,
) -> None:
    """Label each failure as a perception or a reasoning error."""
    from ..attribution.attribute import attribute
    from . import label_views

    result = attribute(
        teacher,
        model=model,
        limit=None if label_all else limit,
        servers=server or (),
        prompt=prompt,
        reply_tokens=reply_tokens,
        concurrency=concurrency,
        batch=batch,
        queue_tokens=queue_tokens,
        max_cost=max_cost,
        dry_run=dry_run,
        yes=yes,
        retry_problems=retry_problems,
        verify=verify,
        workspace=workspace,
    )
    if dry_run and result.estimate:
        label_views.show_estimate(result.estimate)
    else:
        label_views.show_labelled(result, workspace)


@app.command()
def audit_teacher(
    teacher: Annotated[str, typer.Option(help="A hosted, served or local model.")],
    server: Servers = None,
    cases: Annotated[int, typer.Option("--cases", "--limit", min=2, help="How many planted failures.")] = 100,
    dry_run: DryRun = False,
    max_cost: MaxCost = None,
    yes: Yes = False,
    prompt: TeacherPrompt = None,
    reply_tokens: ReplyTokens = None,
    concurrency: Concurrency = 16,
    as_json: AsJson = False,
    workspace: Workspace = None,
) -> None:
    """Score a teacher on generated failures whose cause is known."""
    from ..attribution.audit import audit_teacher
    from . import label_views, terminal

    result = audit_teacher(
        teacher,
        cases=cases,
        servers=server or (),
        prompt=prompt,
        reply_tokens=reply_tokens,
        concurrency=concurrency,
        max_cost=max_cost,
        dry_run=dry_run,
        yes=yes,
        workspace=workspace,
    )
    if as_json:
        terminal.print_json(result)
    elif dry_run:
        label_views.show_estimate(result.estimate)
    else:
        label_views.show_audit(result)


@app.command()
def review(
    model: MinedModel = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="On 127.0.0.1. Default: any free one.")] = 0,
    workspace: Workspace = None,
) -> None:
    """Inspect labels and overrule them, in a page on this machine."""
    from ..reporting.review import review_server

    with review_server(model=model, port=port, workspace=workspace) as server, suppress(KeyboardInterrupt):
        print(f"Open {server.url}\nEach label is saved as you give it. Ctrl-C ends the review.", flush=True)
        server.serve_forever()


@app.command()
def build_curriculum(
    size: Annotated[int, typer.Option(parser=parse_count, metavar="COUNT", help="Rows, such as 30k.")] = 30_000,
    model: MinedModel = None,
    teacher: Annotated[str | None, typer.Option(help="Whose labels to use. Default: each row's newest.")] = None,
    seed: Annotated[int, typer.Option(min=0, help="The same seed gives the same rows.")] = 0,
    order: Annotated[
        Literal["shuffled", "easy-first", "hard-first"], typer.Option(help="`train` keeps it.")
    ] = "shuffled",
    formats: Annotated[
        list[str] | None, typer.Option("--format", help="Also write for trl, verl or easyr1. Repeatable.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="The folder to write. Default: in the workspace.")] = None,
    workspace: Workspace = None,
) -> None:
    """Sample failures and solved rows into a self-contained Parquet folder."""
    from ..curation.curriculum import build_curriculum
    from . import views

    result = build_curriculum(
        size, model=model, teacher=teacher, seed=seed, order=order, formats=formats or (), out=out, workspace=workspace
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
        typer.Option(help="GPR modules alone (the default), with LoRA adapters, or with the decoder's layers."),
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
    from ..training.trainer import train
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
