"""An object that lives in another Python process, whose methods are called from this one.

The two ranks of a distributed scenario, the workers of `ab` and `audit --python` all use it. Calls
and results are pickled over a socket of their own, so the child's code is free to print and read.
`remote_main.py` is the other end.
"""

import contextlib
import multiprocessing
import os
import pickle
import subprocess
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ampsuite.common.processes import Finished, end_of, started
from ampsuite.common.remote_main import PROTOCOL
from ampsuite.errors import UserError

_MAIN = Path(__file__).resolve().with_name("remote_main.py")
_POLL_SECONDS = 0.5


class RemoteError(Exception):
    """The process died, or did not answer in time."""


class Remote:
    """Starts `python`, and makes `factory(*arguments)` there. `factory` is "module:name".

    That environment needs no ampsuite of its own. A `UserError` in a method is raised again here,
    and any other exception ends the process. With `quiet`, the child has no terminal, and the last
    line that it printed goes into the `RemoteError`.
    """

    def __init__(
        self,
        python: str | Path,
        factory: str,
        *arguments: object,
        variables: Mapping[str, str] = os.environ,
        folder: Path | None = None,
        quiet: bool = True,
    ) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        with theirs, contextlib.ExitStack() as resources:
            resources.enter_context(self._connection)
            self._log = resources.enter_context(tempfile.TemporaryFile())
            output = self._log if quiet else None
            self._child = resources.enter_context(
                started(
                    [python, _MAIN, str(theirs.fileno())],
                    variables,
                    output,
                    output,
                    source=subprocess.DEVNULL if quiet else None,
                    folder=folder,
                    pass_fds=[theirs.fileno()],
                )
            )
            self._resources = resources.pop_all()
        self.send(factory, *arguments)

    def call(self, method: str, *arguments: object, seconds: float | None = None) -> Any:
        self.send(method, *arguments)
        return self.receive(seconds)

    def send(self, method: str, *arguments: object) -> None:
        """Starts a call without waiting, so that several processes can work at once."""
        with contextlib.suppress(OSError):  # `receive` tells how it died
            self._connection.send_bytes(pickle.dumps((method, arguments), PROTOCOL))

    def receive(self, seconds: float | None = None) -> Any:
        """The result of the oldest call that is outstanding."""
        since = time.monotonic()
        # A dead child's own children may hold the socket open, so the process is watched too.
        while not self._connection.poll(min(seconds or _POLL_SECONDS, _POLL_SECONDS)):
            if self._child.poll() is not None and not self._connection.poll():
                raise self._death()
            if seconds is not None and time.monotonic() - since >= seconds:
                raise RemoteError(f"no answer in {seconds:g} s")
        try:
            result = pickle.loads(self._connection.recv_bytes())
        except (EOFError, OSError):
            raise self._death() from None
        if isinstance(result, UserError):
            raise result
        return result

    def close(self) -> None:
        """Kills the process, with all that it started."""
        self._resources.close()

    def _death(self) -> RemoteError:
        finished = Finished(self._child.wait(), "", end_of(self._log))
        said = f" after printing {finished.last_line[:200]!r}" if finished.last_line else ""
        return RemoteError(f"the process {finished.ending}{said}")
