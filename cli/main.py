"""The entry point: exit codes, and expected errors as one line."""

import io
import logging
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import NoReturn

import typer

from ..core.console import MessageHandler, stderr
from ..core.errors import GproError, UsageError
from .commands import app
from .terminal import TextOnlyStream

FAILED, WRONG_USAGE = 1, 2

_LIBRARY_SETTINGS = {
    # No usage reports, and no notices to break up the progress display.
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "TRANSFORMERS_VERBOSITY": "error",
    # Arrow's own allocator reserves about 1 GB of address space, which a cluster's `ulimit -v` counts.
    "ARROW_DEFAULT_MEMORY_POOL": "system",
}


def run(arguments: Sequence[str]) -> int:
    """Run one command and return its exit code."""
    logger, handler = logging.getLogger(__name__.partition(".")[0]), MessageHandler()
    logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)  # Only one process reports.
    logger.addHandler(handler)
    try:
        with redirect_stdout(TextOnlyStream(sys.stdout)):
            code = app(list(arguments) or ["--help"], prog_name="gpro-data", standalone_mode=False)
        if code == 128 + signal.SIGINT:  # How typer reports Ctrl-C.
            raise KeyboardInterrupt
        return int(code or 0)
    except (KeyboardInterrupt, typer.Abort):
        return _fail("Stopped; the work so far is saved. Run the same command to go on.", FAILED)
    except typer.TyperException as error:
        return _fail(f"Error: {error.format_message().rstrip('.')}. See --help.", WRONG_USAGE)
    except GproError as error:
        return _fail(f"Error: {error}", WRONG_USAGE if isinstance(error, UsageError) else FAILED)
    except OSError as error:
        if error.errno is None:
            raise
        where = f"{error.filename}: " if error.filename else ""
        return _fail(f"Error: {where}{error.strerror}. Fix that and run the command again.", FAILED)
    finally:
        logger.removeHandler(handler)


def _fail(message: str, code: int) -> int:
    print("".join(c if c.isprintable() else " " for c in message), file=sys.stderr)
    return code


def main() -> NoReturn:
    for name, value in _LIBRARY_SETTINGS.items():
        os.environ.setdefault(name, value)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A terminal that lacks a character is no reason to crash.
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.lastResort = MessageHandler(logging.WARNING)  # Other libraries' warnings can hold control codes too.
    # A scheduler's SIGTERM unwinds as Ctrl-C does, so locks are released and results reach the database.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(run(sys.argv[1:]))
    except Exception:  # A bug. Its message may quote a server or a file name, which Python would print raw.
        stderr.print(traceback.format_exc(), end="")
        sys.exit(FAILED)
