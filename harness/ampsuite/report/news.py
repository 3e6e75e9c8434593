"""What changed since each column's last run, and between neighbouring releases."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import timedelta

from ampsuite.compare import HEADINGS, Change, changes
from ampsuite.compare.difference import differences
from ampsuite.records import Result
from ampsuite.records.history import version_order
from ampsuite.records.problems import started
from ampsuite.records.timeline import Timeline
from ampsuite.report.columns import by_hardware, describe
from ampsuite.report.states import STATES

# Shorter than a day, since one night's jobs start hours apart.
_NIGHT = timedelta(hours=18)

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


@dataclass(frozen=True)
class ReleaseStep:
    old: str
    new: str
    items: list[Item]


def since_last_run(columns: list[Timeline]) -> list[Item]:
    found = [
        (column, change)
        for column in columns
        if column.before
        for change in changes(column.before.answers, column.latest)
    ]
    items = _group(found, _BETWEEN_RUNS)
    for item in items:
        item.where = describe(item.columns, columns)
    return items


def left_behind(columns: list[Timeline]) -> str:
    """The columns that sat out the latest night, in words."""
    times = {column: started(column.latest) for column in columns}
    newest = max(times.values(), default=None)
    return describe({c for c, time in times.items() if newest and newest - time > _NIGHT}, columns)


def between_releases(columns: list[Timeline]) -> list[ReleaseStep]:
    """Newest first."""
    only_cpu = {column.hardware for column in columns if not column.is_profile} == {"cpu"}
    steps: dict[tuple[str, str], list[tuple[Timeline, Change]]] = defaultdict(list)
    for group in by_hardware(columns).values():
        for old, new, change in _along(group):
            steps[old.label, new.label].append((new, change))
    found = []
    for (old_label, new_label), pairs in sorted(
        steps.items(), key=lambda step: version_order(step[1][0][0]), reverse=True
    ):
        items = _group(pairs, _BETWEEN_RELEASES)
        for item in items:
            names = sorted({column.hardware for column in item.columns})
            item.where = "" if names == ["cpu"] and only_cpu else ", ".join(names)
        if items:
            found.append(ReleaseStep(old_label, new_label, items))
    return found


def _along(columns: list[Timeline]) -> Iterator[tuple[Timeline, Timeline, Change]]:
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
