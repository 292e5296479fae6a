"""ViRL39K, MathV360K and Mulberry, read from a folder laid out as on the hub, packed or unpacked."""

import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import ijson
from huggingface_hub import hf_hub_download, try_to_load_from_cache

from ...core.downloads import HUB_ERRORS, announce_download
from ...core.errors import GproError, RowError, first_line
from ..images.files import ByteRange, index_archive
from .files import parquet_records
from .published_rows import Record, mathv360k_row, mulberry_row, virl39k_row
from .rows import DataRow, Positioned
from .source import MISSING, Source

MAX_INFLATED_JSON_BYTES = 4 << 30


@dataclass(frozen=True)
class Publication:
    hub_id: str
    rows_file: str
    archive: str
    # What may stand before a row's image path, in the archive or once that is unpacked.
    prefixes: tuple[str, ...]
    parse: Callable[[Record], DataRow]
    licence: str


PUBLICATIONS = {
    "virl39k": Publication(
        "TIGER-Lab/ViRL39K", "39Krelease.parquet", "images.zip", ("", "images/"), virl39k_row, "MIT"
    ),
    "mathv360k": Publication(
        "Zhiqiang007/MathV360K",
        "train_samples_all_tuning.json",
        "data_images.zip",
        ("data_images/", "", "data_images/data_images/"),
        mathv360k_row,
        "see its data card",
    ),
    "mulberry": Publication(
        "HuanjinYao/Mulberry-SFT",
        "mulberry_sft.json",
        "mulberry_images.tar",
        ("mulberry_images/", "", "mulberry_images/mulberry_images/"),
        mulberry_row,
        "see its data card",
    ),
}


def download_publication(name: str) -> Path:
    """The cache's folder with the source's two files. Once they are there, the network is not used."""
    publication = PUBLICATIONS[name]
    hub_id, files = publication.hub_id, (publication.rows_file, publication.archive)
    cached = [try_to_load_from_cache(hub_id, file, repo_type="dataset") for file in files]
    if all(isinstance(path, str) for path in cached):
        return Path(str(cached[0])).parent
    try:
        plans = [hf_hub_download(hub_id, file, repo_type="dataset", dry_run=True) for file in files]
        announce_download(name, sum(plan.file_size or 0 for plan in plans if plan.will_download))
        return [Path(hf_hub_download(hub_id, file, repo_type="dataset")).parent for file in files][0]  # noqa: RUF015
    except HUB_ERRORS as error:
        raise GproError(
            f"Cannot download {hub_id}. Check the network, or give --data {name}=FOLDER with its "
            f"{' and '.join(files)} ({first_line(error)})"
        ) from error


class PublishedSource(Source):
    def __init__(self, name: str, folder: Path) -> None:
        super().__init__(folder, name)
        self._publication = PUBLICATIONS[name]

    def rows(self) -> Iterator[Positioned]:
        for position, record in enumerate(self._records(), 1):
            try:
                yield position, self._publication.parse(record)
            except RowError as error:
                yield position, error
            except (KeyError, TypeError, AttributeError) as error:
                yield position, RowError("unexpected layout", f"{type(error).__name__}: {error}")

    def _records(self) -> Iterator[Any]:
        name = self._publication.rows_file
        if self.watch(name) == MISSING and self.watch(f"{name}.zip") == MISSING:
            raise GproError(f"{self.folder} has no {name}. Give --data {self.label}= the folder that holds it.")
        if name.endswith(".parquet"):
            yield from parquet_records(self.folder / name)
            return
        try:
            with ExitStack() as stack:
                if self.watch(name) != MISSING:
                    yield from ijson.items(stack.enter_context((self.folder / name).open("rb")), "item")
                    return
                archive = stack.enter_context(zipfile.ZipFile(self.folder / f"{name}.zip"))
                if archive.getinfo(name).file_size > MAX_INFLATED_JSON_BYTES:
                    raise GproError(f"{name}.zip inflates to more than 4 GB, so it is not the published file.")
                yield from ijson.items(stack.enter_context(archive.open(name)), "item")
        except (ijson.JSONError, zipfile.BadZipFile, KeyError, UnicodeDecodeError) as error:
            raise GproError(f"{name} is damaged or unfinished; download it again ({first_line(error)})") from error

    @cached_property
    def _members(self) -> dict[str, ByteRange] | None:
        """The archive wins over unpacked files, which an interrupted unzip leaves incomplete."""
        archive = self._publication.archive
        return None if self.watch(archive) == MISSING else index_archive(self.folder / archive)

    @cached_property
    def _unpacked_prefixes(self) -> list[str]:
        return [prefix for prefix in self._publication.prefixes if (self.folder / prefix).is_dir()]

    def locate(self, name: str) -> ByteRange:
        if self._members is not None:
            for prefix in self._publication.prefixes:
                if byte_range := self._members.get(prefix + name):
                    return byte_range
            raise RowError("missing image", f"{name} is not in {self._publication.archive}")
        confine(name)
        for prefix in self._unpacked_prefixes:
            if self.watch(prefix + name) != MISSING:
                return super().locate(prefix + name)
        raise RowError("missing image", f"{name}; is {self._publication.archive} in the folder?")


def confine(name: str) -> None:
    """Somebody else's rows must not name the user's own pictures, which would then be sent to a teacher."""
    path = PurePosixPath(name.replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts or ":" in name:
        raise RowError("unsafe image path", name)
