"""The application, with its commands in the order of the work. None imports a stage yet, so `--help` is instant."""

from pathlib import Path
from typing import Annotated

import typer

from . import label_commands, mining_commands, model_commands, training_commands, workspace_commands
from .options import Workspace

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
    model: Annotated[str, typer.Option(help="The model to mine and train.")] = "smolvlm-256m",
    charts: Annotated[
        int, typer.Option(min=4, help="How many charts to train on. A third as many are used for testing.")
    ] = 120,
) -> None:
    """Run the whole loop on generated charts. Needs no key and no GPU."""
    from .demo import run_demo

    run_demo(workspace, model, charts)


for _commands in (mining_commands, label_commands, training_commands, model_commands, workspace_commands):
    app.add_typer(_commands.app)
