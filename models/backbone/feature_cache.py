"""Image features on disk, so that mining, probes, training and evaluation encode each image once between them."""

import os
import random
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from ...core.errors import GproError
from ...core.files import atomic_write
from ...core.hashing import content_key
from ...core.records import Picture
from ...core.settings import ImageFit
from ..weights import save_weights
from .families import ImageFeatures

# Each shard is a folder with an equal part of the room, so that a writer has only one to measure.
_SHARDS = 256
# The cache never takes the last of the disk, which results and checkpoints need.
_KEEP_FREE_BYTES = 10e9
# Features that are made faster than this, in bytes a second, take as long to write to a shared disk as to make again.
_WRITING_SPEED = 50e6


@dataclass(frozen=True)
class FeatureCache:
    """`encoder` identifies the weights and the precision. Any number of processes may share the folder.

    A file that cannot be read or written costs only the time to encode its image again.
    """

    folder: Path
    encoder: str
    max_bytes: float
    evicts: bool = True  # Whether a new file may take the place of others.

    def path(self, picture: Picture, fit: ImageFit) -> Path:
        key = content_key(self.encoder, picture.digest, fit.model_dump())
        return self.folder / key[:2] / f"{key}.safetensors"

    def get(self, picture: Picture, fit: ImageFit, device: torch.device) -> tuple[ImageFeatures, float] | None:
        """The features, and the seconds that it took to make them."""
        with suppress(OSError, SafetensorError), safe_open(self.path(picture, fit), "pt") as file:
            about, (tokens, *deep) = file.metadata(), file.get_tensor("levels").to(device, copy=True)
            rows, columns, batched = int(about["rows"]), int(about["columns"]), "batched" in about
            return ImageFeatures(tokens, rows, columns, tuple(deep), batched), float(about["seconds"])
        return None

    def put(self, picture: Picture, fit: ImageFit, features: ImageFeatures, seconds: float) -> None:
        path, room = self.path(picture, fit), self.max_bytes / _SHARDS - features.nbytes - 256  # Less the header.
        with suppress(OSError, GproError):
            # This also fails if there is no workspace, as on a worker that does not share the disk.
            if room >= 0 and shutil.disk_usage(self.folder.parent).free > _KEEP_FREE_BYTES:
                victims = _victims(path.parent, room)
                if victims and (not self.evicts or features.nbytes > _WRITING_SPEED * seconds):
                    return
                about = {"rows": str(features.rows), "columns": str(features.columns), "seconds": str(seconds)}
                about |= {"batched": ""} if features.batched else {}
                with atomic_write(path) as draft:
                    for victim in victims:
                        victim.unlink(missing_ok=True)
                    save_weights(draft, {"levels": torch.stack([features.tokens, *features.deep])}, about)


def _victims(shard: Path, room: float) -> list[Path]:
    """At random: an epoch that is larger than the cache would never hit one that drops its oldest files."""
    files = os.scandir(shard) if shard.is_dir() else ()
    sizes = {entry.path: entry.stat().st_size for entry in files if not entry.name.startswith(".")}
    excess, victims = sum(sizes.values()) - room, []
    while excess > 0:
        excess -= sizes.pop(victim := random.choice(list(sizes)))
        victims.append(Path(victim))
    return victims
