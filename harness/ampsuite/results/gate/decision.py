"""Where the gate decides. Every command's answer and exit status comes from here.

`Gate` judges the changes between two sides, for `compare`, the nightly and the site. `outstanding`
lists what is wrong with one environment by itself, and `exit_status` applies that to `run` and
`matrix`.
"""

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

Group = Literal["blocks", "better", "rest", "accepted"]

# Nothing was seen, so no choice of kinds can make these pass.
_UNANSWERED = ("unchecked", "incomplete", "environment")
_BETTER = ("vanished", "gone", "recovered", "faster", "supported")
_CHOICES = ("blocking", "findings", "stale", *HEADINGS)


@dataclass(frozen=True)
class Gate:
    """The answer to "is this move safe?", and whether the command fails.

    The two can differ. By default any finding fails, a fix included, while only what is harmful
    makes the answer No. With `fail_on`, the answer follows what fails.
    """

    diffs: Sequence[EnvironmentDiff]
    stale: Sequence[Accepted] = ()  # accepted changes that did not occur
    fail_on: frozenset[str] | None = None  # None: every finding
    unbounded: Sequence[Accepted] = ()  # entries that accept an error of any size

    @classmethod
    def of(
        cls,
        diffs: Sequence[EnvironmentDiff],
        accepted: Sequence[Accepted],
        fail_on: frozenset[str] | None = None,
    ) -> "Gate":
        """The gate for these diffs, once the accepted changes are marked."""
        if not accepted:
            return cls(diffs, fail_on=fail_on)
        return cls(*apply_accepted(diffs, accepted), fail_on, unbounded(diffs, accepted))

    def entries(self) -> Iterator[tuple[EnvironmentDiff, Change]]:
        return ((diff, change) for diff in self.diffs for change in diff.changes)

    def fails(self, change: Change) -> bool:
        """Whether the change makes the exit status 1.

        Whatever `fail_on` says, that includes what was not seen, and a team's case that did not
        run.
        """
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
            compared = [diff for diff in self.diffs if diff.new]
            return all(any(c.kind == "unusable" for c in each.changes) for each in compared)
        return change.kind in _UNANSWERED

    def group(self, change: Change) -> Group:
        """The section of the output that the change belongs to."""
        if change.accepted:
            return "accepted"
        blocks = is_harmful(change) or self._is_unanswered(change)
        if self.fails(change) if self.fail_on else blocks:
            return "blocks"
        now_shows_a_failure = change.kind == "supported" and change.new == "reproduced"
        return "better" if change.kind in _BETTER and not now_shows_a_failure else "rest"

    @functools.cached_property
    def grouped(self) -> list[tuple[EnvironmentDiff, Change, Group]]:
        """`entries`, each with its group."""
        return [(diff, change, self.group(change)) for diff, change in self.entries()]

    def accepting(self, earlier: Sequence[Accepted], reason: str) -> list[Accepted]:
        """Every earlier entry, and one for each change that fails or has been accepted."""
        entries = [sized(entry, self.diffs) for entry in earlier]
        for diff, change in self.entries():
            wanted = change.id and (change.accepted or self.fails(change))
            if wanted and diff.new and not reason_for(change, diff.new, entries):
                entries.append(entry_for(change, diff, change.accepted or reason))
        return entries

    @property
    def findings(self) -> int:
        return sum(change.finding and not change.accepted for _, change in self.entries())

    @property
    def fails_as_stale(self) -> bool:
        return bool(self.stale) and "stale" in (self.fail_on or ())

    @property
    def passes(self) -> bool:
        """Whether the exit status is 0."""
        return not self.fails_as_stale and not any(self.fails(c) for _, c in self.entries())

    @functools.cached_property
    def answer(self) -> Literal["yes", "no", "unknown"]:
        """It is "unknown" if all that blocks is something that was not seen."""
        blocking = [change for _, change, group in self.grouped if group == "blocks"]
        if not all(map(self._is_unanswered, blocking)):
            return "no"
        return "unknown" if blocking else "yes"


def is_harmful(change: Change) -> bool:
    """Whether a change would break something that works on the old side."""
    if not change.finding or change.kind in ("vanished", "moved"):
        return False
    if change.kind == "changed" and change.known:  # it failed before too, as its case records
        return False
    # A built-in case's known failure that can no longer be provoked, as when its API is removed.
    no_longer_fails = (change.old, change.new) == ("reproduced", "unsupported")
    return not no_longer_fails or change.team or change.cause == GPU_UNSUPPORTED


def parse_fail_on(texts: Iterable[str]) -> frozenset[str] | None:
    """The words of `--fail-on`, or None if there are none."""
    names = [name for text in texts for name in text.replace(",", " ").split()]
    for name in names:
        if name not in _CHOICES:
            raise UserError(f"--fail-on does not know {name!r}; choose from {', '.join(_CHOICES)}")
    return frozenset(names) or None


@functools.lru_cache(maxsize=256)  # the site compares each environment with every other
def outstanding(timeline: Timeline) -> Sequence[Change]:
    """All that keeps an environment from passing, whatever it is compared with.

    It needs a run that finished, each result that it has ever had, an answer from each of a team's
    cases, and a sweep with no new finding.
    """
    found = list(map(as_change, timeline.problems))
    found += [change for change in sweep_changes(None, timeline.sweeps) if change.finding]
    if timeline.results:
        found += [*unexpected(timeline.current), *_lost_or_changed(timeline)]
        reported = {change.id for change in found}
        found += [change for change in unchecked(timeline.current) if change.id not in reported]
    return found


def _lost_or_changed(timeline: Timeline) -> list[Change]:
    """Results that are now missing or skipped, and facts that have changed, however long ago."""
    found = [*between(timeline.baseline, timeline.current), *changed_sweep_facts(timeline.sweeps)]
    gone = [result for name, result in timeline.lost.items() if name not in timeline.results]
    return [
        *(change for change in found if change.kind in ("unsupported", "moved")),
        *(missing(result, is_team_case(result.case, timeline.current)) for result in gone),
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
    """For `run` and `matrix`: 2 if a run gave no full answer, 1 on a finding, and otherwise 0."""
    runs = list(runs)
    if not runs or any(map(record_problem, runs)):
        return 2
    return int(any(outstanding_in(run, accepted) for run in runs))
