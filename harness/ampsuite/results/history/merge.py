"""Reads records, and groups them into one timeline for each environment."""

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

_Key = tuple[str, str]  # the release or channel, and the hardware
T = TypeVar("T")


class History:
    """Every run that was read, and what was wrong with the input.

    Curves and notes are most of a record. They are kept only if `details` is set, and then only for
    an environment's last complete run and those since, so memory barely grows with the nights.
    """

    def __init__(self, records: Iterable[Record] = (), *, details: bool = False) -> None:
        self.entries: list[StoredRun] = []
        self.problems: list[Problem] = []  # those that belong to no one environment
        self._details = details
        self._detailed: dict[tuple[_Key, str], list[StoredRun]] = defaultdict(list)
        self._seen: set[object] = set()
        self._interned_values: dict[object, Any] = {}
        for record in records:
            self.add(StoredRun(record))

    def read(self, path: Path, night: int = 0) -> None:
        """Adds a record, or a folder of them. A later `night` wins, whatever the records' dates."""
        for file, record, digest in open_records(path, self.complain):
            shipped = SHIPPED_FOLDER in file.relative_to(path.parent).parts[:-1]
            identity = digest, record.environment.runner, shipped
            if identity not in self._seen:
                self._seen.add(identity)
                self.add(StoredRun(record, file, night, shipped))

    def complain(self, complaint: str) -> None:
        """Notes a file that could not be read. It keeps the gate from passing."""
        self.problems.append(Problem("unreadable", complaint, "an unreadable file"))

    def add(self, entry: StoredRun) -> None:
        """Adds one run, and drops the details that it makes obsolete."""
        self.entries.append(entry)
        record = entry.record
        texts = {name: self._interned(name, text) for name, text in record.cases.items()}
        figures = [replace(figure, step_seconds=[]) for figure in record.throughput]
        if sweep := record.sweep:
            facts = self._interned((_key(record), sweep.hardware, "facts"), sweep.facts)
            found = self._interned((_key(record), sweep.hardware, "findings"), sweep.findings)
            sweep = replace(sweep, facts=facts, findings=found)
        entry.record = replace(record, cases=texts, throughput=figures, sweep=sweep)
        runs = self._detailed[_key(record), _build(record)]
        runs.append(entry)
        runs.sort(key=lambda run: run.order)
        complete = [n for n, run in enumerate(runs) if is_complete(run.record)]
        for _ in range(max(complete, default=0) if self._details else len(runs)):
            self._drop_details(runs.pop(0))

    def _drop_details(self, entry: StoredRun) -> None:
        key = _key(entry.record)
        results = [
            self._interned((key, result.id), replace(result, curves={}, notes={}, seconds=0.0))
            for result in entry.record.results
        ]
        entry.record = replace(entry.record, results=results)

    def _interned(self, key: object, value: T) -> T:
        """The last value under this key if it is equal, so that what repeats each night is held
        once.
        """
        if self._interned_values.get(key) != value:
            self._interned_values[key] = value
        shared: T = self._interned_values[key]
        return shared

    def timelines(self) -> list[Timeline]:
        return build_timelines(self.entries)

    def timings(self) -> PairedTimings:
        return PairedTimings(self.entries)

    def comparisons(self) -> list[Record]:
        """The records of paired timings, newest first. Of repeats of one timing, only the last."""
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
        """A test of whether one of this history's records is older than its newest night."""
        night = max((entry.night for entry in self.entries), default=0)
        newest = max((started(e.record) for e in self.entries if not e.misdated), default=UNDATED)
        earlier = {
            id(entry.record)
            for entry in self.entries
            if (entry.night < night if night else newest - started(entry.record) > _NIGHT)
        }
        return lambda record: id(record) in earlier

    def general_problems(self) -> list[Problem]:
        """What is wrong and belongs to no one environment: unreadable files and failed timings."""
        timings = filter(None, map(timing_problem, self.comparisons()))
        return list(dict.fromkeys([*self.problems, *timings]))


def build_timelines(entries: Iterable[StoredRun]) -> list[Timeline]:
    """One for each environment: the CPU's, then GPUs', then profiles', oldest release first."""
    groups: dict[_Key, list[StoredRun]] = defaultdict(list)
    for entry in entries:
        if not entry.record.comparison:
            groups[_key(entry.record)].append(entry)
    timelines = [
        timeline
        for (name, _), runs in groups.items()
        for timeline in _split_by_build(name, _without_replaced_shipped(runs))
    ]
    kept = []
    for timeline in timelines:
        # A CUDA run that broke before it could name its GPU counts until a later one gets further.
        identified = with_identified_gpu(timeline, timelines)
        timeline.has_worked |= any(other.has_worked for other in identified)
        if not any(other.entries[-1].order > timeline.entries[-1].order for other in identified):
            kept.append(timeline)
    return sorted(
        kept,
        key=lambda t: (t.is_profile, t.environment.device != "cpu", t.hardware, *version_order(t)),
    )


def by_hardware(timelines: Iterable[Timeline]) -> dict[str, list[Timeline]]:
    """Groups them, and keeps their order."""
    groups = defaultdict(list)
    for timeline in timelines:
        groups[timeline.hardware].append(timeline)
    return dict(groups)


def version_order(timeline: Timeline) -> tuple[object, ...]:
    """A sort key: releases in order, then channels."""
    environment = timeline.environment
    return release_order(environment.release), environment.channel or "", timeline.label


def with_identified_gpu(timeline: Timeline, others: Iterable[Timeline]) -> list[Timeline]:
    """For a CUDA run that broke before it could name its GPU, the same release's runs that did."""
    if timeline.results or timeline.environment.hardware != "cuda":
        return []
    return [
        other
        for other in others
        if other.environment.gpu
        and (other.release, other.environment.device) == (timeline.release, "cuda")
        and timeline.environment.runner in (None, other.environment.runner)
    ]


def _key(record: Record) -> _Key:
    environment = record.environment
    return environment.release_or_channel, hardware_of(environment)


def _build(record: Record) -> str:
    """The full version, such as 2.4.1+cu121. A channel is one environment whatever its build."""
    return "" if record.environment.channel else record.environment.torch


def _without_replaced_shipped(runs: list[StoredRun]) -> list[StoredRun]:
    """A run shipped with ampsuite only fills in what the user's runs of that build left out."""
    own = [run for run in runs if not run.shipped]
    if any(is_complete(run.record) for run in own):
        return own
    builds = {_build(run.record) for run in own}
    return [run for run in runs if not own or _build(run.record) in builds]


def _split_by_build(name: str, runs: list[StoredRun]) -> Iterator[Timeline]:
    """A timeline for each build of one release.

    A failed install does not know its build, so its record joins all the builds that ran.
    """
    working = {_build(run.record) for run in runs if ran_something(run.record)}
    for build in sorted(working) or [name]:
        own = [run for run in runs if _build(run.record) not in working - {build}]
        yield Timeline(build if len(working) > 1 else name, own)
