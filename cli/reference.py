"""The command reference. After changing a command: `python -m gpro_data.cli.reference > docs/commands.md`."""

from typing import Any

import typer

from .commands import app


def _row(parameter: Any) -> str:
    names = parameter.opts[0] if parameter.opts[0].startswith("-") else parameter.name.upper()
    default = "" if parameter.default is None or parameter.default is False else f"Default: {parameter.default}."
    said = [parameter.help, "Required." if parameter.required else default]
    return f"| `{names}` | {' '.join(filter(None, said))} |"


def command_reference() -> str:
    lines = ["# Commands", "", "Generated from the CLI. Every command but `grade` also takes `--workspace`."]
    for name, command in typer.main.get_group(app).commands.items():
        lines += ["", f"## `{name}`", "", " ".join((command.help or "").split())]
        if rows := [_row(parameter) for parameter in command.params if parameter.name != "workspace"]:
            lines += ["", "| Argument | Meaning |", "|---|---|", *rows]
    return "\n".join(lines)


if __name__ == "__main__":
    print(command_reference())
