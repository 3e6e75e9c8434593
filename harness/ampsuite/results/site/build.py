"""Read the records, render the pages, put them in place."""

from collections.abc import Callable, Sequence
from pathlib import Path

from filelock import FileLock

from ampsuite.errors import UserError
from ampsuite.results.gate.accepted import Accepted, accepted_by_team
from ampsuite.results.history.merge import History
from ampsuite.results.site.pages import render_site
from ampsuite.results.site.publish import publish
from ampsuite.results.table.export import FORMATS
from ampsuite.results.table.model import Table


def build_report(paths: Sequence[Path], out: Path, accept: Path | None = None) -> list[str]:
    """Writes `out`/index.html and its pages, and returns a line for each unreadable file.

    `accept` is a file of accepted changes, by default the one that the project's settings name.
    """
    _require_one_of(paths)
    return write_site(lambda: _read(paths, details=True), out, accepted_by_team(accept))


def export_table(paths: Sequence[Path], form: str) -> tuple[str, list[str]]:
    """The table in one of the export formats, and a line for each unreadable file."""
    _require_one_of(paths)
    history = _read(paths, details=False)
    complaints = _unreadable(history)
    return FORMATS[form](Table(history)), complaints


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
        with FileLock(out / ".report.lock"):
            history = read()
            complaints = _unreadable(history)
            publish(render_site(history, accepted), out)
    except OSError as error:
        raise UserError(f"cannot write the report into {out}: {error.strerror or error}") from None
    return complaints
