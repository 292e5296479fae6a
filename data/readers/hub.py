"""Any data set that the datasets library can load: a hub id, or a folder saved from one."""

import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import constants

from ...core.downloads import HUB_ERRORS, announce_download
from ...core.errors import GproError, RowError, first_line
from ..images.files import ByteRange
from .fields import Columns
from .files import arrow_records
from .published import confine
from .records import rows_of
from .rows import Positioned
from .source import Source


def split_reference(reference: str) -> tuple[str, str | None, str | None]:
    """`owner/name`, `owner/name:split` or `owner/name:config:split` as id, config and split."""
    if Path(reference).exists():
        return reference, None, None
    name, *rest = reference.split(":", 2)
    return name, (rest[0] if len(rest) == 2 else None), (rest[-1] or None if rest else None)


def load_splits(name: str, config: str | None) -> dict[str, Any]:
    """Downloaded the first time, and from the cache afterwards."""
    import datasets
    from datasets.exceptions import DatasetsError

    try:
        if (Path(name) / "state.json").is_file():
            return {"train": datasets.load_from_disk(name)}
        if (Path(name) / "dataset_dict.json").is_file():
            return dict(datasets.load_from_disk(name))
        builder = datasets.load_dataset_builder(name, config)
        if not Path(name).exists() and not Path(builder.cache_dir).exists():
            size = builder.info.download_size
            announce_download(name, size, needed=(size or 0) + (builder.info.dataset_size or 0))
        builder.download_and_prepare()
        return dict(builder.as_dataset())
    except (*HUB_ERRORS, DatasetsError, ValueError) as error:
        raise GproError(
            f"Cannot load the data set {name}. Check its name and the network; pick a part with "
            f"NAME:SPLIT or NAME:CONFIG:SPLIT ({first_line(error)})"
        ) from error


class HubDataset(Source):
    """`every_split` reads them all when none is named; otherwise that means `train`, or the only one.

    `part` gives the config and split apart from the reference.
    """

    def __init__(
        self,
        reference: str,
        columns: Columns,
        *,
        every_split: bool = False,
        part: tuple[str | None, str | None] | None = None,
        image_root: Path | None = None,
    ) -> None:
        self._name, self._config, self._split = split_reference(reference) if part is None else (reference, *part)
        self._is_local = Path(self._name).is_dir()
        label = f"{self._config} {self._split}" if self._is_local else reference
        super().__init__(image_root or Path(self._name), label)
        self._columns, self._every_split, self._has_image_root = columns, every_split, image_root is not None

    def rows(self) -> Iterator[Positioned]:
        if self._is_local:
            for path in Path(self._name).rglob("*"):
                self.watch_data(path)
        return rows_of(lambda: enumerate((record for _, record in self.records()), 1), self._columns, self._name)

    def locate(self, name: str) -> ByteRange:
        """A repository of loose images is loaded with absolute paths: into itself, or into the hub's cache."""
        if self._is_local or self._has_image_root:
            name = name.removeprefix(f"{self.folder.as_posix()}/")
            confine(name)
        elif not Path(os.path.normpath(name)).is_relative_to(constants.HF_HUB_CACHE):
            raise RowError(
                "missing image", f"{name} is a path; give --image-root, or --column image= for another column"
            )
        return super().locate(name)

    @cached_property
    def _splits(self) -> dict[str, Any]:
        return load_splits(self._name, self._config)

    def records(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each with the name of its split."""
        splits = self._splits
        if (self._split is None and self._every_split) or (len(splits) == 1 and (self._is_local or not self._split)):
            wanted = list(splits)
        else:
            wanted = [self._split or "train"]
        if not set(wanted) <= set(splits):
            raise GproError(f"{self._name} has the splits {', '.join(splits)}. Name one, as {self._name}:SPLIT.")
        for name in wanted:
            split = splits[name]
            labels = {column: feature.names for column, feature in split.features.items() if hasattr(feature, "names")}
            for table in split.with_format("arrow").iter(256):
                for record in arrow_records(table):
                    # A class label is stored as a number, which is not the answer that it stands for.
                    named = {
                        c: names[record[c]] if record[c] not in (None, -1) else None for c, names in labels.items()
                    }
                    yield name, record | named
