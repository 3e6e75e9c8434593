"""A copy of this package and its cases, for other environments to import.

The folder around the original may hold the controller's own torch, and a link is not enough to
keep that out: pytest follows it, and puts the real folder on `sys.path`.
"""

import contextlib
import shutil
import tempfile
import time
from pathlib import Path

from ampsuite.common.paths import cases_root
from ampsuite.matrix.envs.fingerprint import PACKAGE, contents

_KEPT_SECONDS = 30 * 24 * 3600
_IGNORED = shutil.ignore_patterns("__pycache__")


def copy_into(folder: Path) -> None:
    shutil.copytree(PACKAGE, folder / "ampsuite", ignore=_IGNORED)
    if not (folder / "ampsuite/cases").exists():  # in a checkout they lie outside the package
        shutil.copytree(cases_root(), folder / "ampsuite/cases", ignore=_IGNORED)


def copy_package(copies: Path, scratch: Path) -> Path:
    """The folder to put on PYTHONPATH. It is made once for each state of the code."""
    folder = copies / contents(PACKAGE, cases_root())
    if not folder.exists():
        draft = Path(tempfile.mkdtemp(dir=scratch))
        copy_into(draft)
        copies.mkdir(exist_ok=True)
        with contextlib.suppress(OSError):  # another command has just made the same one
            draft.rename(folder)
    folder.touch()
    for other in copies.iterdir():
        with contextlib.suppress(OSError):
            if time.time() - other.stat().st_mtime > _KEPT_SECONDS:
                shutil.rmtree(other)
    return folder
