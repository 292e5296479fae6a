"""Writes that a crash cannot leave half done."""

import os
import re
import shutil
import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .locks import lease

_DRAFT = re.compile(r"(\..+\.[0-9a-f]{8}\.partial)(?:\.lock)?", re.DOTALL)
# A living writer renews its lease many times a minute. The rest allows for clocks that disagree.
_ABANDONED_SECONDS = 3600


@contextmanager
def atomic_write(target: Path) -> Iterator[Path]:
    """Yield a path to create a file or a new folder at; it becomes `target` once it is whole on disk."""
    with _draft_of(target) as draft:
        yield draft
        for path in draft.rglob("*") if draft.is_dir() else [draft]:
            if path.is_file():
                with path.open("rb+") as file:
                    os.fsync(file.fileno())
        draft.replace(target)


def atomic_remove(folder: Path) -> None:
    with _draft_of(folder) as draft:
        folder.replace(draft)


@contextmanager
def _draft_of(target: Path) -> Iterator[Path]:
    """A hidden path beside `target`. What killed writers left in that folder is removed first."""
    target.parent.mkdir(parents=True, exist_ok=True)
    for name in {found[1] for path in target.parent.iterdir() if (found := _DRAFT.fullmatch(path.name))}:
        # Its writer may be alive, which is a TimeoutError, or another user.
        with suppress(OSError), _holding(target.with_name(name)):
            pass
    with _holding(target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")) as draft:
        yield draft


@contextmanager
def _holding(draft: Path) -> Iterator[Path]:
    """Own `draft`, and remove it afterwards."""
    held = lease(lock := draft.with_name(f"{draft.name}.lock"))
    # Left to itself, the lease would watch another host's claim for a minute, and no write can wait for that.
    owner = held.owner
    if owner and owner.hostname != socket.gethostname() and time.time() - lock.stat().st_mtime > _ABANDONED_SECONDS:
        lock.unlink()
    # A dead holder's claim is broken by one attempt and taken by the next.
    with held.acquire(timeout=0.05, poll_interval=0.01):
        try:
            yield draft
        finally:
            if draft.is_dir() and not draft.is_symlink():
                shutil.rmtree(draft)
            draft.unlink(missing_ok=True)
