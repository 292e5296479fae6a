"""Where models that are folders were last found.

Checkpoints and curricula are meant to be shared, so they hold no path of this machine. The path is noted outside
them, by the model's identity: in a folder nearby, for other hosts of a shared disk, and in the cache, for when they
are moved.
"""

from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants

from .files import atomic_write
from .hashing import content_key


def _notes(nearby: Path, identity: str) -> list[Path]:
    folders = [nearby, Path(constants.HF_ASSETS_CACHE) / "gpro-data"]
    return [folder / "bases" / f"{content_key(identity)}.txt" for folder in folders]


def note_place(nearby: Path, identity: str, location: str) -> None:
    if Path(location).is_absolute():
        for note in _notes(nearby, identity):
            with suppress(OSError), atomic_write(note) as draft:  # Either place may be read-only.
                draft.write_text(location, encoding="utf-8")


def noted_places(nearby: Path, identity: str) -> list[str]:
    return [note.read_text(encoding="utf-8") for note in _notes(nearby, identity) if note.is_file()]
