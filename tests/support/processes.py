"""Running the product as a user's script would, and watching the processes that it starts."""

import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil


def wait_for(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value


def alive(processes):
    """A zombie holds nothing, and in a container it may never be reaped."""
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            found += [process] * (process.status() != psutil.STATUS_ZOMBIE)
    return found


@contextmanager
def script(folder, source, *arguments):
    """A file with no `__main__` guard, running in a process group of its own as under a shell."""
    (path := folder / "script.py").write_text(source)
    command = [sys.executable, path, *arguments]
    with psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, process_group=0) as process:
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                process.kill()
