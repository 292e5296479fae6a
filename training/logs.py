"""A run's JSONL logs. Free of torch, so that a report can read them."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from ..core.files import atomic_write

LOG_FILE = "log.jsonl"
VALIDATION_FILE = "validation.jsonl"
# A checkpoint's copies, so that its curves travel with it.
CHECKPOINT_LOGS = {name: f"logs/{name}.jsonl" for name in ("warm_start", "ppo", "validation")}
Record = dict[str, float]


def read_log(path: Path) -> list[Record]:
    """A line that a kill cut short is left out."""
    return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.is_file() else []


def write_log(path: Path, records: Sequence[Record]) -> None:
    with atomic_write(path) as draft:
        draft.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="ascii")


def append_to_log(path: Path, record: Record) -> None:
    with path.open("a", encoding="ascii") as file:
        print(json.dumps(record), file=file, flush=True)
        os.fsync(file.fileno())  # The log must never be behind the saved state.
