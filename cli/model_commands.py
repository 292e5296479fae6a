"""The commands that use a trained model. Each imports its stage only when it runs."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from .options import (
    AsJson,
    Column,
    EngineName,
    Grader,
    ImageRoot,
    MaxNewTokens,
    MaxPixels,
    Ray,
    ServerConcurrency,
    Servers,
    StudentPrompt,
    Workspace,
    Yes,
    parse_columns,
    parse_count,
)

if TYPE_CHECKING:
    from ..training.export.build import ExportResult

app = typer.Typer()
Checkpoint = Annotated[str, typer.Option(help="A checkpoint, `latest`, an alias, a hub id or a folder.")]
SlowPaths = Annotated[
    bool | None,
    typer.Option("--slow-paths/--no-slow-paths", help="Switch a checkpoint's GPR modules. Default: as it scored best."),
]


@app.command()
def evaluate(
    model: Annotated[
        str | None, typer.Option(help="A checkpoint or base model. Default: the latest checkpoint, or the mined model.")
    ] = None,
    benchmark: Annotated[
        list[str] | None,
        typer.Option(
            help="all, mathvision, mathverse, mathvista, dynamath or mmvet; NAME:SPLIT; NAME=PATH. Repeatable."
        ),
    ] = None,
    data: Annotated[
        list[str] | None, typer.Option(help="A file or hub id of your own. Repeatable. Default: the held-out rows.")
    ] = None,
    column: Column = None,
    image_root: ImageRoot = None,
    grader: Grader = None,
    limit: Annotated[
        int | None, typer.Option(parser=parse_count, metavar="COUNT", help="A fair sample of so many from each.")
    ] = None,
    against: Annotated[
        str | None, typer.Option(help="The model to compare with, or none. Default: a checkpoint's base.")
    ] = None,
    random_routes: Annotated[
        bool, typer.Option("--random-routes", help="Add a control that draws routes at each layer's own shares.")
    ] = False,
    slow_paths: SlowPaths = None,
    prompt: StudentPrompt = None,
    max_new_tokens: MaxNewTokens = None,
    max_pixels: MaxPixels = None,
    engine: EngineName = None,
    server: Servers = None,
    concurrency: ServerConcurrency = None,
    ray: Ray = None,
    judge: Annotated[
        str | None, typer.Option(help="The model that scores MM-Vet. Given alone, it scores the stored answers.")
    ] = None,
    judge_server: Annotated[
        list[str] | None, typer.Option(metavar="URL", help="Where the judge is. Default: OpenAI.")
    ] = None,
    yes: Yes = False,
    as_json: AsJson = False,
    workspace: Workspace = None,
) -> None:
    """Measure accuracy, length and routes on benchmarks, own data or held-out rows."""
    from ..evaluation.evaluate import evaluate
    from . import score_views, terminal

    results = evaluate(
        model,
        benchmarks=benchmark or (),
        data=data or (),
        columns=parse_columns(column),
        image_root=image_root,
        grader=grader,
        limit=limit,
        against=against,
        random_routes=random_routes,
        slow_paths=slow_paths,
        prompt=prompt,
        max_new_tokens=max_new_tokens,
        max_pixels=max_pixels,
        engine=engine,
        servers=server or (),
        concurrency=concurrency,
        ray=ray,
        judge=judge,
        judge_servers=judge_server or (),
        yes=yes,
        workspace=workspace,
    )
    terminal.print_json(results) if as_json else score_views.show_evaluations(results, workspace)


@app.command()
def ask(
    question: Annotated[str, typer.Argument(help="It is put into the model's own prompt.")],
    image: Annotated[list[Path] | None, typer.Option(exists=True, dir_okay=False, help="Repeatable.")] = None,
    model: Checkpoint = "latest",
    slow_paths: SlowPaths = None,
    prompt: StudentPrompt = None,
    max_new_tokens: MaxNewTokens = None,
    as_json: AsJson = False,
    workspace: Workspace = None,
) -> None:
    """Answer one question, with tokens coloured by route."""
    from ..models.assistant import load
    from . import score_views, terminal

    assistant = load(model, prompt=prompt, max_new_tokens=max_new_tokens, slow_paths=slow_paths, workspace=workspace)
    reply = assistant.ask(question, image or ())
    (terminal.print_json if as_json else score_views.show_answer)(reply)


@app.command()
def serve(
    model: Checkpoint = "latest",
    host: Annotated[str, typer.Option(help="Any but this machine's own needs GPRO_SERVER_API_KEY.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    allow_origin: Annotated[
        list[str] | None,
        typer.Option(help="A site whose pages may call it, such as http://localhost:3000. Repeatable."),
    ] = None,
    slow_paths: SlowPaths = None,
    workspace: Workspace = None,
) -> None:
    """Put a checkpoint behind an OpenAI-compatible chat endpoint."""
    from ..serving.server import serve

    serve(model, host=host, port=port, allow_origins=allow_origin or (), slow_paths=slow_paths, workspace=workspace)


@app.command()
def export(
    model: Annotated[str, typer.Option(help="A checkpoint's folder or hub id, or `latest`.")] = "latest",
    format: Annotated[
        Literal["merged", "peft"], typer.Option(help="A whole model, or a LoRA adapter for its base.")
    ] = "merged",
    out: Annotated[
        Path | None, typer.Option(help="A new or empty folder. Default: under exports in the workspace.")
    ] = None,
    as_json: AsJson = False,
    workspace: Workspace = None,
) -> None:
    """Write a checkpoint as a standard model that runs without gpro-data."""
    from ..training.export.build import export
    from . import terminal

    result = export(model, format=format, out=out, workspace=workspace)
    terminal.print_json(result) if as_json else _show_export(result, workspace)


def _show_export(result: "ExportResult", workspace: Path | None) -> None:
    from . import views

    checked, own = result.checked, sum(not answer.generated for answer in result.checked)
    print(f"Exported {result.checkpoint.name} to {result.folder}")
    print(
        f"Stock transformers loads the checkpoint's weights from it, and gives the same answer to "
        f"{sum(answer.same for answer in checked)} of {len(checked)} questions. They are {own} from the validation "
        f"rows and {len(checked) - own} about generated charts."
    )
    if not all(answer.same for answer in checked):
        print("The others differ because the two programs round differently.")
    if not own:
        print("No usable validation row of its curriculum was found in the workspace.")
    if result.drops_slow_paths:
        print("The export has no slow paths, because other programs have no GPR layers.")
    whole = result.whole_score if result.drops_slow_paths else None
    for name, score in (("The export", result.score), ("With its slow paths, the checkpoint", whole)):
        if score:
            rows = f"{result.validation_rows:,} validation rows"
            print(
                f"{name} scored {score.accuracy:.1%} on {rows} in training, with {score.length:.1f} tokens an answer."
            )
    if result.score is None:
        command = views.command(f"evaluate --no-slow-paths --model {shlex.quote(str(result.checkpoint))}", workspace)
        print(f"Training did not score the model in this form. To measure it, run: {command}")
    print("Its README.md has the prompt to use, and code that runs it.")
