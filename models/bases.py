"""Finding a checkpoint's base model again when that is a folder."""

from pathlib import Path

from ..core.model_places import note_place, noted_places


def public_name(location: str) -> str:
    """A hub id as it is, and a folder by its name alone."""
    return Path(location).name if Path(location).is_absolute() else location


def note_base(checkpoint: Path, identity: str, location: str) -> None:
    note_place(checkpoint.parent, identity, location)


def noted_bases(checkpoint: Path, identity: str) -> list[str]:
    return noted_places(checkpoint.parent, identity)
