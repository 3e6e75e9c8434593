"""Whether all that should have been checked was seen, and right. Every command asks it here.

What is expected of a column is each result that it has ever had, an answer from each of a team's
cases, a run that finished, and a sweep with no new finding. `compare` adds what the old side had.
"""

import functools
from collections.abc import Iterable, Sequence

from ampsuite.results.gate.accepted import Accepted, reason_for
from ampsuite.results.gate.change import Change, as_change
from ampsuite.results.gate.difference import between, missing, unchecked, unexpected
from ampsuite.results.gate.sweeps import sweep_changes, sweep_lapses
from ampsuite.results.history.problems import column_problem, is_team_case
from ampsuite.results.history.timeline import StoredRun, Timeline
from ampsuite.results.records.model import Record


@functools.lru_cache(maxsize=256)  # the report holds each column to every other
def outstanding(column: Timeline) -> Sequence[Change]:
    """All that keeps a column from passing. A change without an id is about the whole column."""
    found = list(map(as_change, column.problems))
    found += [change for change in sweep_changes(None, column.swept) if change.finding]
    if column.results:
        found += [*unexpected(column.current), *lapses(column)]
        told = {change.id for change in found}
        found += [change for change in unchecked(column.current) if change.id not in told]
    return found


def lapses(column: Timeline) -> list[Change]:
    """What a column once showed and no longer does, however long ago that changed."""
    found = [*between(column.baseline, column.current), *sweep_lapses(column.swept)]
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
    if not runs or any(map(column_problem, runs)):
        return 2
    return int(any(outstanding_in(run, accepted) for run in runs))
