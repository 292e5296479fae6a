"""A run's metrics: its JSONL logs, and trackers such as TensorBoard. Free of torch, so that a report can read them."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ..core.errors import UsageError
from ..core.files import atomic_write
from .config import TrainConfig

LOG_FILE = "log.jsonl"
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


# Given a section's name, one of its records and the step of the whole run.
Track = Callable[[str, Record, int], None]


def check_trackers(names: Sequence[str]) -> None:
    """Accelerate itself would pass over a tracker that is not installed, and say nothing."""
    if names:
        from accelerate.tracking import get_available_trackers

        installed = [str(tracker) for tracker in get_available_trackers()]
        if missing := [name for name in names if name not in installed]:
            raise UsageError(f"No tracker {missing[0]!r} is installed. Installed: {', '.join(installed) or 'none'}.")


@contextmanager
def tracking(config: TrainConfig, folder: Path) -> Iterator[Track]:
    if not config.runtime.trackers:
        yield lambda section, record, step: None
        return
    from .distributed import new_accelerator

    accelerator = new_accelerator(log_with=list(config.runtime.trackers), project_dir=str(folder))
    settings: dict[str, object] = {}  # Flat, and of the types that every tracker takes.
    for section, values in config.model_dump().items():
        named = {f"{section}.{n}": v for n, v in values.items()} if isinstance(values, dict) else {section: values}
        settings |= {name: value if isinstance(value, int | float) else str(value) for name, value in named.items()}
    accelerator.init_trackers("gpro-data", settings)
    try:
        yield lambda section, record, step: accelerator.log({f"{section}/{n}": v for n, v in record.items()}, step)
    finally:
        for tracker in accelerator.trackers:  # Not `end_training`, which would also leave the process group.
            tracker.finish()
