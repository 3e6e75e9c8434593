"""The guard on every file that a command is asked to write.

A user's own file is never replaced, and an earlier run's output never speaks for this one.
"""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from ampsuite.common.files import write_atomically
from ampsuite.errors import UserError

_DESCRIPTORS = {Path("/dev"), Path("/dev/fd"), Path("/proc/self/fd")}
_HEAD_BYTES = 4096


@dataclass(frozen=True)
class OutputKind:
    name: str
    start: str  # a pattern for how such a file begins

    def is_in(self, file: Path) -> bool:
        """An empty file counts, since callers reserve a name by making one."""
        with file.open("rb") as opened:
            head = opened.read(_HEAD_BYTES).decode("utf-8-sig", "replace").strip()
        return not head or bool(re.match(self.start, head, re.DOTALL))


JSON = OutputKind(
    "the JSON of an audit or a diagnosis",
    r'\{\s*("safe":\s*\w+,\s*"recommendation"|"schema":\s*\d+,\s*"status":[^,]+,\s*"findings")',
)
HTML = OutputKind("the page of an audit", r"<!doctype html>.*in 16 bits · ampsuite</title>")
JUNIT = OutputKind("a JUnit report", r"(<\?xml[^>]*>\s*)?<testsuites?\b")


def claim_output(flag: str, path: Path | None, kind: OutputKind) -> Path | None:
    """Removes an earlier output, and gives the path to write, which holds in any directory.

    A command calls it before anything that can fail.
    """
    if path is None or _is_a_stream(path):
        return path
    if path.suffix == ".py":
        raise UserError(f"{flag} takes the file to write, and {path} is a script")
    file = Path(os.path.realpath(path))  # a link stays, and its target is written
    try:
        folder = next(filter(Path.exists, file.parents))
        if file.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
            raise UserError(f"{flag}: cannot write {path}")
        if file.exists() and not kind.is_in(file):
            raise UserError(f"{flag} would overwrite {path}, which is not {kind.name}")
        file.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(f"{flag}: cannot write {path}: {error.strerror}") from None
    return file


def claim_outputs(*outputs: tuple[str, Path | None, OutputKind]) -> list[Path | None]:
    """`claim_output` for each, so that one which is refused leaves none of the others stale."""
    files, refusals = [], []
    for output in outputs:
        try:
            files.append(claim_output(*output))
        except UserError as error:
            refusals.append(str(error))
    regular = [file for file in files if file and not _is_a_stream(file)]
    if len(set(regular)) < len(regular):
        refusals.append(f"{' and '.join(flag for flag, _, _ in outputs)} name the same file")
    if refusals:
        raise UserError("; ".join(refusals))
    return files


def write_output(flag: str, path: Path, text: str) -> None:
    try:
        if _is_a_stream(path):
            with path.open("a", encoding="utf-8") as stream:
                stream.write(text)
        else:
            write_atomically(path, text)
    except OSError as error:
        raise UserError(f"{flag}: cannot write {path}: {error.strerror}") from None


def _is_a_stream(path: Path) -> bool:
    """A pipe or a terminal, or a name such as /dev/stdout, which may lead to a log."""
    return path.parent in _DESCRIPTORS or (
        os.path.exists(path) and not (path.is_file() or path.is_dir())  # noqa: PTH110
    )
