"""The nightly's history: a folder for each night, which holds a folder for each job."""

import itertools
import shutil
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from ampsuite.common.releases import CHANNELS
from ampsuite.results.gate.change import Column
from ampsuite.results.gate.pairing import closest, compare_pair, gap, paired, silent
from ampsuite.results.gate.slowdowns import speed_between
from ampsuite.results.history.merge import History, build_columns, with_a_gpu
from ampsuite.results.history.problems import GPU_UNSUPPORTED, Problem, run_problem, timing_problem
from ampsuite.results.history.timeline import StoredRun, Timeline
from ampsuite.results.records.read import open_records

NIGHTS_KEPT = 30
_JOB_PREFIX = "records-"


class Nights:
    def __init__(self, folder: Path, night: int, tonight: Path, jobs: Collection[str]) -> None:
        """Stores tonight's records and reads up to them. `jobs` should have reported."""
        self._folder, self._night = folder, night
        self.history = history = History(details=True)
        self._store(tonight)
        for number, each in self._numbered():
            history.read(each, number)
        reported = {self._job(entry) for entry in history.entries if entry.night == night}
        history.problems += [Problem("silent", "", f"job {j}") for j in jobs if j not in reported]
        self._readable = {entry.path for entry in history.entries}
        self._earlier = build_columns(entry for entry in history.entries if entry.night < night)
        self._just_retired: list[Timeline] = []
        self._leave_out_the_retired(jobs)

    def compare(self) -> list[Column]:
        """Each column as it stands, against its own past, and the newest against the one before."""
        columns = self.history.columns()
        # A job whose install failed has reported, though it could not name its GPU.
        broken = [each for c in filter(self._reported, columns) for each in with_a_gpu(c, columns)]
        found = [
            compare_pair(closest(column, self._earlier), column)
            if self._reported(column)
            else silent(column)
            for column in (*columns, *self._just_retired)
            if self._reported(column) or column not in broken
        ]
        return [*found, *self._slower(), *map(gap, self.history.gaps())]

    def expect_sweeps(self) -> None:
        """An earlier night's sweep must not stand in for one that was due tonight."""
        self.history.problems += [
            Problem("unswept", "it has not run tonight", column.name)
            for column in self.history.columns()
            if not column.is_profile and not column.problems and self._reported(column)
            if not column.latest.sweep and not column.unusable
        ]

    def expect_timings(self, references: Mapping[str, str]) -> list[str]:
        """Each job here was to be timed against the release of another job.

        Gives those for which that is no fault, as their runner cannot use that release.
        """
        tonight, excused = defaultdict(list), []
        for entry in self.history.entries:
            if entry.night == self._night:
                tonight[self._job(entry)].append(entry)
        for job, reference in references.items():
            if not any(entry.record.throughput for entry in tonight[job]):
                continue
            pairs = [entry for entry in tonight[job] if entry.record.comparison]
            problems = [run_problem(entry.record) for entry in tonight[reference]]
            if any(problem and problem.kind == GPU_UNSUPPORTED for problem in problems):
                self.history.entries = [e for e in self.history.entries if e not in pairs]
                excused.append(job)
            elif not pairs:
                self.history.problems.append(Problem("untimed", "it has not run", f"job {job}"))
        return excused

    def prune(self) -> None:
        """Drops the oldest nights, except for the runs that a column is still held to."""
        needed = {entry.path for column in self.history.columns() for entry in column.witnesses}
        folders = [folder for _, folder in self._numbered()]
        for folder in folders:
            for file in set(folder.rglob("*.json")) - needed:
                if folder in folders[:-NIGHTS_KEPT]:
                    file.unlink()
                elif file not in self._readable:  # told tonight, and not each night to come
                    file.replace(file.with_suffix(".unread"))
            if not any(folder.rglob("*.json")):
                shutil.rmtree(folder)

    def _slower(self) -> Iterator[Column]:
        """Confirmed slowdowns of the newest release and the channels. Older ones are history."""
        by_hardware, timings = defaultdict(list), self.history.timings()
        for column in self.history.columns():
            if column.results and self._reported(column):
                by_hardware[column.hardware].append(column)
        for columns in by_hardware.values():
            numbered = sum(column.release not in CHANNELS for column in columns)
            for old, new in itertools.pairwise(columns[max(numbered - 2, 0) :]):
                changes, speed, runs = speed_between(old, new, timings)
                if slower := [change for change in changes if change.kind == "slower"]:
                    yield paired(old, new, slower, speed, runs)

    def _store(self, tonight: Path) -> None:
        for file, _, _ in open_records(tonight, self.history.complain) if tonight.exists() else []:
            copy = self._folder / str(self._night) / file.relative_to(tonight)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, copy)

    def _numbered(self) -> list[tuple[int, Path]]:
        folders = [(int(f.name), f) for f in self._folder.glob("*") if f.name.isdecimal()]
        return sorted(each for each in folders if each[0] <= self._night)

    def _job(self, entry: StoredRun) -> str:
        """Empty in a history from before each job had its folder."""
        assert entry.path is not None
        folders = entry.path.relative_to(self._folder).parts[1:-1]
        return folders[0].removeprefix(_JOB_PREFIX) if folders else ""

    def _reported(self, column: Timeline) -> bool:
        return column.entries[-1].night == self._night

    def _leave_out_the_retired(self, jobs: Collection[str]) -> None:
        """A column is expected for as long as its job is, unless that has moved to a new build."""
        entries, columns = self.history.entries, self.history.columns()
        tonight = list(filter(self._reported, columns))
        last_night = max((e.night for e in entries if e.night < self._night), default=None)
        retired = {
            entry
            for entry in entries
            if entry.night < self._night
            and entry.record.comparison
            and timing_problem(entry.record)
        }
        for column in columns:
            last, replaced = column.entries[-1], closest(column, tonight)
            if column not in tonight and (replaced or self._job(last) not in jobs):
                retired.update(column.entries)
                if last.night == last_night and column.results and not replaced:
                    self._just_retired.append(column)
        self.history.entries = [entry for entry in entries if entry not in retired]
