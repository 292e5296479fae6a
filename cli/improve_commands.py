"""The commands that run every stage. Each imports the stages only when it runs."""

import os
import re
from pathlib import Path
from typing import Annotated

import typer

from .options import (
    Column,
    Grader,
    ImageRoot,
    MaxCost,
    MaxNewTokens,
    MaxPixels,
    SkipAudit,
    StudentPrompt,
    Workspace,
    Yes,
    parse_columns,
)

app = typer.Typer()

DEMO_TOKEN_CAP = 48
DEMO_CONFIG = {"warm_start": {"epochs": 2, "gpr_epochs": 0.5}, "ppo": {"steps": 2}}  # Far less than the defaults.
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}


def parse_duration(text: str) -> float:
    """Seconds, from 90s, 20m, 1.5h or 1h30m."""
    part = r"(\d+(?:\.\d+)?) ?([dhms])[a-z]* ?"
    if not re.fullmatch(f"(?:{part})+", text := text.strip().lower()):
        raise typer.BadParameter(f"{text!r} is not a time such as 20m or 2h")
    return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(part, text))


@app.command()
def improve(
    model: Annotated[str, typer.Option(help="An alias such as smolvlm-256m, a hub id, a folder or a checkpoint.")],
    data: Annotated[list[str], typer.Option(metavar="SOURCE", help="A file or hub id of questions. Repeatable.")],
    test: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Questions to test on. Default: a fifth of the rows, up to 1,000."),
    ] = None,
    teacher: Annotated[
        str, typer.Option(help="A model that labels the failures, or `probe`, which needs no key.")
    ] = "probe",
    rounds: Annotated[
        int, typer.Option(min=1, help="Mine and train up to so many times, while validation improves.")
    ] = 1,
    time: Annotated[
        float | None,
        typer.Option(parser=parse_duration, metavar="TIME", help="Fit the work to a budget, such as 30m or 2h."),
    ] = None,
    column: Column = None,
    image_root: ImageRoot = None,
    grader: Grader = None,
    prompt: StudentPrompt = None,
    max_new_tokens: MaxNewTokens = None,
    max_pixels: MaxPixels = None,
    config: Annotated[str | None, typer.Option(help="A TOML file of training settings.")] = None,
    teacher_server: Annotated[
        list[str] | None, typer.Option(metavar="URL", help="Where the teacher is. Default: OpenAI.")
    ] = None,
    max_cost: MaxCost = None,
    yes: Yes = False,
    skip_audit: SkipAudit = False,
    workspace: Workspace = None,
) -> None:
    """Run every stage on your questions, and test the result. Needs no key. A rerun resumes."""
    from ..pipeline.improve import improve
    from . import views

    result = improve(
        model,
        data,
        test=test,
        teacher=teacher,
        rounds=rounds,
        time=time,
        columns=parse_columns(column),
        image_root=image_root,
        grader=grader,
        prompt=prompt,
        max_new_tokens=max_new_tokens,
        max_pixels=max_pixels,
        config=config,
        servers=teacher_server or (),
        max_cost=max_cost,
        yes=yes,
        skip_audit=skip_audit,
        workspace=workspace,
    )
    views.show_improved(result, workspace)


@app.command()
def demo(
    workspace: Annotated[
        Path | None, typer.Option("--workspace", "-w", help="Default: $GPRO_WORKSPACE, or ./gpro-demo.")
    ] = None,
    model: Annotated[str, typer.Option(help="The model to mine and train.")] = "smolvlm-256m",
    charts: Annotated[
        int, typer.Option(min=4, help="How many charts to train on. A third as many are used for testing.")
    ] = 72,
) -> None:
    """Run `improve` on generated charts. Needs no key and no GPU."""
    from ..core.errors import GproError
    from ..core.layout import Layout
    from ..data.charts import write_charts
    from ..pipeline.improve import improve
    from ..training.config import TrainConfig
    from . import views

    root = Layout.at(workspace or os.environ.get("GPRO_WORKSPACE") or "gpro-demo").root
    folder = root / "demo-charts"
    if Layout(root).database.exists() and not folder.exists():
        raise GproError(f"{root} holds other work, which the demo would mix with. Give --workspace a new folder.")
    training, test = folder / f"train-{charts}.jsonl", folder / f"test-{charts // 3}.jsonl"
    for file, count, seed in ((training, charts, 1), (test, charts // 3, 2)):
        if not file.exists():
            write_charts(file, count, seed)
    config = TrainConfig().changed(**DEMO_CONFIG)
    views.show_improved(
        improve(model, training, test=test, max_new_tokens=DEMO_TOKEN_CAP, config=config, workspace=root), root
    )
    print("Or try your own questions:", views.command(f"improve --model {model} --data YOUR_FILE.jsonl", None))
