"""The changes that a team has reviewed and accepted, and the file that holds them.

An entry is narrow on purpose. It names the result, the kind of change, the failure's signature and
its size, so that another or a larger failure of the same result blocks again.
"""

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ampsuite.common.files import write_atomically
from ampsuite.common.settings import load_settings
from ampsuite.errors import UserError
from ampsuite.results.gate.changes import Change, EnvironmentDiff, Kind
from ampsuite.results.gate.signatures import has_grown
from ampsuite.results.history.timeline import hardware_of
from ampsuite.results.records.decode import ShapeError, decode
from ampsuite.results.records.read import read_json
from ampsuite.results.records.schema import Environment
from ampsuite.results.records.upgrade import upgrade_text

VERSION = 1
_SAME_SLOWDOWN = 1.2  # timing the same pair again can move a ratio by this much


@dataclass(frozen=True)
class Accepted:
    """One entry of the file. docs/compare.md describes its keys."""

    id: str
    kind: Kind
    reason: str
    failure: str = ""
    torch: str | None = None  # the new side's release or channel; None: any
    hardware: str | None = None
    size: list[float] = field(default_factory=list, hash=False)  # as it was reviewed; empty: any
    old_torch: str | None = None  # the release that it was compared with

    def applies_to(self, environment: Environment | None) -> bool:
        return (
            environment is not None
            and self.torch in (None, _release_of(environment))
            and self.hardware in (None, environment.hardware, hardware_of(environment))
        )

    def covers(self, change: Change, environment: Environment | None) -> bool:
        """Whether this entry accepts the change, which was seen in that environment."""
        return (
            (self.id, self.kind) == (change.id, _kind(change))
            # The entry was reworded as it was read. A team's result from this very run was not.
            and self.failure in (change.failure, upgrade_text(change.failure))
            and self.applies_to(environment)
            and not self._is_outgrown(change)
        )

    def _is_outgrown(self, change: Change) -> bool:
        if not (self.size and change.size):
            return False
        if change.kind == "slower":
            return change.size[0] > _SAME_SLOWDOWN * self.size[0]
        return has_grown(self.size, change.size)

    def is_due_in(self, diff: EnvironmentDiff) -> bool:
        """Whether the entry was written for this move. One file serves many pairs of releases."""
        return self.applies_to(diff.new) and self.old_torch in (None, _release_of(diff.old))


def reason_for(change: Change, where: Environment | None, accepted: Sequence[Accepted]) -> str:
    """Why the change is accepted in that environment, or "" if it is not."""
    return next((entry.reason for entry in accepted if entry.covers(change, where)), "")


def apply_accepted(
    diffs: Sequence[EnvironmentDiff], accepted: Sequence[Accepted]
) -> tuple[list[EnvironmentDiff], list[Accepted]]:
    """The diffs with each accepted change marked, and the stale entries, which matched nothing."""
    marked = [
        replace(
            diff,
            changes=[
                replace(change, accepted=reason_for(change, diff.new, accepted))
                for change in diff.changes
            ],
        )
        for diff in diffs
    ]
    found = [(c, diff.new) for diff in marked for c in diff.changes if c.accepted]
    due = [entry for entry in accepted if any(map(entry.is_due_in, diffs))]
    return marked, [e for e in due if not any(e.covers(*each) for each in found)]


def unbounded(diffs: Sequence[EnvironmentDiff], accepted: Sequence[Accepted]) -> list[Accepted]:
    """The entries without a size that accept a change with one, however large it has become."""
    return [entry for entry in accepted if sized(entry, diffs) != entry]


def sized(entry: Accepted, diffs: Sequence[EnvironmentDiff]) -> Accepted:
    """If the entry has no size, it takes that of the change which it accepts now."""
    sizes = (c.size for diff in diffs for c in diff.changes if entry.covers(c, diff.new))
    return entry if entry.size else replace(entry, size=list(max(sizes, default=())))


def accepted_by_team(flag: Path | None, *, may_be_new: bool = False) -> list[Accepted]:
    """The entries in the file of `--accept`, or else in the settings' file.

    The settings' file may be missing or empty. So may the flag's, if `may_be_new` is set.
    """
    path = flag or load_settings().accept
    is_new = path is None or not path.exists() or not path.stat().st_size
    return read_accepted(path) if path and (not is_new or (flag and not may_be_new)) else []


def read_accepted(path: Path) -> list[Accepted]:
    data = read_json(path)
    if not isinstance(data, dict) or not isinstance(data.get("accepted"), list):
        raise UserError(f"{path}: not a file of accepted changes, as --write-accepted makes")
    if (version := data.get("version")) != VERSION:
        raise UserError(f"{path}: its version is {version!r}, and this ampsuite reads {VERSION}")
    entries = []
    for number, given in enumerate(data["accepted"], 1):
        try:
            entries.append(_entry(given))
        except ShapeError as error:
            raise UserError(f"{path}: entry {number}: {error}") from None
    return entries


def entry_for(change: Change, diff: EnvironmentDiff, reason: str) -> Accepted:
    assert diff.new is not None
    what = change.id, _kind(change), reason, change.failure
    where = _release_of(diff.new), hardware_of(diff.new)
    return Accepted(*what, *where, list(change.size), _release_of(diff.old))


def save_accepted(path: Path, entries: Sequence[Accepted]) -> None:
    written = [
        {key: value for key, value in dataclasses.asdict(entry).items() if value}
        for entry in entries
    ]
    data = {"version": VERSION, "accepted": written}
    try:
        write_atomically(path, json.dumps(data, indent=2, ensure_ascii=False) + "\n")
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None


def _release_of(environment: Environment | None) -> str | None:
    return environment.release_or_channel if environment else None


def _kind(change: Change) -> Kind:
    """The kind that an entry stores: for a failure, its verdict.

    So one that was accepted on its first night, as `regressed`, is still accepted on its second,
    when the change is `still-failing`.
    """
    if change.new == "unsupported" and change.kind == "unchecked":
        return "unsupported"
    return (
        change.kind if change.new in (None, "reproduced", "absent", "unsupported") else change.new
    )


def _entry(given: object) -> Accepted:
    """Validates and upgrades one entry of a file."""
    entry = decode(Accepted, given)
    # A misspelt `torch` or `hardware` would otherwise widen the entry without a word.
    if isinstance(given, dict) and (unknown := given.keys() - vars(entry).keys()):
        raise ShapeError(f"unknown key {min(unknown)!r}")
    if not entry.reason.strip():
        raise ShapeError(f"{entry.id} has no reason")
    if not entry.id:
        raise ShapeError(
            "it names no result; an environment that did not report cannot be accepted"
        )
    return replace(entry, failure=upgrade_text(entry.failure))
