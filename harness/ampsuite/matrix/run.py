"""The cells of a matrix: which are still to run, and the records of those that have."""

import contextlib
import dataclasses
import tempfile
import time
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ampsuite.envs import Environments, Prepared, Target, Unavailable
from ampsuite.envs.fingerprint import digest
from ampsuite.envs.journal import Journal
from ampsuite.errors import UserError
from ampsuite.matrix.cells import Cell, execute, failure_of
from ampsuite.matrix.summary import exit_status, tally
from ampsuite.records import Record, read_record, write_record
from ampsuite.releases import CHANNELS


@dataclass(frozen=True)
class Task:
    """A cell that is ready to run."""

    target: Target
    cell: Cell
    prepared: Prepared
    key: str  # the same after an interruption, unless the result could differ


class Matrix:
    """Records are written into `out` as they are made."""

    def __init__(
        self,
        environments: Environments,
        targets: Sequence[Target],
        cells: Sequence[Cell],
        out: Path,
        say: Callable[[str], None],
        *,
        circumstances: str,
        fresh: bool = False,
    ) -> None:
        self._environments, self._circumstances = environments, circumstances
        self._cells = {target: _on_channel(cells, target) for target in targets}
        self._done: dict[tuple[Target, Cell], list[Record]] = {}
        self.out, self.say = out, say
        self.journal = Journal(out / ".matrix", fresh=fresh)
        self.name = f"ampsuite-{digest(out.resolve(), circumstances, targets, cells)}"

    def tasks(self) -> Generator[Task, None, None]:
        """Each unfinished cell. A throw-away environment lasts until the next one is asked for."""
        self._environments.check_space([t for t in self._cells if not self._is_finished(t)])
        for number, (target, cells) in enumerate(self._cells.items(), 1):
            self.say(f"[{number}/{len(self._cells)}] {'torch ' * isinstance(target, str)}{target}")
            try:
                if pending := [cell for cell in cells if not self._resume(target, cell)]:
                    with self._environments.open(target) as prepared:
                        for cell in pending:
                            yield Task(target, cell, prepared, self._key(target, cell))
            except Unavailable as error:
                self.say(f"  error: {error}")
                for cell in (cell for cell in cells if (target, cell) not in self._done):
                    self._done[target, cell] = self._errors(target, cell, error)
                    self._save(self._done[target, cell])

    def settle(self, task: Task, folder: Path, failure: str) -> list[Record]:
        """Takes what the task left in `folder` as its result. `failure` is how it ended badly."""
        try:
            records = task.cell.gather(task.prepared, folder, failure)
        except Unavailable as error:
            records = self._errors(task.target, task.cell, error)
        names = self._save(records)
        if exit_status(records) != 2:  # a broken environment is worth another try
            self.journal.remember(task.key, names)
        self._done[task.target, task.cell] = records
        return records

    def rescue(self, task: Task, folder: Path) -> None:
        """Keeps what an interrupted task had judged. It will run again."""
        self._save(task.cell.written(task.prepared, folder))

    def finish(self) -> dict[Target, list[Record]]:
        self.journal.finish()
        return {
            target: [record for cell in cells for record in self._done[target, cell]]
            for target, cells in self._cells.items()
        }

    def _errors(self, target: Target, cell: Cell, error: Unavailable) -> list[Record]:
        return cell.errors(self._environments.version(target), str(error))

    def _save(self, records: list[Record]) -> list[str]:
        return [write_record(record, self.out).name for record in records]

    def _key(self, target: Target, cell: Cell) -> str:
        return digest(self._circumstances, self._environments.identity(target), cell)

    def _resume(self, target: Target, cell: Cell) -> bool:
        if records := self._recall(target, cell):
            self._done[target, cell] = records
            self.say(f"  finished before the interruption: {tally(records)}")
        return bool(records)

    def _recall(self, target: Target, cell: Cell) -> list[Record]:
        names = self.journal.recall(self._key(target, cell)) or []
        try:
            return [read_record(self.out / "runs" / name) for name in names]
        except UserError:  # deleted or damaged since
            return []

    def _is_finished(self, target: Target) -> bool:
        if isinstance(target, Path) or target in CHANNELS:
            return False  # finding out takes a process or a request, and may fail
        return all(self._recall(target, cell) for cell in self._cells[target])


def run_here(matrix: Matrix) -> None:
    """One cell after another, with one environment at a time."""
    with contextlib.closing(matrix.tasks()) as tasks:
        for task in tasks:
            matrix.say(f"  running the {'GPU profiles' if task.cell.profiles else 'cases'}")
            started = time.monotonic()
            with tempfile.TemporaryDirectory(prefix="ampsuite-") as name:
                folder = Path(name)
                command = task.cell.command(task.prepared, folder)
                try:
                    finished = execute(command, task.prepared.variables, folder)
                except KeyboardInterrupt:
                    matrix.rescue(task, folder)
                    raise
                records = matrix.settle(task, folder, failure_of(finished))
            matrix.say(f"  {tally(records)} ({time.monotonic() - started:.0f} s)")


def _on_channel(cells: Sequence[Cell], target: Target) -> list[Cell]:
    channel = str(target) if target in CHANNELS else None
    return [dataclasses.replace(cell, channel=channel) for cell in cells]
