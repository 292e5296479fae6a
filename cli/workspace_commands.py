"""The commands that only look. Each imports its stage only when it runs."""

from pathlib import Path
from typing import Annotated

import typer

from .options import AsJson, Grader, MinedModel, Workspace

app = typer.Typer()


@app.command()
def report(
    model: MinedModel = None,
    out: Annotated[Path | None, typer.Option(help="The file to write. Default: report.html in the workspace.")] = None,
    workspace: Workspace = None,
) -> None:
    """Write one self-contained HTML file on failures, causes, training and its results."""
    from ..reporting.report import report
    from . import views

    print(views.short_path(report(model=model, out=out, workspace=workspace)))


@app.command()
def status(as_json: AsJson = False, workspace: Workspace = None) -> None:
    """Show where the work stands."""
    from ..reporting.status import status
    from . import terminal, views

    result = status(workspace=workspace)
    terminal.print_json(result) if as_json else views.show_status(result, workspace)


@app.command()
def sql(
    query: Annotated[
        str, typer.Argument(help="An SQL query. The main views are samples, attempts, failures, attributions, rejects.")
    ],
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


@app.command()
def grade(
    file: Annotated[Path, typer.Argument(help="JSONL of question, choices, answer and response.")],
    grader: Grader = None,
) -> None:
    """Grade the responses in a file, and print each row with its verdict."""
    from ..core.console import spell_controls, stderr
    from ..core.errors import GproError
    from ..evaluation.response_files import grade_file

    ungraded = 0
    for line in grade_file(file, grader or ""):
        if isinstance(line, GproError):
            stderr.print(line)
            ungraded += 1
        else:
            typer.echo(spell_controls(line, "\\u{:04x}").encode())  # As JSON spells them, so the row is the same.
    if ungraded:
        raise GproError(f"{ungraded:,} lines were left out. Fix them and run again.")
