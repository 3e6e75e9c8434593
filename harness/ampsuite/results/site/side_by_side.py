"""What `compare` says of every two releases and every two columns, as data for one page.

The page only looks an answer up. Columns that are alike in substance share their comparisons.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from ampsuite.common.releases import release_order
from ampsuite.results.formatting import one_line
from ampsuite.results.gate import render
from ampsuite.results.gate.accepted import Accepted
from ampsuite.results.gate.changes import Change, EnvironmentDiff
from ampsuite.results.gate.compare import (
    compare_pair,
    compare_timelines,
    comparison_key,
    diff_of,
    hardware_name,
    is_named,
    problem_diff,
    relevant_timelines,
    require_cases,
    team_cases,
)
from ampsuite.results.gate.decision import Gate
from ampsuite.results.history.paired_ratios import PairedTimings
from ampsuite.results.history.problems import Problem
from ampsuite.results.history.timeline import Timeline
from ampsuite.results.site.columns import anchor
from ampsuite.results.site.filters import date
from ampsuite.results.site.states import STATES

T = TypeVar("T")


@dataclass(frozen=True)
class Side:
    release: str
    hardware: str  # empty for all that the release ran on
    columns: list[Timeline]

    @property
    def name(self) -> str:
        """As `ampsuite compare` takes it."""
        return f"{self.release}@{self.hardware}" if self.hardware else self.release


def release_labels(columns: Sequence[Timeline]) -> list[str]:
    """Each release or channel, and each build where a release has several."""
    return sorted({name for c in columns for name in (c.release, c.label)}, key=release_order)


def _whole_release(name: str, columns: Sequence[Timeline]) -> Side:
    own = [c for c in columns if name in (c.release, c.label) or is_named(c.environment, name)]
    return Side(name, "", own)


class _Numbered(Generic[T]):
    """A list that holds each item once, and makes it only when it is first asked for."""

    def __init__(self) -> None:
        self.items: list[T] = []
        self._numbers: dict[Hashable, int] = {}

    def number(self, key: Hashable, make: Callable[..., T], *arguments: object) -> int:
        if key not in self._numbers:
            self._numbers[key] = len(self.items)
            self.items.append(make(*arguments))
        return self._numbers[key]


class SideBySide:
    def __init__(
        self,
        columns: Sequence[Timeline],
        unread: Sequence[Problem],
        accepted: Sequence[Accepted],
        address_of: Callable[[Change], str],
        timings: PairedTimings,
    ) -> None:
        self._timings, self._cases = timings, team_cases()
        self._columns, self._accepted, self._address_of = columns, accepted, address_of
        self._gaps = [problem_diff(problem) for problem in dict.fromkeys(unread)]
        kinds: dict[Hashable, int] = {}
        self._kind = {c: kinds.setdefault(self._substance(c), len(kinds)) for c in columns}
        self._known: dict[Hashable, EnvironmentDiff] = {}
        self._views: _Numbered[object] = _Numbered()
        self._rows: _Numbered[object] = _Numbered()

    def data(self) -> dict[str, object]:
        releases = [_whole_release(name, self._columns) for name in release_labels(self._columns)]
        columns = [Side(column.label, hardware_name(column), [column]) for column in self._columns]
        return {
            "releases": _table(releases, self._of_releases),
            "columns": _table(columns, self._of_columns),
            "views": self._views.items,
            "rows": self._rows.items,
            "states": {name: (each.glyph, each.short) for name, each in STATES.items()}
            | {"not-found": ("", "not found")},
        }

    def _substance(self, column: Timeline) -> Hashable:
        applying = [entry for entry in self._accepted if entry.applies_to(column.environment)]
        return comparison_key(column), *applying

    def _key(self, old: Timeline, new: Timeline) -> Hashable:
        same = old.release == new.release, old.environment.release == new.environment.release
        return self._kind[old], self._kind[new], same, old.hardware == new.hardware

    def _pair(
        self, old: Timeline | None, new: Timeline, *, needs_old: bool = False
    ) -> EnvironmentDiff:
        if old is None:
            return compare_pair(old, new, needs_old=needs_old, timings=self._timings)
        key = self._key(old, new)
        if key not in self._known:
            self._known[key] = compare_pair(old, new, timings=self._timings)
        return diff_of(old, new, self._known[key].changes, self._known[key].speed)

    def _of_releases(self, old: Side, new: Side) -> int:
        earlier = relevant_timelines(old.columns, new.columns)
        columns = compare_timelines(earlier, relevant_timelines(new.columns, earlier), self._pair)
        return self._views.number((old.name, new.name), self._view, columns, False)

    def _of_columns(self, old: Side, new: Side) -> int | None:
        pair = old.columns[0], new.columns[0]
        if pair[0].is_gpu_profile != pair[1].is_gpu_profile:
            return None  # a profile runs so few cases that all the others would be the answer
        if pair[0].is_profile != pair[1].is_profile and old.release != new.release:
            return None  # what the emulation changes would be mixed up with what torch changed
        return self._views.number(self._key(*pair), self._view_of_pair, *pair)

    def _view_of_pair(self, old: Timeline, new: Timeline) -> object:
        return self._view([self._pair(old, new)], shared=True)

    def _view(self, columns: list[EnvironmentDiff], shared: bool) -> object:
        """A view that several pairs share names none of them."""
        gate = Gate.of([*require_cases(columns, self._cases), *self._gaps], self._accepted)

        def parts(entries: list[tuple[EnvironmentDiff, Change]]) -> list[tuple[str, list[int]]]:
            rows: dict[str, list[int]] = {}
            for column, change in entries:
                name = "" if shared and column.new else column.name
                rows.setdefault(name, []).append(self._row_number(change))
            return list(rows.items())

        return {
            "verdict": gate.answer,
            "answer": render.answer(gate, ("{old}", "{new}") if shared else None),
            "groups": [
                (title, [(heading, parts(entries)) for heading, entries in sections])
                for title, sections in render.groups(gate)
            ],
            "stale": list(map(render.stale_line, gate.stale)),
            "tally": render.tally(gate),
        }

    def _row_number(self, c: Change) -> int:
        key = c.id, c.old, c.new, c.accepted or c.detail, c.known, c.emulated
        return self._rows.number(key, self._row, c)

    def _row(self, change: Change) -> object:
        said = one_line(change.accepted or change.detail, 900)
        name = one_line(change.id)
        # A sweep without a finding does not show that it works: its root may have another id.
        old, new = (
            "not-found" if change.sweep and each == "absent" else each
            for each in (change.old, change.new)
        )
        return name, self._address_of(change), old, new, render.marks(change), said


def _table(sides: list[Side], view_of: Callable[[Side, Side], int | None]) -> dict[str, object]:
    return {
        "sides": list(map(_described, sides)),
        "views": [[view_of(old, new) for new in sides] for old in sides],
    }


def _described(side: Side) -> dict[str, str]:
    first = side.columns[0]
    newest = max(side.columns, key=lambda column: column.entries[-1].order)
    return {
        "name": side.name,
        "version": render.plain(first.environment.release),
        "title": first.name if side.hardware else side.release,
        "date": date(newest.latest),
        "address": f"runs.html#{anchor(first)}",
    }
