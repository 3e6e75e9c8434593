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

import psutil

from ampsuite.files import strip_colour

_WORKER = Path(__file__).with_name("worker.py")


@dataclass(frozen=True)
class Side:
    name: str  # "base" or "new"
    python: Path
    variables: Mapping[str, str] = field(default_factory=lambda: dict(os.environ))


class WorkerError(Exception):
    """A request raised, or its process died or hung."""


class NotTimed(WorkerError):
    """Nothing is broken, but this side cannot time the workload."""


class Process:
    def __init__(self, side: Side, device: str, threads: int, timeout: float) -> None:
        self.side = side
        self._timeout = timeout
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the process)
        limits = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(threads))
        self._child = subprocess.Popen(
            [side.python, _WORKER, device, str(threads)],
            env={**side.variables, **limits, "AMPSUITE_DEVICE": device},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
        )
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
        if "unmeasurable" in reply:
            raise NotTimed(f"not timed on the {self.side.name} side: {reply['error']}")
        if "error" in reply:
            raise self._failure(reply["error"])
        return reply

    def close(self) -> None:
        with contextlib.suppress(psutil.Error):
            for descendant in psutil.Process(self._child.pid).children(recursive=True):
                descendant.kill()
        self._child.kill()
        self._child.wait()
        assert self._child.stdin is not None
        with contextlib.suppress(OSError):
            self._child.stdin.close()
        self._log.close()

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
        status = self._child.wait()
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 2000))
        said = strip_colour(self._log.read().decode(errors="replace")).strip().splitlines()
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        return f"the process {how}" + (f" after printing {said[-1][:200]!r}" if said else "")
