"""What every download from the hub has in common."""

import logging
import shutil
from pathlib import Path

import httpx2
from huggingface_hub import constants
from huggingface_hub.errors import DryRunError, HFValidationError, XetDownloadError

from .errors import GproError

log = logging.getLogger(__name__)

# Xet, which fetches the large files, reports most failures as a plain RuntimeError.
HUB_ERRORS = (OSError, RuntimeError, HFValidationError, DryRunError, XetDownloadError, httpx2.HTTPError)


def size_text(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"


def announce_download(name: str, size: int | None, *, needed: int | None = None) -> None:
    """Say how large a download is, and refuse one that the cache's disk cannot hold."""
    cache = Path(constants.HF_HUB_CACHE)
    free = shutil.disk_usage(next(folder for folder in (cache, *cache.parents) if folder.exists())).free
    if (needed := needed or size or 0) > free:
        raise GproError(
            f"{name} needs {size_text(needed)}, but {cache} has {size_text(free)} free. "
            "Free some space, or set HF_HOME to a folder on a larger disk."
        )
    log.info("Downloading %s: %s, with %s free.", name, size_text(size) if size else "size not stated", size_text(free))
