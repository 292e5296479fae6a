"""Runs a server, and ends it with all that it started once stdin closes. That happens even if the parent gets kill -9.

This file is run by its path, as the leader of a new process group, and imports only the standard library.
"""

import os
import select
import signal
import subprocess
import sys
from contextlib import suppress

GRACE_SECONDS = 15


def guard(command: list[str]) -> None:
    signal.signal(signal.SIGTERM, lambda *_: None)  # A scheduler signals every process, and this one must go last.
    try:
        server = subprocess.Popen(command, stdin=subprocess.DEVNULL)
        while server.poll() is None and not select.select([sys.stdin], [], [], 0.1)[0]:
            pass
        if server.returncode is not None:
            print(f"The server ended with status {server.returncode}.", flush=True)
        server.terminate()
        with suppress(subprocess.TimeoutExpired):
            server.wait(GRACE_SECONDS)
    except OSError as error:
        print(f"OSError: {error}", flush=True)
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    guard(sys.argv[1:])
