"""Matching each `--data` argument to a source of the workspace, or to a new one."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from ..core.errors import GproError, UsageError
from ..data.fields import Columns
from ..data.own_files import READERS
from ..data.sources import OwnFile, Source
from ..store.sources import SourceRecord


def find_source(argument: str, known: Mapping[str, SourceRecord]) -> SourceRecord:
    """`argument` is FILE, NAME=FILE, or the name of a known source."""
    name, location = "", argument
    if not Path(argument).expanduser().exists():
        if argument in known:
            return known[argument]
        if "=" in argument:
            name, _, location = argument.partition("=")
    path = Path(location).expanduser()
    if not path.is_file():
        raise GproError(f"No data file at {path.absolute()}. Check --data.")
    if path.suffix.lower() not in READERS:
        raise UsageError(f"{path.name} is not a kind of file that can be read. Save it as one of {', '.join(READERS)}.")
    # The folder is resolved but not the file: images lie beside a link, not beside its target.
    path = path.parent.resolve() / path.name
    name = name or _name_for(path, known)
    if name in known:
        return replace(known[name], kind="file", location=str(path))
    return SourceRecord(name, "file", str(path))


def _name_for(path: Path, known: Mapping[str, SourceRecord]) -> str:
    for record in known.values():
        if record.location == str(path):
            return record.source
    vanished = [r for r in known.values() if Path(r.location).name == path.name and not Path(r.location).exists()]
    if vanished:  # The same file, moved. Of several, the one whose old path ends most alike.
        return max(vanished, key=lambda r: len(set(Path(r.location).parts[-3:]) & set(path.parts[-3:]))).source
    names = (path.stem, f"{path.parent.name}/{path.stem}", f"{path.parent.name}/{path.name}")
    return next((name for name in names if name not in known), str(path))


def open_source(record: SourceRecord) -> Source:
    if not Path(record.location).is_file():
        raise GproError(f"{record.source} is no longer at {record.location}. Give --data its new place.")
    return OwnFile(Path(record.location), Columns(record.columns))
