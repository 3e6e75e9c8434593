"""Whether all that should have been checked was seen, and right. Every command asks it here."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from ampsuite.errors import UserError
from ampsuite.results.gate.accepted import (
    Accepted,
    apply_accepted,
    entry_for,
    reason_for,
    sized,
    unbounded,
)
from ampsuite.results.gate.changes import (
    HEADINGS,
    Change,
    EnvironmentDiff,
    as_change,
    between,
    changed_sweep_facts,
    missing,
    sweep_changes,
    unchecked,
    unexpected,
)
from ampsuite.results.history.problems import GPU_UNSUPPORTED, is_team_case, record_problem
from ampsuite.results.history.timeline import StoredRun, Timeline
from ampsuite.results.records.schema import Record


@functools.lru_cache(maxsize=256)  # the report holds each column to every other
def outstanding(column: Timeline) -> Sequence[Change]:
    """All that keeps a column from passing. A change without an id is about the whole column."""
    found = list(map(as_change, column.problems))
    found += [change for change in sweep_changes(None, column.sweeps) if change.finding]
    if column.results:
        found += [*unexpected(column.current), *lapses(column)]
        told = {change.id for change in found}
        found += [change for change in unchecked(column.current) if change.id not in told]
    return found


def lapses(column: Timeline) -> list[Change]:
    """What a column once showed and no longer does, however long ago that changed."""
    found = [*between(column.baseline, column.current), *changed_sweep_facts(column.sweeps)]
    gone = [result for name, result in column.lost.items() if name not in column.results]
    return [
        *(change for change in found if change.kind in ("unsupported", "moved")),
        *(missing(result, is_team_case(result.case, column.current)) for result in gone),
    ]


def outstanding_in(run: Record, accepted: Sequence[Accepted] = ()) -> list[Change]:
    """What is wrong with the results of one run. A skipped case may have an accepted reason."""
    return [
        change
        for change in outstanding(Timeline("", [StoredRun(run)]))
        if change.case or change.sweep
        if change.kind != "unchecked" or not reason_for(change, run.environment, accepted)
    ]


def exit_status(runs: Iterable[Record], accepted: Sequence[Accepted] = ()) -> int:
    """That of `run` and `matrix`: 2 if a run gave no full answer, 1 on a finding, and else 0."""
    runs = list(runs)
    if not runs or any(map(record_problem, runs)):
        return 2
    return int(any(outstanding_in(run, accepted) for run in runs))


Group = Literal["blocks", "better", "rest", "accepted"]

# Nothing was seen, so no choice of kinds can make it pass.
_UNANSWERED = ("unchecked", "incomplete", "environment")
_BETTER = ("vanished", "gone", "recovered", "faster", "supported")
_CHOICES = ("blocking", "findings", "stale", *HEADINGS)


def parse_fail_on(texts: Iterable[str]) -> frozenset[str] | None:
    names = [name for text in texts for name in text.replace(",", " ").split()]
    for name in names:
        if name not in _CHOICES:
            raise UserError(f"--fail-on does not know {name!r}; choose from {', '.join(_CHOICES)}")
    return frozenset(names) or None


def is_harmful(change: Change) -> bool:
    """Not if the cases know that it broke before too. A moved fact breaks nothing itself."""
    reworded = change.kind == "changed" and change.known
    retired = (change.old, change.new) == ("reproduced", "unsupported")
    if retired and not change.team and change.cause != GPU_UNSUPPORTED:
        return False
    return change.finding and change.kind not in ("vanished", "moved") and not reworded


@dataclass(frozen=True)
class Gate:
    diffs: Sequence[EnvironmentDiff]
    stale: Sequence[Accepted] = ()  # accepted changes that did not occur
    fail_on: frozenset[str] | None = None  # None: every finding
    unbounded: Sequence[Accepted] = ()  # entries that accept an error of any size

    @classmethod
    def of(
        cls,
        columns: Sequence[EnvironmentDiff],
        accepted: Sequence[Accepted],
        fail_on: frozenset[str] | None = None,
    ) -> "Gate":
        if not accepted:
            return cls(columns, fail_on=fail_on)
        return cls(*apply_accepted(columns, accepted), fail_on, unbounded(columns, accepted))

    def entries(self) -> Iterator[tuple[EnvironmentDiff, Change]]:
        return ((column, change) for column in self.diffs for change in column.changes)

    def fails(self, change: Change) -> bool:
        chosen = self.fail_on or {"findings"}
        never_ran = change.team and change.finding and change.new in (None, "error", "unsupported")
        return not change.accepted and (
            change.kind in chosen
            or never_ran
            or self._is_unanswered(change)
            or ("findings" in chosen and change.finding)
            or ("blocking" in chosen and is_harmful(change))
        )

    def _is_unanswered(self, change: Change) -> bool:
        if change.kind == "unusable":  # which is no fault, unless nothing else ran either
            compared = [column for column in self.diffs if column.new]
            return all(any(c.kind == "unusable" for c in each.changes) for each in compared)
        return change.kind in _UNANSWERED

    def group(self, change: Change) -> Group:
        if change.accepted:
            return "accepted"
        blocks = is_harmful(change) or self._is_unanswered(change)
        if self.fails(change) if self.fail_on else blocks:
            return "blocks"
        now_shows_a_failure = change.kind == "supported" and change.new == "reproduced"
        return "better" if change.kind in _BETTER and not now_shows_a_failure else "rest"

    def accepting(self, earlier: Sequence[Accepted], reason: str) -> list[Accepted]:
        """Every earlier entry, and one for each change that fails or has been accepted."""
        entries = [sized(entry, self.diffs) for entry in earlier]
        for column, change in self.entries():
            wanted = change.id and (change.accepted or self.fails(change))
            if wanted and column.new and not reason_for(change, column.new, entries):
                entries.append(entry_for(change, column, change.accepted or reason))
        return entries

    @property
    def findings(self) -> int:
        return sum(change.finding and not change.accepted for _, change in self.entries())

    @property
    def fails_as_stale(self) -> bool:
        return bool(self.stale) and "stale" in (self.fail_on or ())

    @property
    def passes(self) -> bool:
        return not self.fails_as_stale and not any(self.fails(c) for _, c in self.entries())

    @functools.cached_property
    def answer(self) -> Literal["yes", "no", "unknown"]:
        blocking = [change for _, change in self.entries() if self.group(change) == "blocks"]
        if not all(map(self._is_unanswered, blocking)):
            return "no"
        return "unknown" if blocking else "yes"
