"""The controller's handle on one worker process."""

import contextlib
import json
import os
import queue
import subprocess
import tempfile
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ampsuite.common.processes import Finished, end_of, started

_WORKER = Path(__file__).with_name("worker.py")


@dataclass(frozen=True)
class Side:
    name: str  # "base" or "new"
    python: Path
    variables: Mapping[str, str] = field(default_factory=lambda: dict(os.environ))
    packages: Mapping[str, str] = field(default_factory=dict)


class WorkerError(Exception):
    """A request raised, or its process died or hung."""


class Process:
    def __init__(self, side: Side, device: str, threads: int, timeout: float) -> None:
        self.side = side
        self._timeout = timeout
        limits = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(threads))
        with contextlib.ExitStack() as resources:
            self._log = resources.enter_context(tempfile.TemporaryFile())
            self._child = resources.enter_context(
                started(
                    [side.python, _WORKER, device, str(threads)],
                    {**side.variables, **limits, "AMPSUITE_DEVICE": device},
                    subprocess.PIPE,
                    self._log,
                    source=subprocess.PIPE,
                )
            )
            self._resources = resources.pop_all()
        self._replies: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()

    def ask(self, *request: object) -> dict[str, Any]:
        self.send(*request)
        return self.receive()

    def send(self, *request: object) -> None:
        assert self._child.stdin is not None
        with contextlib.suppress(OSError):  # `receive` tells how it died
            self._child.stdin.write(json.dumps(request).encode() + b"\n")
            self._child.stdin.flush()

    def receive(self) -> dict[str, Any]:
        try:
            line = self._replies.get(timeout=self._timeout)
        except queue.Empty:
            raise self._failure(f"no answer in {self._timeout:g} s") from None
        if not line:
            raise self._failure(self._cause_of_death())
        reply: dict[str, Any] = json.loads(line)
        if "error" in reply:
            raise self._failure(reply["error"])
        return reply

    def close(self) -> None:
        self._resources.close()
        assert self._child.stdin is not None
        with contextlib.suppress(OSError):
            self._child.stdin.close()

    def _listen(self) -> None:
        assert self._child.stdout is not None
        with self._child.stdout as lines:
            for line in lines:
                # Anything else was printed while the interpreter started.
                if line.startswith(b'{"') and line.rstrip().endswith(b"}"):
                    self._replies.put(line)
        self._replies.put(b"")

    def _failure(self, cause: str) -> WorkerError:
        return WorkerError(f"{self.side.name} side: {cause}")

    def _cause_of_death(self) -> str:
        finished = Finished(self._child.wait(), "", end_of(self._log))
        said = f" after printing {finished.last_line[:200]!r}" if finished.last_line else ""
        return f"the process {finished.ending}{said}"
