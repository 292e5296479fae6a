"""Matching each `--data` argument to a source of the workspace, or to a new one."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from ..core.errors import GproError
from ..data.fields import Columns
from ..data.locations import locate_own_data, open_own_data
from ..data.published import PUBLICATIONS, PublishedSource, download_publication
from ..data.sources import Source
from ..store.sources import SourceRecord


def publication_named(text: str) -> str | None:
    return next((name for name, p in PUBLICATIONS.items() if text.lower() in (name, p.hub_id.lower())), None)


def find_source(argument: str, known: Mapping[str, SourceRecord]) -> SourceRecord:
    """`argument` is a known or published source's name, a file, a folder or a hub id, perhaps after NAME=."""
    name, location = "", argument
    if not Path(argument).expanduser().exists():
        if argument in known and (Path(known[argument].location).exists() or not publication_named(argument)):
            return known[argument]
        if "=" in argument:
            name, _, location = argument.partition("=")
    kind, location = _kind_and_location(publication_named(name), location)
    name = kind if kind in PUBLICATIONS else name or _name_for(location, known)
    if name in known:
        return replace(known[name], kind=kind, location=location)
    return SourceRecord(name, kind, location)


def _kind_and_location(publication: str | None, location: str) -> tuple[str, str]:
    path = Path(location).expanduser()
    if publication and not path.is_dir():
        raise GproError(f"No folder at {path.absolute()}. Give {publication}= the folder that holds its files.")
    inside = (name for name, each in PUBLICATIONS.items() if (path / each.rows_file).is_file())
    if publication := publication or next(inside, None):
        return publication, str(path.resolve())
    if not path.exists() and (publication := publication_named(location)):
        return publication, str(download_publication(publication))
    if found := locate_own_data(location):
        return found
    raise GproError(f"No data at {path.absolute()}. Check --data: a file, a hub id, or {', '.join(PUBLICATIONS)}.")


def _name_for(location: str, known: Mapping[str, SourceRecord]) -> str:
    for record in known.values():
        if record.location == location:
            return record.source
    if not (path := Path(location)).is_absolute():
        return location
    vanished = [r for r in known.values() if Path(r.location).name == path.name and not Path(r.location).exists()]
    if vanished:  # The same file, moved. Of several, the one whose old path ends most alike.
        return max(vanished, key=lambda r: len(set(Path(r.location).parts[-3:]) & set(path.parts[-3:]))).source
    names = (path.stem, f"{path.parent.name}/{path.stem}", f"{path.parent.name}/{path.name}")
    return next((name for name in names if name not in known and name not in PUBLICATIONS), location)


def open_source(record: SourceRecord) -> Source:
    path = Path(record.location)
    if path.is_absolute() and not path.exists():
        raise GproError(f"{record.source} is no longer at {path}. Point at it with --data {record.source}=NEW_PLACE.")
    if record.kind in PUBLICATIONS:
        return PublishedSource(record.kind, path)
    return open_own_data(record.kind, record.location, Columns(record.columns))
