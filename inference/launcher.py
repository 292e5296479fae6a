"""An OpenAI-compatible server that is started on loopback for one command, and never outlives it."""

import http.client
import logging
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from ..core.errors import GproError
from ..core.interrupts import Interrupted
from . import guard

log = logging.getLogger(__name__)

HOST = "127.0.0.1"
START_SECONDS = 3600
_POLL_SECONDS = 0.2
_LINES_SHOWN = 25
_BYTES_SEARCHED = 1 << 18
_ERROR = re.compile(r"\b\w+(?:Error|Exception): .+|\berror: .+")


@dataclass(frozen=True)
class Launch:
    """`command` must take --host and --port, and answer at /health. `advice` ends the error if it fails."""

    name: str
    command: Sequence[str]
    variables: Mapping[str, str]
    log_file: Path
    advice: str


@dataclass(frozen=True)
class Server:
    launch: Launch
    port: int
    process: subprocess.Popen[bytes]
    log_start: int

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}/v1"

    def is_healthy(self) -> bool:
        with (
            suppress(OSError, http.client.HTTPException),
            closing(http.client.HTTPConnection(HOST, self.port, 10)) as at,
        ):
            at.request("GET", "/health")
            return at.getresponse().status == 200
        return False

    def wait_until_healthy(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        while not self.is_healthy():
            if self.process.poll() is not None:
                raise self._failure("did not start")
            if time.monotonic() > deadline:
                raise self._failure(f"did not start within {START_SECONDS // 60} minutes")
            time.sleep(_POLL_SECONDS)

    @contextmanager
    def watched(self, give_up: Callable[[], None]) -> Iterator[None]:
        """For a block that sends requests. If the server dies, it is told to `give_up`, and ends in the right error."""
        finished = threading.Event()

        def watch() -> None:
            while not finished.wait(_POLL_SECONDS):
                if self.process.poll() is not None:
                    give_up()

        threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        except GproError as error:
            if isinstance(error, Interrupted) or self.is_healthy():
                raise
        else:
            if self.process.poll() is None:
                return
        finally:
            finished.set()
        raise self._failure("has stopped; the work so far is saved")

    def _failure(self, what: str) -> GproError:
        """Shows the end of the log. The first error there is the cause, and those after it come of unwinding."""
        with self.launch.log_file.open("rb") as file:
            file.seek(max(self.log_start, file.seek(0, os.SEEK_END) - _BYTES_SEARCHED))
            lines = file.read().decode(errors="replace").splitlines()
        log.warning("The end of %s:\n%s", self.launch.log_file, "\n".join(lines[-_LINES_SHOWN:]))
        found = (_ERROR.search(line) for line in lines if "WARNING" not in line)
        cause = next((f" ({error[0][:300]})" for error in found if error), "")
        return GproError(f"{self.launch.name} {what}. See {self.launch.log_file}. {self.launch.advice}{cause}")


@contextmanager
def launched(launch: Launch) -> Iterator[Server]:
    with socket.create_server((HOST, 0)) as listener:
        port = listener.getsockname()[1]
    command = [*launch.command, "--host", HOST, "--port", str(port)]
    with launch.log_file.open("ab") as output:
        output.write(f"\n$ {shlex.join(command)}\n".encode())
        output.flush()
        log_start = output.tell()
        process = subprocess.Popen(
            [sys.executable, "-I", guard.__file__, *command],
            env={**os.environ, **launch.variables, "PYTHONUNBUFFERED": "1"},
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            start_new_session=True,  # Ctrl-C is for this process, which lets the requests in flight finish first.
        )
    try:
        server = Server(launch, port, process, log_start)
        server.wait_until_healthy()
        yield server
    finally:
        try:
            process.communicate()
        finally:  # At a second Ctrl-C, or if the guard itself was killed.
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
