"""Short digests that say whether earlier work can be used again."""

import hashlib
import json
import os
import platform
from collections.abc import Sequence
from pathlib import Path

import ampsuite
from ampsuite.locate import cases_root

PACKAGE = Path(ampsuite.__file__).resolve().parent


def digest(*parts: object) -> str:
    text = json.dumps(parts, sort_keys=True, default=repr)
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def contents(*roots: Path) -> str:
    """Of the Python files below these folders."""
    code = hashlib.sha256()
    for root in roots:
        for file in sorted(root.rglob("[!.]*.py")):
            code.update(bytes(file.relative_to(root)) + b"\0" + file.read_bytes())
    return code.hexdigest()[:12]


def circumstances(own: Sequence[Path] = (), *, on_this_machine: bool = True) -> str:
    """What shapes a result, options and torch aside: the code, the machine and its cards."""
    machine = [platform.node(), os.environ.get("CUDA_VISIBLE_DEVICES")] if on_this_machine else []
    return digest(contents(PACKAGE, cases_root(), *own), machine, os.environ.get("PYTEST_ADDOPTS"))
