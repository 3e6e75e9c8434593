"""Keeps throw-away environments, and the cache that feeds them, within a limit."""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

from filelock import FileLock, Timeout

from ampsuite.errors import UserError
from ampsuite.matrix.envs.uv import Unavailable

GB = 10**9
LARGEST_INSTALL = 8 * GB  # CUDA builds take 3.4 to 7 GB
USUAL_INSTALL = 5 * GB
CPU_INSTALL = 2 * GB


def limit() -> int:
    setting = os.environ.get("AMPSUITE_DISK_LIMIT_GB") or "25"
    try:
        return int(float(setting) * GB)
    except (ValueError, OverflowError):
        raise UserError(f"AMPSUITE_DISK_LIMIT_GB is {setting!r}, which is not a number") from None


def free_bytes(folder: Path) -> int:
    return shutil.disk_usage(folder).free


def require_space(folder: Path, needed: int, advice: str = "") -> None:
    if (free := free_bytes(folder)) < needed:
        raise Unavailable(
            f"not enough free disk: about {needed / GB:.0f} GB is needed, and {folder} has "
            f"{free / GB:.1f} GB; {advice}--envs or AMPSUITE_HOME chooses another folder"
        )


def used_bytes(folder: Path) -> int:
    """A file counts once, however many hard links uv has made to it."""
    blocks = {}
    for parent, folders, files in os.walk(folder):
        for name in folders + files:
            with contextlib.suppress(FileNotFoundError):
                status = os.lstat(f"{parent}/{name}")
                blocks[status.st_ino] = status.st_blocks
    return 512 * sum(blocks.values())


class Scratch:
    """One command's own folder, with a uv cache that no one else uses and so may be emptied."""

    def __init__(self, parent: Path, limit: int) -> None:
        parent.mkdir(exist_ok=True)
        with FileLock(parent / "sweep.lock"):
            _remove_abandoned(parent)
            self.folder = Path(tempfile.mkdtemp(prefix="run-", dir=parent))
            self._lock = FileLock(self.folder / "in-use.lock", thread_local=False)
            self._lock.acquire()
        self.cache = self.folder / "uv-cache"
        self.limit = limit
        self.peak = 0

    def measure(self) -> int:
        used = used_bytes(self.folder)
        self.peak = max(self.peak, used)
        return used

    def make_room(self, needed: int) -> None:
        """Neighbouring releases share large CUDA wheels, so the cache stays while it fits."""
        if self.measure() + needed > self.limit or free_bytes(self.folder) < needed:
            shutil.rmtree(self.cache, ignore_errors=True)

    def close(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        self._lock.release()


def _remove_abandoned(parent: Path) -> None:
    """What a killed command left behind."""
    for lock in parent.glob("run-*/in-use.lock"):
        with contextlib.suppress(Timeout, FileNotFoundError), FileLock(lock, timeout=0):
            shutil.rmtree(lock.parent, ignore_errors=True)
