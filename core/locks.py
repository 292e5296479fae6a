"""Locks that hold across the hosts of a network file system, and that a killed holder cannot keep."""

import logging
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import SoftFileLease, Timeout

from .errors import GproError

log = logging.getLogger(__name__)

# A dead holder on this host is noticed at once; one on another host, after this long without a heartbeat.
LEASE_SECONDS = 60.0


def lease(path: Path) -> SoftFileLease:
    return SoftFileLease(path, lease_duration=LEASE_SECONDS)


def is_leased(path: Path) -> bool:
    """Whether the lease had a heartbeat lately, for a process that may not write there and so cannot take it."""
    try:
        return abs(time.time() - path.stat().st_mtime) < LEASE_SECONDS
    except FileNotFoundError:
        return False


@contextmanager
def claim(path: Path, job: str, *, wait: bool = False) -> Iterator[None]:
    """Be the only process doing `job`. If another is, refuse, or `wait` for it."""
    held = lease(path)
    try:
        try:
            held.acquire(timeout=3)
        except Timeout:
            if wait:
                log.info("%s is running. Waiting for it.", job)
            elif (owner := held.owner) is not None and owner.hostname == socket.gethostname():
                raise
            else:
                log.info("%s is claimed by another host. Waiting a minute to see if that job is alive.", job)
            held.acquire(timeout=-1 if wait else LEASE_SECONDS + 5)
    except Timeout as error:
        holder = f" (process {owner.pid} on {owner.hostname})" if (owner := held.owner) else ""
        raise GproError(f"{job} is already running{holder}. Let it finish, or stop it first.") from error
    try:
        yield
    finally:
        held.release()
