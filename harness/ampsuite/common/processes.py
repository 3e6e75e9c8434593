"""Runs a child so that no time limit, interruption or SIGKILL leaves anything running."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import psutil

from ampsuite.common.files import strip_colour

_KEPT_BYTES = 2**20  # of the end of each stream
# Its input ends only when its parent is gone, and it imports nothing until then.
_WATCHER = """
import sys
sys.stdin.read()
sys.path += sys.argv[2:]
from ampsuite.common.processes import kill_tree
kill_tree(int(sys.argv[1]))
"""


def status_name(status: int) -> str:
    """How a child ended, as a noun."""
    if status < 0:
        return f"signal {-status} ({signal.strsignal(-status)})"
    return f"exit status {status}"


def ending(status: int | None) -> str:
    """How a child ended, to follow its name in a sentence."""
    if status is None:
        return "ran past its time limit"
    return f"was killed by {status_name(status)}" if status < 0 else f"exited with status {status}"


@dataclass(frozen=True)
class Finished:
    status: int | None  # None: stopped at the time limit
    output: str
    errors: str

    @property
    def ending(self) -> str:
        return ending(self.status)

    @property
    def last_line(self) -> str:
        """The last line of its output that says something, which is usually the error."""
        lines = (self.errors.strip() or self.output.strip()).splitlines()
        # Not a frame, nor a banner such as pytest's "=== no tests ran ===".
        worded = (line for line in lines[::-1] if any(map(str.isalnum, line)) and line[0] != "=")
        return next(worded, "").strip(" \N{BOX DRAWINGS LIGHT VERTICAL}")[:500]


def run_child(
    command: Sequence[str | Path],
    variables: Mapping[str, str],
    *,
    folder: Path | None = None,
    seconds: float | None = None,
) -> Finished:
    # Files, not pipes: a grandchild that keeps a pipe open would hold up the reader.
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        with started(command, variables, output, errors, folder=folder) as child:
            try:
                status = child.wait(seconds)
            except subprocess.TimeoutExpired:
                status = None
        return Finished(status, end_of(output), end_of(errors))


@contextlib.contextmanager
def started(
    command: Sequence[str | Path],
    variables: Mapping[str, str],
    output: IO[bytes] | None,
    errors: IO[bytes] | None,
    *,
    source: int | None = subprocess.DEVNULL,
    folder: Path | None = None,
    pass_fds: Sequence[int] = (),
) -> Iterator["subprocess.Popen[bytes]"]:
    """A running child. It and all that it started are killed when the block ends."""
    child = subprocess.Popen(
        command,
        env=variables,
        cwd=folder,
        stdin=source,
        stdout=output,
        stderr=errors,
        pass_fds=pass_fds,
    )
    try:
        with dying_with_us(child.pid):
            yield child
    finally:
        if child.poll() is None:
            kill_tree(child.pid)
            child.wait()


@contextlib.contextmanager
def dying_with_us(pid: int) -> Iterator[None]:
    """If this process dies in the block, even of SIGKILL, so does that one with all it started."""
    places = [Path(__file__).parents[2], Path(psutil.__file__).parents[1]]
    with subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", _WATCHER, str(pid), *places],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # or a signal to the whole group would end it first
    ) as watcher:
        try:
            yield
        finally:
            watcher.kill()


@contextlib.contextmanager
def resumable() -> Iterator[None]:
    """Makes a cancelled job clean up as Ctrl-C does, and says how to go on."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        os.write(2, b"\nInterrupted. The same command, without --fresh, goes on from here.\n")
        raise SystemExit(130) from None
    finally:
        signal.signal(signal.SIGTERM, previous)


def kill_tree(pid: int) -> None:
    """Kills a process and all that it started. Given this process, kills only the latter."""
    with contextlib.suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        doomed = [] if pid == os.getpid() else [root]
        for process in doomed:
            process.suspend()  # or xdist would replace each worker as it dies
        for process in [*root.children(recursive=True), *doomed]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def end_of(file: IO[bytes]) -> str:
    """The last that a child wrote into a file."""
    file.seek(max(0, file.seek(0, os.SEEK_END) - _KEPT_BYTES))
    return strip_colour(file.read().decode(errors="replace"))
