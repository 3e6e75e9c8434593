"""The changes that a team has accepted, and the file that holds them."""

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ampsuite.compare.change import Change, Kind
from ampsuite.compare.pairing import Column
from ampsuite.errors import UserError
from ampsuite.files import write_atomically
from ampsuite.records import Environment
from ampsuite.records.decode import ShapeError, decode
from ampsuite.records.read import read_json
from ampsuite.records.timeline import hardware_of
from ampsuite.settings import load_settings

VERSION = 1


@dataclass(frozen=True)
class Accepted:
    id: str
    kind: Kind
    reason: str
    failure: str = ""
    torch: str | None = None  # the new side's release or channel; None: any
    hardware: str | None = None

    def applies_to(self, environment: Environment | None) -> bool:
        return (
            environment is not None
            and self.torch in (None, environment.channel or environment.release)
            and self.hardware in (None, environment.hardware, hardware_of(environment))
        )

    def covers(self, change: Change, environment: Environment | None) -> bool:
        same = (self.id, self.kind, self.failure) == (change.id, _kind(change), change.failure)
        return same and self.applies_to(environment)


def reason_for(change: Change, where: Environment | None, accepted: Sequence[Accepted]) -> str:
    return next((entry.reason for entry in accepted if entry.covers(change, where)), "")


def apply_accepted(
    columns: Sequence[Column], accepted: Sequence[Accepted]
) -> tuple[list[Column], list[Accepted]]:
    """The columns with each accepted change marked, and the entries that match no change."""
    marked = [
        replace(
            column,
            changes=[
                replace(change, accepted=reason_for(change, column.new, accepted))
                for change in column.changes
            ],
        )
        for column in columns
    ]
    found = [(c, column.new) for column in marked for c in column.changes if c.accepted]
    return marked, [e for e in accepted if not any(e.covers(*each) for each in found)]


def without_stale(accepted: Sequence[Accepted], columns: Sequence[Column]) -> list[Accepted]:
    """An entry goes only if a column that it applies to was compared in full."""
    _, stale = apply_accepted(columns, accepted)
    in_full = [column.new for column in columns if all(change.id for change in column.changes)]
    return [e for e in accepted if e not in stale or not any(map(e.applies_to, in_full))]


def accepted_by_team(flag: Path | None, *, may_be_new: bool = False) -> list[Accepted]:
    """From the file of `--accept`, or else the settings' one, which need not exist yet."""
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


def entry_for(change: Change, where: Environment, reason: str) -> Accepted:
    place = where.channel or where.release, hardware_of(where)
    return Accepted(change.id, _kind(change), reason, change.failure, *place)


def save_accepted(path: Path, entries: Sequence[Accepted]) -> None:
    data = {"version": VERSION, "accepted": list(map(dataclasses.asdict, entries))}
    try:
        write_atomically(path, json.dumps(data, indent=2, ensure_ascii=False) + "\n")
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None


def _kind(change: Change) -> Kind:
    """A failure that was accepted on its first night is the same one on its second."""
    return (
        change.kind if change.new in (None, "reproduced", "absent", "unsupported") else change.new
    )


def _entry(given: object) -> Accepted:
    entry = decode(Accepted, given)
    # A misspelt `torch` or `hardware` would otherwise widen the entry without a word.
    if isinstance(given, dict) and (unknown := given.keys() - vars(entry).keys()):
        raise ShapeError(f"unknown key {min(unknown)!r}")
    if not entry.reason.strip():
        raise ShapeError(f"{entry.id} has no reason")
    if not entry.id:
        raise ShapeError("it names no result; a column that did not report cannot be accepted")
    return entry
