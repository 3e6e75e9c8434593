"""Runs every cell of a matrix, one environment at a time."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from ampsuite.envs.environments import Environments, Prepared, Target
from ampsuite.envs.fingerprint import circumstances, digest
from ampsuite.envs.journal import Journal
from ampsuite.envs.uv import Unavailable
from ampsuite.errors import UserError
from ampsuite.matrix.cells import Cell
from ampsuite.matrix.summary import exit_status, tally
from ampsuite.records import Record, read_record, write_record
from ampsuite.releases import CHANNELS


class Matrix:
    def __init__(
        self,
        environments: Environments,
        cells: Sequence[Cell],
        out: Path,
        say: Callable[[str], None],
        *,
        fresh: bool = False,
    ) -> None:
        self._environments, self._cells, self._out, self._say = environments, cells, out, say
        self._journal = Journal(out / ".matrix", fresh=fresh)
        self._circumstances = circumstances()

    def run(self, targets: Sequence[Target]) -> dict[Target, list[Record]]:
        """Writes the records into `out` as they are made, and returns them all."""
        self._environments.check_space([t for t in targets if not self._is_finished(t)])
        records = {}
        for number, target in enumerate(targets, 1):
            self._say(f"[{number}/{len(targets)}] {'torch ' * isinstance(target, str)}{target}")
            records[target] = self._run_target(target)
        self._journal.finish()
        return records

    def _run_target(self, target: Target) -> list[Record]:
        cells = self._cells_of(target)
        done: dict[Cell, list[Record]] = {}
        try:
            done = {cell: records for cell in cells if (records := self._recall(target, cell))}
            for records in done.values():
                self._say(f"  finished before the interruption: {tally(records)}")
            if pending := [cell for cell in cells if cell not in done]:
                with self._environments.open(target) as prepared:
                    for cell in pending:
                        done[cell] = self._run_cell(target, cell, prepared)
        except Unavailable as error:
            self._say(f"  error: {error}")
            for cell in (cell for cell in cells if cell not in done):
                done[cell] = cell.errors(self._environments.version(target), str(error))
                self._save(done[cell])
        return [record for cell in cells for record in done[cell]]

    def _run_cell(self, target: Target, cell: Cell, prepared: Prepared) -> list[Record]:
        self._say(f"  running the {'GPU profiles' if cell.profiles else 'cases'}")
        started = time.monotonic()
        try:
            records = cell.run(prepared)
        except Unavailable as error:
            records = cell.errors(self._environments.version(target), str(error))
        names = self._save(records)
        if exit_status(records) != 2:  # a broken environment is worth another try
            self._journal.remember(self._key(target, cell), names)
        self._say(f"  {tally(records)} ({time.monotonic() - started:.0f} s)")
        return records

    def _save(self, records: list[Record]) -> list[str]:
        return [write_record(record, self._out).name for record in records]

    def _cells_of(self, target: Target) -> list[Cell]:
        channel = str(target) if target in CHANNELS else None
        return [dataclasses.replace(cell, channel=channel) for cell in self._cells]

    def _key(self, target: Target, cell: Cell) -> str:
        return digest(self._circumstances, self._environments.identity(target), cell)

    def _recall(self, target: Target, cell: Cell) -> list[Record]:
        names = self._journal.recall(self._key(target, cell)) or []
        try:
            return [read_record(self._out / "runs" / name) for name in names]
        except UserError:  # deleted or damaged since
            return []

    def _is_finished(self, target: Target) -> bool:
        if isinstance(target, Path) or target in CHANNELS:
            return False  # finding out takes a process or a request, and may fail
        return all(self._recall(target, cell) for cell in self._cells)
