"""The commands that label failures. Each imports its stage only when it runs."""

from contextlib import suppress
from typing import Annotated

import typer

from .options import (
    AsJson,
    Concurrency,
    DryRun,
    MaxCost,
    MinedModel,
    ReplyTokens,
    Servers,
    SkipAudit,
    TeacherPrompt,
    Workspace,
    Yes,
    parse_count,
)

app = typer.Typer()

RetryProblems = Annotated[bool, typer.Option("--retry-problems", help="Ask again where a reply gave no label.")]


@app.command()
def attribute(
    teacher: Annotated[
        str, typer.Option(help="A hosted, served or local model. `probe` tests the student itself instead.")
    ],
    server: Servers = None,
    model: MinedModel = None,
    limit: Annotated[
        int, typer.Option(parser=parse_count, metavar="COUNT", help="Label only this many failures, chosen at random.")
    ] = 50_000,
    label_all: Annotated[bool, typer.Option("--all", help="Label every failure.")] = False,
    dry_run: DryRun = False,
    max_cost: MaxCost = None,
    yes: Yes = False,
    batch: Annotated[
        bool, typer.Option("--batch", help="Use the Batch API: it costs half, and can take a day.")
    ] = False,
    queue_tokens: Annotated[
        int | None,
        typer.Option(
            parser=parse_count,
            metavar="COUNT",
            help="The most input tokens that your account may have in open batches.",
        ),
    ] = None,
    verify: Annotated[
        bool | None,
        typer.Option(
            "--verify/--no-verify",
            help="Ask the student the facts that the teacher read, and let that correct the labels. "
            "Default: if the student can run here.",
        ),
    ] = None,
    skip_audit: SkipAudit = False,
    retry_problems: RetryProblems = False,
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
        skip_audit=skip_audit,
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
    cases_from: Annotated[
        str,
        typer.Option(
            metavar="SET",
            help="planted (generated, and easy), mmrefine or mmrefine=PATH (real and published), or review (those "
            "that you labelled).",
        ),
    ] = "planted",
    cases: Annotated[
        int | None,
        typer.Option(min=2, help="How many cases. Default: 100 planted ones, or all of a set."),
    ] = None,
    dry_run: DryRun = False,
    max_cost: MaxCost = None,
    yes: Yes = False,
    retry_problems: RetryProblems = False,
    prompt: TeacherPrompt = None,
    reply_tokens: ReplyTokens = None,
    concurrency: Concurrency = 16,
    as_json: AsJson = False,
    workspace: Workspace = None,
) -> None:
    """Score a teacher on failures whose cause is known."""
    from ..attribution.audit import audit_teacher
    from . import label_views, terminal

    result = audit_teacher(
        teacher,
        cases=cases,
        cases_from=cases_from,
        servers=server or (),
        prompt=prompt,
        reply_tokens=reply_tokens,
        concurrency=concurrency,
        max_cost=max_cost,
        dry_run=dry_run,
        yes=yes,
        retry_problems=retry_problems,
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
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port on 127.0.0.1. Default: any free one.")] = 0,
    workspace: Workspace = None,
) -> None:
    """View and correct labels, in a page on this machine."""
    from ..reporting.review import review_server

    with review_server(model=model, port=port, workspace=workspace) as server, suppress(KeyboardInterrupt):
        print(f"Open {server.url}\nEach label is saved as you give it. Ctrl-C ends the review.")
        print("Label the rows that you agree with too: the teachers are scored against your labels.", flush=True)
        server.serve_forever()
