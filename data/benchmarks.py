"""The benchmarks that training rows must not contain, reduced to what identifies their items."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from huggingface_hub import constants

from ..core.console import Progress
from ..core.errors import GproError, RowError, UsageError
from ..core.files import atomic_write
from ..core.hashing import content_key
from .images.files import read_stretch
from .images.inspection import perceptual_hash
from .images.pixels import decode_image
from .leaks import BenchmarkItem, wording_of
from .readers.fields import Columns
from .readers.files import READERS
from .readers.hub import HubDataset
from .readers.source import OwnFile, Source, file_stamp

log = logging.getLogger(__name__)

# Every split counts, unless one is named.
BENCHMARKS = {
    "mathvision": "MathLLMs/MathVision:test",
    "mathverse": "AI4Math/MathVerse:testmini:testmini",
    "mathvista": "AI4Math/MathVista",
    "dynamath": "DynaMath/DynaMath_Sample",
    "mmvet": "whyu/mm-vet",
}
# Raise this when wording_of or perceptual_hash changes.
_ITEMS_VERSION = 1


@dataclass(frozen=True)
class Benchmark:
    """One of the five, on the hub or in a local copy, or a file of the user's."""

    name: str
    path: Path | None

    @classmethod
    def named(cls, text: str) -> Self:
        """From NAME, NAME=PATH or PATH."""
        name, _, path = text.partition("=")
        if (name := name.lower().replace("mm-vet", "mmvet")) in BENCHMARKS:
            return cls(name, Path(path).expanduser().absolute() if path else None)
        return cls(Path(text).name, Path(text).expanduser().absolute())

    def __str__(self) -> str:
        """What `named` reads back."""
        if self.name not in BENCHMARKS:
            return str(self.path)
        return self.name if self.path is None else f"{self.name}={self.path}"

    def check_exists(self) -> None:
        if self.path is not None and not (
            self.path.is_dir() or (self.path.is_file() and self.path.suffix.lower() in READERS)
        ):
            raise UsageError(f"No benchmark at {self.path}. Give one of {', '.join(BENCHMARKS)}, or a data file.")

    @property
    def cache_file(self) -> Path:
        """Named after the files' stamps, so an edited benchmark is read again."""
        files = [] if self.path is None else sorted(self.path.rglob("*")) if self.path.is_dir() else [self.path]
        key = content_key(_ITEMS_VERSION, str(self), [file_stamp(file) for file in files])
        return Path(constants.HF_ASSETS_CACHE) / "gpro-data" / "benchmarks" / f"{key}.json"

    def items(self) -> list[BenchmarkItem]:
        if not (cache_file := self.cache_file).is_file():
            self.check_exists()
            items = self._read()
            with atomic_write(cache_file) as draft:
                draft.write_text(json.dumps(items), encoding="ascii")
        return [BenchmarkItem(*fields) for fields in json.loads(cache_file.read_bytes())]

    def _source(self) -> Source:
        unused = dict.fromkeys(("answer", "choices", "facts"), "")
        if self.path is not None and self.path.is_file():
            return OwnFile(self.path, Columns(unused | ({"image": "imagename"} if self.name == "mmvet" else {})))
        return HubDataset(str(self.path or BENCHMARKS[self.name]), Columns(unused), every_split=True)

    def _read(self) -> list[BenchmarkItem]:
        source, items = self._source(), []
        with Progress(f"Reading {self.name}", None) as progress:
            for position, row in source.rows():
                try:
                    if isinstance(row, RowError):
                        raise row
                    files = (
                        image if isinstance(image, bytes) else read_stretch(source.folder, source.locate(image))
                        for image in row.images
                    )
                    phashes = [perceptual_hash(decode_image(content)) for content in files]
                except RowError as error:  # A check that passed over items would pass for a whole one.
                    raise GproError(f"Cannot read item {position} of {self.name} ({error}). Fix it.") from error
                items.append(BenchmarkItem(self.name, row.id or str(position), wording_of(row.question), phashes))
                progress.advance()
        if not items:
            raise GproError(f"{self.name} has no items. Check --decontaminate.")
        return items
