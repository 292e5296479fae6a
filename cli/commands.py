"""The application, with its commands in the order of the work. None imports a stage yet, so `--help` is instant."""

from typing import Annotated

import typer

from . import improve_commands, label_commands, mining_commands, model_commands, training_commands, workspace_commands
from .options import Workspace

app = typer.Typer(
    help="Find out why a vision-language model fails, and train it on that.\n\n"
    "Start with `gpro-data improve --model smolvlm-256m --data FILE`, or `gpro-data demo`. These run the stages mine, "
    "attribute, build-curriculum and train, which you can also run one by one. You can stop and resume any of them.",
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


for _commands in (
    improve_commands,
    mining_commands,
    label_commands,
    training_commands,
    model_commands,
    workspace_commands,
):
    app.add_typer(_commands.app)
