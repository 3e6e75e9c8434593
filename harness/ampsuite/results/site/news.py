"""What changed since each column's last run, and between neighbouring releases."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from ampsuite.results.gate.changes import HEADINGS, Change, changes, differences, sweep_changes
from ampsuite.results.history.merge import version_order
from ampsuite.results.history.problems import started
from ampsuite.results.history.timeline import Timeline
from ampsuite.results.records.schema import Record, Result
from ampsuite.results.site.columns import by_hardware, describe
from ampsuite.results.site.states import STATES

Step = tuple[Timeline, Timeline, Change]  # old, new

# Kind of change -> the state that colours it, and its words. Other kinds are not news here.
_BETWEEN_RELEASES = {
    "regressed": ("reproduced", "now fails"),
    "vanished": ("absent", "no longer fails"),
    "changed": ("reproduced", "fails differently"),
    "fix-broken": ("fix-broken", "fix stops working"),
    "moved": ("unsupported", "moved by torch"),
    "unsupported": ("unsupported", "no longer runs"),
    "recovered": ("absent", "as expected again"),
}
_BETWEEN_RUNS = {
    **_BETWEEN_RELEASES,
    "error": ("error", "now crashes"),
    "missing": ("unsupported", "missing"),
    "supported": ("unsupported", "now runs"),
    "added": ("unsupported", "new"),
    "gone": ("absent", "gone"),
}


@dataclass
class Item:
    """One kind of change to one case."""

    first: Change
    state: str
    words: str
    ids: set[str] = field(default_factory=set)
    columns: set[Timeline] = field(default_factory=set)
    emulated: bool = False
    where: str = ""

    @property
    def run(self) -> Record:
        return max((column.latest for column in self.columns), key=started)


@dataclass(frozen=True)
class ReleaseStep:
    old: str
    new: str
    items: list[Item]
    arrived: int  # findings of the sweep
    left: int


def since_last_run(columns: list[Timeline]) -> list[Item]:
    found = [
        (column, change)
        for column in columns
        if column.before
        for change in changes(column.before.last_known, column.latest)
    ]
    items = _group(found, _BETWEEN_RUNS)
    for item in items:
        item.where = describe(item.columns, columns)
    return items


def left_behind(columns: list[Timeline], is_earlier: Callable[[Record], bool]) -> str:
    """The columns that sat out the latest night, in words."""
    return describe({column for column in columns if is_earlier(column.latest)}, columns)


def along_releases(columns: list[Timeline]) -> list[Step]:
    """What `compare` finds from each release to the next, on each kind of hardware."""
    return [
        step
        for group in by_hardware(columns).values()
        for step in _along(group)
        if step[2].kind in _BETWEEN_RELEASES and step[2].id
    ]


def between_releases(columns: list[Timeline], along: list[Step]) -> list[ReleaseStep]:
    """Newest first."""
    only_cpu = {column.hardware for column in columns if not column.is_profile} == {"cpu"}
    steps: dict[tuple[str, str], list[tuple[Timeline, Change]]] = defaultdict(list)
    for old, new, change in (*along, *_sweeps_along(columns)):
        steps[old.label, new.label].append((new, change))
    found = []
    for (old_label, new_label), pairs in sorted(
        steps.items(), key=lambda step: version_order(step[1][0][0]), reverse=True
    ):
        items = _group([pair for pair in pairs if not pair[1].sweep], _BETWEEN_RELEASES)
        for item in items:
            names = sorted({column.hardware for column in item.columns})
            item.where = "" if names == ["cpu"] and only_cpu else ", ".join(names)
        arrived = len({c.id for _, c in pairs if c.sweep and c.old == "absent"})
        left = len({c.id for _, c in pairs if c.kind == "gone"})
        found.append(ReleaseStep(old_label, new_label, items, arrived, left))
    return found


def _sweeps_along(columns: list[Timeline]) -> Iterator[Step]:
    """The findings that one side has and the other was seen to lack."""
    for group in by_hardware([column for column in columns if column.sweeps]).values():
        for old, new in itertools.pairwise(group):
            for change in sweep_changes(old.sweeps, new.sweeps):
                if "absent" in (change.old, change.new):
                    yield old, new, change


def _along(columns: list[Timeline]) -> Iterator[Step]:
    """Compares each result with the nearest older release that has an answer for it.

    So a release that crashed, or ran only some cases, widens a step and does not hide it.
    """
    answered: dict[str, Timeline] = {}
    for previous, column in zip([None, *columns], columns, strict=False):
        shares: dict[Timeline, list[Result]] = defaultdict(list)
        for result in column.results.values():
            old = answered.get(result.id)
            has_answer = result.verdict not in ("unsupported", "error")
            if old and (has_answer or old is previous):
                shares[old].append(result)
            if has_answer:
                answered[result.id] = column
        for old, results in shares.items():
            before = replace(old.current, results=[old.results[r.id] for r in results])
            for change in differences(before, replace(column.current, results=results)):
                yield old, column, change


def _group(found: list[tuple[Timeline, Change]], wording: dict[str, tuple[str, str]]) -> list[Item]:
    items: dict[tuple[str, str, str], Item] = {}
    for column, change in found:
        if change.kind not in wording or not change.id:
            continue
        state, words = wording[change.kind]
        if change.new == change.kind != "unsupported":  # the cases did not expect it
            state, words = change.kind, f"{words}, unexpectedly"
        item = items.setdefault(
            (change.kind, state, change.case or change.id), Item(change, state, words)
        )
        item.ids.add(change.id)
        item.columns.add(column)
        item.emulated |= change.emulated
    order = list(HEADINGS)
    return sorted(
        items.values(),
        key=lambda i: (not STATES[i.state].unexpected, order.index(i.first.kind), i.first.case),
    )
