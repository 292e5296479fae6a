"""Where a user's own data is: a file, a data set's folder, or a hub id."""

import re
from pathlib import Path

from ...core.errors import UsageError
from ...core.layout import PathLike
from .fields import Columns
from .files import READERS
from .hub import HubDataset, split_reference
from .source import OwnFile, Source

_HUB_REFERENCE = re.compile(r"\w[\w.-]*/[\w.-]+(:[^:/]*){0,2}")


def is_hub_reference(text: str) -> bool:
    path = Path(split_reference(text)[0])
    return bool(_HUB_REFERENCE.fullmatch(text)) and not path.exists() and path.suffix.lower() not in READERS


def locate_own_data(text: str) -> tuple[str, str] | None:
    """Its kind, "file" or "dataset", and its absolute path or hub id. None if nothing is there."""
    path = Path(text).expanduser()
    if path.is_dir():
        return "dataset", str(path.resolve())
    if path.is_file():
        if path.suffix.lower() not in READERS:
            raise UsageError(f"{path.name} cannot be read. Save it as one of {', '.join(READERS)}.")
        # The folder is resolved but not the file: images lie beside a link, not beside its target.
        return "file", str(path.parent.resolve() / path.name)
    return ("dataset", text) if is_hub_reference(text) else None


def locate_image_root(folder: PathLike) -> str:
    """Its absolute path. Empty text stays empty, and means the data's own folder."""
    return str(Path(folder).expanduser().resolve()) if folder else ""


def open_own_data(kind: str, location: str, columns: Columns, image_root: str = "") -> Source:
    root = Path(image_root) if image_root else None
    if root and not root.is_dir():
        raise UsageError(f"No folder at {root}. Give --image-root the folder that the image paths start from.")
    if kind == "dataset":
        return HubDataset(location, columns, image_root=root)
    return OwnFile(Path(location), columns, root)
