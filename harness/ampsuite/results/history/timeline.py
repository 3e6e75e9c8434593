"""One environment's runs in order, and the results that they add up to."""

import functools
from collections import defaultdict
from dataclasses import dataclass, replace
from datetime import datetime, timedelta, timezone
from pathlib import Path

from ampsuite.results.history.problems import (
    UNDATED,
    Problem,
    is_complete,
    is_gpu_profile,
    is_profile,
    is_superseded,
    ran_something,
    run_problem,
    started,
)
from ampsuite.results.history.sweeps import SweepHistory, sweep_history
from ampsuite.results.records.schema import ENVIRONMENT, Environment, Record, Result

_CLOCK_SKEW = timedelta(minutes=1)


@dataclass(eq=False)
class StoredRun:
    """A record, and where it came from."""

    record: Record
    path: Path | None = None
    night: int = 0
    shipped: bool = False  # it came with ampsuite, and was not made by the user

    @property
    def rank(self) -> tuple[bool, int]:
        """What orders runs without trusting a clock: shipped ones first, then by night."""
        return not self.shipped, self.night

    @functools.cached_property
    def misdated(self) -> bool:
        """Whether it is undated, or dated in the future."""
        return not UNDATED < started(self.record) <= datetime.now(timezone.utc) + _CLOCK_SKEW

    @functools.cached_property
    def order(self) -> tuple[object, ...]:
        """A sort key. Where the dates cannot say which run is later, the failing one is."""
        failing = not all(result.ok for result in self.record.results)
        doubt = (1 if failing else -1) if self.misdated else 0
        return self.rank, doubt, started(self.record), failing


def hardware_of(environment: Environment) -> str:
    """The hardware's name with the runner's label, which tells two machines with one GPU apart."""
    label = environment.runner
    return f"{environment.hardware} [{label}]" if label else environment.hardware


def same_machine(a: Environment, b: Environment) -> bool:
    """Whether timings from the two are comparable.

    Virtual machines give different processors one name, so a CPU is also identified by its model
    number and its native precisions.
    """
    if hardware_of(a) != hardware_of(b):
        return False
    ids = {a.cpu_id, b.cpu_id} - {None}  # an unknown id matches any
    return a.device != "cpu" or ((a.cpu, a.cpu_native) == (b.cpu, b.cpu_native) and len(ids) < 2)


class Timeline:
    """The state of one environment after all its runs.

    A result is current until a later run gives another. So a narrowed or interrupted run changes
    only the results that it has, and cannot hide a failure that it did not rerun.
    """

    def __init__(self, label: str, entries: list[StoredRun]) -> None:
        self.label = label  # the release or channel; the build, where the release has several
        self.entries = sorted(entries, key=lambda entry: entry.order)
        self.latest = self.entries[-1].record
        self.results: dict[str, Result] = {}
        # The last answers of results that have since gone missing or turned unsupported.
        self.lost: dict[str, Result] = {}
        self._source: dict[str, StoredRun] = {}  # of each result
        self._lost_source: dict[str, StoredRun] = {}
        self._first_facts: dict[str, tuple[dict[str, str], StoredRun]] = {}
        self._ran = [entry for entry in self.entries if ran_something(entry.record)]
        for entry in self._ran:
            self._apply(entry)
        self.environment = (self._ran or self.entries)[-1].record.environment
        self.release = self.environment.release_or_channel
        self.hardware = hardware_of(self.environment)
        self.is_profile = is_profile(self.environment)
        self.is_gpu_profile = is_gpu_profile(self.environment)
        self.name = f"{label} on {self.hardware}"
        # Whether a case has ever run here. A run that was shipped with the suite ran elsewhere.
        self.has_worked = any(entry.shipped == self.is_shipped for entry in self._ran)

    @property
    def is_shipped(self) -> bool:
        """Whether only ampsuite's own records have this environment."""
        return self.entries[-1].shipped

    def _apply(self, entry: StoredRun) -> None:
        """Updates the current results with the next run."""
        run = entry.record
        # If one run holds an id twice, the result that is not ok must not be hidden.
        given = {r.id: r for r in run.results} | {r.id: r for r in run.results if not r.ok}
        given.pop(ENVIRONMENT, None)
        for name, result in (self.results | self.lost).items():
            if name not in given and is_superseded(result, run):
                self.results.pop(name, None)
                self.lost.pop(name, None)
                self._source.pop(name, None)
        if not run.partial:
            for name in sorted(self.results.keys() - given - {*run.too_slow}):
                # It is missing only if this run's selection would have included it.
                if run.selection in ("", self._source[name].record.selection):
                    self._lose(name)
                    del self.results[name], self._source[name]
        for name, result in given.items():
            if result.verdict != "unsupported":
                self.lost.pop(name, None)
            elif name in self.results:
                self._lose(name)
            if result.facts:
                self._first_facts.setdefault(name, (result.facts, entry))
            self.results[name], self._source[name] = result, entry

    def _lose(self, name: str) -> None:
        """Remembers a result's last answer, before it goes missing or is skipped."""
        if self.results[name].verdict != "unsupported":
            self.lost[name], self._lost_source[name] = self.results[name], self._source[name]

    @functools.cached_property
    def before(self) -> "Timeline | None":
        """The timeline before its latest run, if a case had run by then."""
        earlier = self.entries[:-1]
        return Timeline(self.label, earlier) if self._ran and self._ran[0] in earlier else None

    @functools.cached_property
    def by_case(self) -> dict[str, list[Result]]:
        found = defaultdict(list)
        for result in self.results.values():
            found[result.case].append(result)
        return dict(found)

    @functools.cached_property
    def sweeps(self) -> SweepHistory | None:
        return sweep_history([entry.record for entry in self.entries])

    def run_of(self, result: Result) -> Record:
        return self._source[result.id].record

    def source_of(self, name: str) -> Record:
        """The run that a result or a sweep's finding comes from, or else the latest run."""
        if self.sweeps and name in self.sweeps.findings:
            return self.sweeps.findings[name].source
        return self._source[name].record if name in self._source else self.latest

    @functools.cached_property
    def current_runs(self) -> list[StoredRun]:
        """The runs that the current results come from, oldest first."""
        sources = set(self._source.values())
        return [entry for entry in self.entries if entry in sources]

    @functools.cached_property
    def needed_runs(self) -> set[StoredRun]:
        """The runs without which the timeline would read differently. Pruning keeps these."""
        first_facts = {
            entry
            for name, (facts, entry) in self._first_facts.items()
            if name in self.results and self.results[name].facts != facts
        }
        lost = {self._lost_source[name] for name in self.lost}
        sweep_ids = set(map(id, self.sweeps.needed_runs if self.sweeps else []))
        sweeps = {entry for entry in self.entries if id(entry.record) in sweep_ids}
        return {*self._recent, *self.current_runs, *first_facts, *lost, *sweeps}

    @functools.cached_property
    def current(self) -> Record:
        """The current results as one record. It is partial or narrowed only if all runs were."""
        runs = [entry.record for entry in self._ran]
        if not runs:
            return self.latest
        finished = [run.selection for run in runs if not run.partial]
        return replace(
            runs[-1],
            results=list(self.results.values()),
            throughput=next((run.throughput for run in reversed(runs) if run.throughput), []),
            cases={name: text for run in runs for name, text in run.cases.items()},
            partial=not finished,
            selection="" if "" in finished else "; ".join(dict.fromkeys(finished)),
            too_slow=sorted({name for run in runs for name in run.too_slow} - self.results.keys()),
        )

    @functools.cached_property
    def last_known(self) -> Record:
        """`current`, with the last answer of each result that is now missing or skipped."""
        return replace(self.current, results=list((self.results | self.lost).values()))

    @functools.cached_property
    def baseline(self) -> Record:
        """`last_known`, with each result's facts as first seen. Later nights compare with this."""
        results = [
            replace(r, facts=self._first_facts[r.id][0]) if r.id in self._first_facts else r
            for r in self.last_known.results
        ]
        return replace(self.current, results=results)

    @functools.cached_property
    def _recent(self) -> list[StoredRun]:
        """The last complete run, and those since."""
        if self.unusable:
            return self.entries[-1:]
        complete = [n for n, entry in enumerate(self.entries) if is_complete(entry.record)]
        return self.entries[max(complete, default=0) :]

    @functools.cached_property
    def unusable(self) -> str:
        """Why this release cannot use this GPU, if it never could. That is no fault of the run."""
        problem = run_problem(self.latest)
        is_so = problem and problem.kind == "gpu-unsupported" and not self.has_worked
        return str(problem) if is_so else ""

    @functools.cached_property
    def problems(self) -> list[Problem]:
        """The problems that no later run has resolved."""
        if self.unusable:
            return []
        unresolved: dict[str | None, Problem] = {}  # by the selection to rerun; None: any
        for run in (entry.record for entry in self._recent):
            if ran_something(run):
                unresolved.pop(None, None)
                unresolved.pop(run.selection, None)
            if problem := run_problem(run):
                any_run_resolves = problem.kind in ("environment", "gpu-unsupported", "nothing-ran")
                unresolved[None if any_run_resolves else run.selection] = problem
        # A wrong date matters only where dates decide the order: among runs of the same rank.
        ranks = [entry.rank for entry in self.entries]
        misdated = [
            Problem("misdated", entry.path.name if entry.path else entry.record.started)
            for entry in self.entries
            if entry.misdated and entry.rank >= self._recent[0].rank and ranks.count(entry.rank) > 1
        ]
        unswept = self.sweeps.problems if self.sweeps else []
        return list(dict.fromkeys([*unresolved.values(), *misdated, *unswept]))
