"""What `ampsuite compare` says of every two releases and every two environments, as data.

The page only looks an answer up, so it cannot disagree with the command. The number of pairs grows
with the square of the environments. Most are emulated GPUs with identical results, and those share
their comparisons.
"""

import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from ampsuite.common.releases import release_name, release_order
from ampsuite.errors import UserError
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
from ampsuite.results.site.addresses import Links, anchor
from ampsuite.results.site.markup import clip, date
from ampsuite.results.site.wording import STATES, environment_title

_OF_THE_SWEEP = {"not-found": "not found", "present": "found"}


@dataclass(frozen=True)
class _Side:
    release: str
    hardware: str  # empty for all that the release ran on
    timelines: list[Timeline]

    @property
    def name(self) -> str:
        """As `ampsuite compare` takes it."""
        return f"{self.release}@{self.hardware}" if self.hardware else self.release


def release_labels(timelines: Sequence[Timeline]) -> list[str]:
    """Each release or channel, and each build where a release has several."""
    return sorted({name for t in timelines for name in (t.release, t.label)}, key=release_order)


class _Numbered:
    """A list that holds each item once, and makes it only when it is first asked for."""

    def __init__(self) -> None:
        self.items: list[object] = []
        self._numbers: dict[Hashable, int] = {}

    def number(self, key: Hashable, make: Callable[..., object], *arguments: object) -> int:
        if key not in self._numbers:
            self._numbers[key] = len(self.items)
            self.items.append(make(*arguments))
        return self._numbers[key]


class Comparisons:
    def __init__(
        self,
        timelines: Sequence[Timeline],
        unread: Sequence[Problem],
        accepted: Sequence[Accepted],
        links: Links,
        timings: PairedTimings,
    ) -> None:
        self._timelines, self._accepted, self._links = timelines, accepted, links
        self._timings, self._cases = timings, team_cases()
        self._unread = [problem_diff(problem) for problem in dict.fromkeys(unread)]
        kinds: dict[Hashable, int] = {}
        self._kind = {t: kinds.setdefault(self._content(t), len(kinds)) for t in timelines}
        self._diffs: dict[Hashable, EnvironmentDiff] = {}
        self._views, self._rows = _Numbered(), _Numbered()

    def data(self) -> dict[str, object]:
        labels = release_labels(self._timelines)
        releases = [_Side(name, "", self._of_release(name)) for name in labels]
        environments = [_Side(t.label, hardware_name(t), [t]) for t in self._timelines]
        return {
            "releases": _table(releases, self._view_of_releases),
            "environments": _table(environments, self._view_of_environments),
            "views": self._views.items,
            "rows": self._rows.items,
            "aliases": _aliases(labels),
            "states": {name: each.words for name, each in STATES.items()} | _OF_THE_SWEEP,
        }

    def _of_release(self, name: str) -> list[Timeline]:
        return [
            t
            for t in self._timelines
            if name in (t.release, t.label) or is_named(t.environment, name)
        ]

    def _content(self, timeline: Timeline) -> Hashable:
        applying = [entry for entry in self._accepted if entry.applies_to(timeline.environment)]
        return comparison_key(timeline), *applying

    def _key(self, old: Timeline, new: Timeline) -> Hashable:
        same = old.release == new.release, old.environment.release == new.environment.release
        return self._kind[old], self._kind[new], same, old.hardware == new.hardware

    def _diff(
        self, old: Timeline | None, new: Timeline, *, needs_old: bool = False
    ) -> EnvironmentDiff:
        if old is None:
            return compare_pair(old, new, needs_old=needs_old, timings=self._timings)
        key = self._key(old, new)
        if key not in self._diffs:
            self._diffs[key] = compare_pair(old, new, timings=self._timings)
        return diff_of(old, new, self._diffs[key].changes, self._diffs[key].speed)

    def _view_of_releases(self, old: _Side, new: _Side) -> int:
        earlier = relevant_timelines(old.timelines, new.timelines)
        diffs = compare_timelines(earlier, relevant_timelines(new.timelines, earlier), self._diff)
        return self._views.number((old.name, new.name), self._view, diffs, False)

    def _view_of_environments(self, old_side: _Side, new_side: _Side) -> int | None:
        (old,), (new,) = old_side.timelines, new_side.timelines
        if old.is_gpu_profile != new.is_gpu_profile:
            return None  # an emulated GPU runs so few cases that the others would be the answer
        if old.is_profile != new.is_profile and old.release != new.release:
            return None  # what the emulation changes would be mixed up with what torch changed
        key = self._key(old, new)
        return self._views.number(key, lambda: self._view([self._diff(old, new)], shared=True))

    def _view(self, diffs: list[EnvironmentDiff], shared: bool) -> object:
        """A view that several pairs share names none of them."""
        gate = Gate.of([*require_cases(diffs, self._cases), *self._unread], self._accepted)

        def parts(entries: list[tuple[EnvironmentDiff, Change]]) -> list[tuple[str, list[int]]]:
            rows: dict[str, list[int]] = {}
            for diff, change in entries:
                name = "" if shared and diff.new else diff.name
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
        }

    def _row_number(self, c: Change) -> int:
        key = c.id, c.old, c.new, c.accepted or c.detail, c.known, c.emulated
        return self._rows.number(key, self._row, c)

    def _row(self, change: Change) -> object:
        # A sweep that lacks a finding does not show that it works: the bug may have another id.
        names = {"absent": "not-found", "reproduced": "present"} if change.sweep else {}
        old, new = (each and names.get(each, each) for each in (change.old, change.new))
        link = one_line(self._links.title(change), 300), self._links.address(change)
        detail = one_line(change.accepted, 900) or clip(change.detail, 900)
        return one_line(change.id), old, new, *link, render.marks(change), detail


def _aliases(labels: Sequence[str]) -> dict[str, str]:
    """The short names that the command takes, such as "2.4" for 2.4.1."""
    aliases = {}
    for minor in {found[0] for label in labels if (found := re.match(r"\d+\.\d+", label))}:
        try:
            aliases[minor] = release_name(minor)
        except UserError:  # a record may be of a release that the command refuses
            continue
    return dict(sorted(aliases.items()))


def _table(sides: list[_Side], view_of: Callable[[_Side, _Side], int | None]) -> dict[str, object]:
    return {
        "sides": list(map(_described, sides)),
        "views": [[view_of(old, new) for new in sides] for old in sides],
    }


def _described(side: _Side) -> dict[str, str]:
    first = side.timelines[0]
    newest = max(side.timelines, key=lambda timeline: timeline.entries[-1].order)
    return {
        "name": side.name,
        "version": render.plain(first.environment.release),
        "title": environment_title(first) if side.hardware else f"torch {side.release}",
        "date": date(newest.latest),
        "address": f"runs.html#{anchor(first)}",
    }
