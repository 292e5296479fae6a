"""A benchmark's raw rows and images, from the hub, a copy of it, or its authors' own files."""

import json
import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ..core.errors import GproError, first_line
from ..data.readers.fields import Columns
from ..data.readers.files import json_lines, not_utf8, parquet_records
from ..data.readers.hub import HubDataset, split_reference
from ..data.readers.source import OwnFile, Source
from .eval_sets import ReadImage

Record = dict[str, Any]
Images = tuple[ReadImage, ...]


def read_records(
    name: str, hub: str, split: str | None, path: Path | None, pattern: str
) -> Iterator[tuple[Record, Images]]:
    """`pattern` finds the authors' files in a folder. Each row gets a `part`: its split, or its file's folder."""
    files = [] if path is None else [path] if path.is_file() else _row_files(name, pattern, path)
    for file in files:
        source = OwnFile(file, Columns({}))
        yield from (({"part": file.parent.name} | row, _images(source, row)) for row in _read(file))
    if not files:
        hub_id, config, _ = split_reference(hub)
        # Where there are configs, which a data set's card declares, each is named after its one split.
        has_configs = config is not None and (path is None or (path / "README.md").is_file())
        part = (split if has_configs else None, split)
        data = HubDataset(str(path or hub_id), Columns({}), every_split=True, part=part)
        yield from ((row | {"part": part}, _images(data, row)) for part, row in data.records())


def problem_column(rows: Sequence[Record]) -> str:
    """Copies differ in which id is the problem's. It names a row once in each variant, and recurs in the others."""
    places = [(row.get("variant") or row["part"], row) for row in rows]
    fitting = [
        name for name in ("id", "question_id") if len({(part, row.get(name)) for part, row in places}) == len(rows)
    ]
    return min(fitting or ["id"], key=lambda name: (name not in rows[0], len({row.get(name) for row in rows})))


def _images(source: Source, row: Record) -> Images:
    """A path may be from the rows' folder, from the one above, or from `images` in either."""
    if not (image := row.get("decoded_image") or row.get("image") or row.get("imagename")):
        return ()
    found: str | bytes = image["bytes"] or image["path"] if isinstance(image, dict) else image
    if isinstance(found, str) and isinstance(source, OwnFile):
        names = (f"{folder}{found}" for folder in ("", "images/", "../", "../images/"))
        found = next((name for name in names if (source.folder / name).is_file()), found)
    return (partial(source.read_image, found),)


def _row_files(name: str, pattern: str, folder: Path) -> list[Path]:
    """None where the folder is a copy from the hub, whose Parquet files hold the images."""
    if any(folder.rglob("*.parquet")):
        return []
    patterns = [pattern, "questions.jsonl", f"{name}.json*", f"**/{pattern}", "**/testmini.json*"]
    return next((found for each in patterns if (found := sorted(folder.glob(each)))), [])


def _read(file: Path) -> list[Record]:
    try:
        if file.suffix == ".parquet":
            return list(parquet_records(file))
        content = [row for _, row in json_lines(file)] if file.suffix == ".jsonl" else json.loads(file.read_bytes())
    except UnicodeDecodeError as error:
        raise not_utf8(file) from error
    except ValueError as error:
        raise GproError(f"{file} is not JSON, JSONL or Parquet ({first_line(error)}).") from error
    if isinstance(content, dict) and all(isinstance(value, dict) for value in content.values()):
        if all(re.fullmatch(r"trial\d+", key) for key in content):
            return [{"id": id, "part": trial, **row} for trial, rows in content.items() for id, row in rows.items()]
        return [{"id": id, **row} for id, row in content.items()]
    for row in content if isinstance(content, list) else [content]:
        if not isinstance(row, dict) or row is content:
            raise GproError(f"{file} holds something other than a list of rows ({str(row)[:80]}).")
    return list(content)
