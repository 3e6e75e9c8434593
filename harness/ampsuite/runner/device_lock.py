"""Keeps this user's timing runs from sharing a device."""

import contextlib
import getpass
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from ampsuite.errors import UserError


@contextlib.contextmanager
def alone_on(device: str) -> Iterator[None]:
    """Waits until no other ampsuite run is timing on `device`, and keeps the rest out meanwhile.

    The operating system drops the lock when its process dies, so none is ever left stale.
    """
    lock = FileLock(lock_path(device))
    try:
        try:
            lock.acquire(timeout=0)
        except Timeout:
            print(f"Waiting for another ampsuite run to finish timing on {device}", file=sys.stderr)
            lock.acquire()
    except OSError as error:
        raise UserError(
            f"cannot lock {lock.lock_file}: {error.strerror}; AMPSUITE_LOCK_DIR can move it"
        ) from None
    try:
        yield
    finally:
        lock.release()


def lock_path(device: str) -> Path:
    folder = os.environ.get("AMPSUITE_LOCK_DIR") or tempfile.gettempdir()
    user = os.getuid() if hasattr(os, "getuid") else getpass.getuser()
    name = "cuda:0" if device == "cuda" else device
    return Path(folder, re.sub(r"[^\w.-]", "_", f"ampsuite-{user}-{name}.lock"))
