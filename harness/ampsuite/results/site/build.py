"""Reads the records, and swaps the rendered site in for the last one.

Each file of a site begins with a comment that holds its own address. A later build therefore knows
its files without a manifest, and leaves every other file alone, even a renamed copy of a page.
"""

import contextlib
import gc
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from filelock import FileLock

from ampsuite.errors import UserError
from ampsuite.results.gate.accepted import Accepted, accepted_by_team
from ampsuite.results.history.merge import History
from ampsuite.results.site.addresses import CASE_FOLDER, CSV_ADDRESS, FINDING_FOLDER, TABLE_FOLDER
from ampsuite.results.site.pages import render_site
from ampsuite.results.table.export import CSV_HEADER, FORMATS
from ampsuite.results.table.model import Table


def build_report(paths: Sequence[Path], out: Path, accept: Path | None = None) -> list[str]:
    """Writes `out`/index.html and its pages, and returns a line for each unreadable file.

    `accept` is a file of accepted changes, by default the one that the project's settings name.
    """
    _require_one_of(paths)
    return write_site(lambda: _read(paths, details=True), out, accepted_by_team(accept))


def export_table(paths: Sequence[Path], output_format: str) -> tuple[str, list[str]]:
    """The table in one of the export formats, and a line for each unreadable file."""
    _require_one_of(paths)
    history = _read(paths, details=False)
    complaints = _unreadable(history)
    return FORMATS[output_format](Table(history)), complaints


def _require_one_of(paths: Sequence[Path]) -> None:
    if not any(path.exists() for path in paths):
        raise UserError(f"{', '.join(map(str, paths))}: no such file or folder")


def _read(paths: Sequence[Path], details: bool) -> History:
    history = History(details=details)
    for path in paths:
        history.read(path)
    return history


def _unreadable(history: History) -> list[str]:
    """Raises if nothing else was there."""
    complaints = [each.detail for each in history.problems if each.kind == "unreadable"]
    if not history.entries:
        raise UserError("\n".join(["no record could be read", *complaints]))
    return complaints


def write_site(read: Callable[[], History], out: Path, accepted: Sequence[Accepted]) -> list[str]:
    """`read` is called under the lock, so that the last build to finish has seen every record."""
    if out.exists() and not out.is_dir():
        raise UserError(f"{out}: not a folder, so the report cannot go there")
    try:
        out.mkdir(parents=True, exist_ok=True)
        with FileLock(out / ".report.lock"), _without_garbage_collection():
            history = read()
            complaints = _unreadable(history)
            _publish(render_site(history, accepted), out)
    except OSError as error:
        raise UserError(f"cannot write the report into {out}: {error.strerror or error}") from None
    return complaints


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """A build keeps millions of objects and makes few cycles. Scanning them takes a third of it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _publish(files: Iterable[tuple[str, str]], out: Path) -> None:
    """`files` are (address, text), in the order of swapping. The caller holds the lock."""
    work = out / ".report-draft"
    shutil.rmtree(work, ignore_errors=True)  # left by a build that was killed
    try:
        addresses = []
        for address, text in files:
            _refuse_to_overwrite(out, address)
            draft = work / "new" / address
            draft.parent.mkdir(parents=True, exist_ok=True)
            stamp = b"" if address == CSV_ADDRESS else _stamp(address) + b"\n"
            draft.write_bytes(stamp + text.encode(errors="replace"))
            addresses.append(address)
        _swap(addresses, work, out)
    finally:
        shutil.rmtree(work, ignore_errors=True)
    current = set(addresses)
    folders = (out / name for name in (CASE_FOLDER, FINDING_FOLDER, TABLE_FOLDER))
    for page in [page for folder in folders for page in folder.glob("*.html")]:
        address = page.relative_to(out).as_posix()
        if address not in current and _is_ours(out, address):
            page.unlink()


def _stamp(address: str) -> bytes:
    if address == CSV_ADDRESS:  # CSV has no comments, so its first columns stand for one
        return CSV_HEADER.partition(",samples_per_s")[0].encode()
    comment = "<!-- {} -->" if address.endswith(".html") else "/* {} */"
    return comment.format(f"Made by ampsuite report: {address}").encode(errors="replace")


def _is_ours(out: Path, address: str) -> bool:
    if not (out / address).is_file():
        return False
    with (out / address).open("rb") as file:
        return _stamp(address) in file.read(512)


def _refuse_to_overwrite(out: Path, address: str) -> None:
    path = out / address
    if (path.exists() or path.is_symlink()) and not _is_ours(out, address):
        raise UserError(f"{path}: not made by ampsuite report; move it, or choose another --out")


def _swap(addresses: list[str], work: Path, out: Path) -> None:
    swapped: list[tuple[Path, Path]] = []
    try:
        for number, address in enumerate(addresses):
            target, backup = out / address, work / str(number)
            target.parent.mkdir(exist_ok=True)
            if target.exists():
                shutil.copy2(target, backup)
            swapped.append((target, backup))
            (work / "new" / address).replace(target)
    except BaseException:
        for target, backup in swapped:
            if backup.exists():
                backup.replace(target)
            else:
                target.unlink(missing_ok=True)
        raise
