"""Options that several commands share, and the parsing of their values."""

import re
from decimal import Decimal
from pathlib import Path
from typing import Annotated

import typer

from ..core.errors import UsageError


def parse_count(text: str | int) -> int:
    """30000, 30,000, 30k and 1.5m."""
    found = re.fullmatch(r"(\d{1,3}(?:[,_]\d{3})+|\d+(?:\.\d+)?)([km]?)", str(text).strip().lower())
    count = Decimal(re.sub("[,_]", "", found[1])) * {"": 1, "k": 1000, "m": 10**6}[found[2]] if found else 0
    if count < 1 or count >= 10**12 or count != int(count):
        raise typer.BadParameter(f"{text!r} is not a count such as 200 or 30k")
    return int(count)


def parse_columns(pairs: list[str] | None) -> dict[str, str]:
    columns = {}
    for pair in pairs or []:
        field, equals, column = pair.partition("=")
        if not equals:
            raise UsageError(f"Write --column as FIELD=COLUMN, such as answer={pair}.")
        columns[field.strip().lower()] = column.strip()
    return columns


Workspace = Annotated[
    Path | None,
    typer.Option("--workspace", "-w", help="The folder that holds the work. Default: $GPRO_WORKSPACE, or ./gpro-run."),
]
Data = Annotated[
    list[str] | None,
    typer.Option(
        metavar="SOURCE",
        help="A JSONL, JSON, Parquet, CSV, TSV or xlsx file; a hub id; virl39k, mathv360k or mulberry; or "
        "NAME=PATH. Repeatable. Default: the workspace's sources, or those three if it has none.",
    ),
]
Column = Annotated[
    list[str] | None,
    typer.Option(metavar="FIELD=COLUMN", help="Read a field from a column that has another name. Repeatable."),
]
ImageRoot = Annotated[
    str | None,
    typer.Option(metavar="FOLDER", help="The folder that image paths start from. Default: the data file's folder."),
]
Grader = Annotated[
    str | None,
    typer.Option(
        metavar="RULE",
        help="How answers are graded: builtin, exact, relaxed (ChartQA's 5%), anls (DocVQA's) or FILE.py:FUNCTION.",
    ),
]
Holdout = Annotated[
    float | None, typer.Option(metavar="SHARE", help="Reserve this share of rows for testing, such as 0.1.")
]
Decontaminate = Annotated[
    list[str] | None,
    typer.Option(
        metavar="BENCHMARK",
        help="Drop rows that are items of a benchmark: all, none, a name, NAME=PATH or a file. Repeatable. "
        "Default: all for the published sources, none for your own.",
    ),
]
MinedModel = Annotated[str | None, typer.Option("--model", help="The mined model to use. Default: the one mined last.")]
Servers = Annotated[
    list[str] | None,
    typer.Option("--server", metavar="URL", help="An OpenAI-compatible server to use. Repeatable."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
TeacherPrompt = Annotated[
    str | None, typer.Option(help="full, simple or a template file. Default: full, or simple for SmolVLM.")
]
ReplyTokens = Annotated[int | None, typer.Option(min=1, help="The most tokens in a teacher's reply. Default: 4096.")]
Concurrency = Annotated[int, typer.Option(min=1, help="How many requests to send at once.")]
MaxCost = Annotated[
    float | None,
    typer.Option(min=0, metavar="DOLLARS", help="Stop before the workspace's total spending goes above this."),
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Print the estimated rows, tokens and cost, and send nothing.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask before sending or spending.")]
SkipAudit = Annotated[
    bool,
    typer.Option("--skip-audit", help="Use the teacher without its short audit, or although it failed one."),
]
StudentPrompt = Annotated[
    str | None,
    typer.Option(help="think, plain, brief, a template file, or an instruction. The default depends on the model."),
]
MaxNewTokens = Annotated[
    int | None, typer.Option(min=1, help="The most tokens in a response. The default depends on the model.")
]
MaxPixels = Annotated[
    int | None, typer.Option(help="Larger images are shrunk to this many pixels. The default depends on the model.")
]
EngineName = Annotated[
    str | None,
    typer.Option(
        "--engine",
        metavar="NAME",
        help="builtin, vllm or auto. Default: vLLM if it is installed, there is a GPU, and the model is no checkpoint.",
    ),
]
ServerConcurrency = Annotated[
    int | None,
    typer.Option(min=1, help="How many requests to send at once. Default: 64 per --server, or 256 per copy in vLLM."),
]
Ray = Annotated[
    str | None,
    typer.Option(
        metavar="ADDRESS",
        help="Use every GPU of the Ray cluster at this address.",
    ),
]
