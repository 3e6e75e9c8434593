"""The nightly's history: a folder for each night, which holds a folder for each job."""

import shutil
from collections.abc import Collection
from pathlib import Path

from ampsuite.compare import Column
from ampsuite.compare.pairing import closest, compare_pair, gap, silent
from ampsuite.records.history import History, build_columns
from ampsuite.records.problems import Problem, timing_problem
from ampsuite.records.read import open_records
from ampsuite.records.timeline import StoredRun, Timeline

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
        """Each column as it stands, against its own past."""
        found = [
            compare_pair(closest(column, self._earlier), column)
            if self._reported(column)
            else silent(column)
            for column in (*self.history.columns(), *self._just_retired)
        ]
        return [*found, *map(gap, self.history.gaps())]

    def expect_sweeps(self) -> None:
        """An earlier night's sweep must not stand in for one that was due tonight."""
        self.history.problems += [
            Problem("unswept", "it has not run tonight", column.name)
            for column in self.history.columns()
            if not column.is_profile and not column.problems and self._reported(column)
            if not column.latest.sweep
        ]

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
