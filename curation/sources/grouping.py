"""Searching a workspace's new images for re-saved copies, so that those share a group."""

import os
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
from PIL import Image

from ...core.console import Progress
from ...core.errors import RowError
from ...core.iterables import batched
from ...data.images.copies import copies_among, near_images
from ...data.images.files import picture_of
from ...data.images.pixels import decode_image
from ...store.database import Store, fetch_rows
from ...store.sample_index import Copies
from ...store.spool import Row

_NEW = """
SELECT digest, min(phash) AS phash FROM image_files ANTI JOIN compared_images USING (digest)
WHERE list_contains(?::VARCHAR[], source) GROUP BY digest ORDER BY digest
"""
_FILES = """
SELECT DISTINCT digest, source, storage, path, start, size, crc32 FROM image_files SEMI JOIN wanted USING (digest)
WHERE list_contains(?::VARCHAR[], source)
"""
_IMAGES_PER_BATCH = 20_000


def find_copies(store: Store, folders: Mapping[str, Path]) -> Copies | None:
    """Compare the images that were never compared, of the sources in these folders. None if there are none."""
    with store.open() as database:
        new = database.sql(_NEW, params=[list(folders)]).to_arrow_table()
        if not new.num_rows:
            return None
        images = pa.concat_tables([database.sql("FROM compared_images ORDER BY digest").to_arrow_table(), new])
    digests = images["digest"].to_pylist()
    near = near_images(images["phash"].to_pylist(), images.num_rows - new.num_rows)
    files: dict[str, list[Row]] = defaultdict(list)

    def load(place: int) -> Image.Image | None:
        for file in files.get(digests[place], ()):
            with suppress(RowError, MemoryError):
                picture = picture_of(file, folders[file["source"]], store.layout.embedded_images)
                return decode_image(picture.read()).convert("L")
        return None

    pairs: set[tuple[str, str]] = set()
    with (
        ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool,
        Progress("Finding copies", len(near), unit="images") as progress,
    ):
        for places in batched(near, _IMAGES_PER_BATCH):
            wanted = {*places, *(other for place in places for _, other in near[place])}
            files.clear()
            for file in _files(store, [digests[place] for place in wanted], list(folders)):
                files[file["digest"]].append(file)
            found = pool.map(lambda place: copies_among(place, near[place], load), places)
            for place, copies in zip(places, found, strict=True):
                pairs.update((digests[place], digests[other]) for other in copies)
                progress.advance()
    return Copies(new, sorted(pairs))


def _files(store: Store, digests: list[str], sources: list[str]) -> list[Row]:
    with store.open() as database:
        database.register("wanted", pa.table({"digest": digests}))
        return fetch_rows(database, _FILES, [sources])
