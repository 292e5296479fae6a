"""Finding a checkpoint's base model again when that is a folder.

A checkpoint is meant to be shared, so it holds no path of this machine. The path is noted outside it, by the
base's identity: beside the checkpoint, for other hosts of a shared disk, and in the cache, for when it is moved.
"""

from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants

from ..core.files import atomic_write
from ..core.hashing import content_key


def _notes(checkpoint: Path, identity: str) -> list[Path]:
    folders = [checkpoint.parent, Path(constants.HF_ASSETS_CACHE) / "gpro-data"]
    return [folder / "bases" / f"{content_key(identity)}.txt" for folder in folders]


def public_name(location: str) -> str:
    """A hub id as it is, and a folder by its name alone."""
    return Path(location).name if Path(location).is_absolute() else location


def note_base(checkpoint: Path, identity: str, location: str) -> None:
    if Path(location).is_absolute():
        for note in _notes(checkpoint, identity):
            with suppress(OSError), atomic_write(note) as draft:  # Either place may be read-only.
                draft.write_text(location, encoding="utf-8")


def noted_bases(checkpoint: Path, identity: str) -> list[str]:
    return [note.read_text(encoding="utf-8") for note in _notes(checkpoint, identity) if note.is_file()]
