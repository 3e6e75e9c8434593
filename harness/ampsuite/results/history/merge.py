"""The one place where records are merged. `compare`, the nightly and the report all read it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

from ampsuite.common.releases import release_order
from ampsuite.results.history.paired_ratios import PairedTimings
from ampsuite.results.history.problems import (
    UNDATED,
    Problem,
    is_complete,
    ran_something,
    started,
    timing_problem,
)
from ampsuite.results.history.timeline import StoredRun, Timeline, hardware_of
from ampsuite.results.records.read import open_records
from ampsuite.results.records.schema import Record

SHIPPED_FOLDER = "recorded"
# Shorter than a day, and longer than the hours between the starts of one night's jobs.
_NIGHT = timedelta(hours=12)

_Place = tuple[str, str]  # release or channel; hardware
T = TypeVar("T")


class History:
    """Columns and their runs, and what is wrong with the input.

    Curves and notes are most of a record. They are kept only if `details` is set, and then only
    for a column's last complete run and those since, so memory barely grows with the nights.
    """

    def __init__(self, records: Iterable[Record] = (), *, details: bool = False) -> None:
        self.entries: list[StoredRun] = []
        self.problems: list[Problem] = []  # those that belong to no column
        self._details = details
        self._detailed: dict[tuple[_Place, str], list[StoredRun]] = defaultdict(list)
        self._seen: set[object] = set()
        self._last: dict[object, Any] = {}
        for record in records:
            self.add(StoredRun(record))

    def read(self, path: Path, night: int = 0) -> None:
        """Adds a record, or a folder of them. A later night wins, whatever the records' dates."""
        for file, record, digest in open_records(path, self.complain):
            shipped = SHIPPED_FOLDER in file.relative_to(path.parent).parts[:-1]
            identity = digest, record.environment.runner, shipped
            if identity not in self._seen:
                self._seen.add(identity)
                self.add(StoredRun(record, file, night, shipped))

    def complain(self, complaint: str) -> None:
        self.problems.append(Problem("unreadable", complaint, "an unreadable file"))

    def add(self, entry: StoredRun) -> None:
        self.entries.append(entry)
        record = entry.record
        texts = {name: self._shared(name, text) for name, text in record.cases.items()}
        figures = [replace(figure, step_seconds=[]) for figure in record.throughput]
        if sweep := record.sweep:
            facts = self._shared((_place(record), sweep.hardware, "facts"), sweep.facts)
            found = self._shared((_place(record), sweep.hardware, "findings"), sweep.findings)
            sweep = replace(sweep, facts=facts, findings=found)
        entry.record = replace(record, cases=texts, throughput=figures, sweep=sweep)
        runs = self._detailed[_place(record), _build(record)]
        runs.append(entry)
        runs.sort(key=lambda run: run.order)
        complete = [n for n, run in enumerate(runs) if is_complete(run.record)]
        for _ in range(max(complete, default=0) if self._details else len(runs)):
            self._drop_details(runs.pop(0))

    def _drop_details(self, entry: StoredRun) -> None:
        place = _place(entry.record)
        results = [
            self._shared((place, result.id), replace(result, curves={}, notes={}, seconds=0.0))
            for result in entry.record.results
        ]
        entry.record = replace(entry.record, results=results)

    def _shared(self, key: object, value: T) -> T:
        """Most things are the same as the night before, and are then held once."""
        if self._last.get(key) != value:
            self._last[key] = value
        shared: T = self._last[key]
        return shared

    def timelines(self) -> list[Timeline]:
        return build_timelines(self.entries)

    def timings(self) -> PairedTimings:
        return PairedTimings(self.entries)

    def comparisons(self) -> list[Record]:
        """The records of `ampsuite ab`, newest first. Of those that repeat another, the last."""
        latest = {}
        for entry in sorted(self.entries, key=lambda entry: entry.order):
            if paired := entry.record.comparison:
                new = entry.record.environment
                versions = tuple(side.channel or side.torch for side in (paired.base, new))
                machine = hardware_of(new), None if new.gpu else (new.cpu, new.cpu_id)
                latest[versions, machine, frozenset(r.workload for r in paired.ratios)] = entry
        ordered = sorted(latest.values(), key=lambda entry: entry.order, reverse=True)
        return [entry.record for entry in ordered]

    def is_earlier(self) -> Callable[[Record], bool]:
        """A test of whether one of these records is older than the newest night."""
        night = max((entry.night for entry in self.entries), default=0)
        newest = max((started(e.record) for e in self.entries if not e.misdated), default=UNDATED)
        earlier = {
            id(entry.record)
            for entry in self.entries
            if (entry.night < night if night else newest - started(entry.record) > _NIGHT)
        }
        return lambda record: id(record) in earlier

    def general_problems(self) -> list[Problem]:
        """All that is wrong and belongs to no column."""
        timings = filter(None, map(timing_problem, self.comparisons()))
        return list(dict.fromkeys([*self.problems, *timings]))


def build_timelines(entries: Iterable[StoredRun]) -> list[Timeline]:
    """Grouped by hardware (CPU, GPUs, profiles), oldest release first."""
    places: dict[_Place, list[StoredRun]] = defaultdict(list)
    for entry in entries:
        if not entry.record.comparison:
            places[_place(entry.record)].append(entry)
    columns = [
        column for (name, _), runs in places.items() for column in _of_place(name, _own_first(runs))
    ]
    for column in columns:
        column.has_worked |= any(o.has_worked for o in with_identified_gpu(column, columns))
    return sorted(
        (
            column
            for column in columns
            if not any(
                other.entries[-1].order > column.entries[-1].order
                for other in with_identified_gpu(column, columns)
            )
        ),
        key=lambda c: (c.is_profile, c.environment.device != "cpu", c.hardware, *version_order(c)),
    )


def version_order(column: Timeline) -> tuple[object, ...]:
    environment = column.environment
    return release_order(environment.release), environment.channel or "", column.label


def with_identified_gpu(column: Timeline, others: Iterable[Timeline]) -> list[Timeline]:
    """If the column is a CUDA run that broke before it could name its GPU: those that did."""
    if column.results or column.environment.hardware != "cuda":
        return []
    return [
        other
        for other in others
        if other.environment.gpu
        and (other.release, other.environment.device) == (column.release, "cuda")
        and column.environment.runner in (None, other.environment.runner)
    ]


def _place(record: Record) -> _Place:
    environment = record.environment
    return environment.channel or environment.release, hardware_of(environment)


def _build(record: Record) -> str:
    return "" if record.environment.channel else record.environment.torch


def _own_first(runs: list[StoredRun]) -> list[StoredRun]:
    """A shipped run only fills in what the user's own runs of the same build left out."""
    own = [run for run in runs if not run.shipped]
    if any(is_complete(run.record) for run in own):
        return own
    builds = {_build(run.record) for run in own}
    return [run for run in runs if not own or _build(run.record) in builds]


def _of_place(name: str, runs: list[StoredRun]) -> Iterator[Timeline]:
    """A failed install does not know its build, so its record joins the builds that ran."""
    working = {_build(run.record) for run in runs if ran_something(run.record)}
    for build in sorted(working) or [name]:
        own = [run for run in runs if _build(run.record) not in working - {build}]
        yield Timeline(build if len(working) > 1 else name, own)
