"""Sending a run's metrics to Accelerate's trackers, such as TensorBoard and Weights & Biases."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ..core.errors import UsageError
from .config import TrainConfig
from .logs import Record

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
    from .team import new_accelerator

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
