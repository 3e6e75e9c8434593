"""Works through a matrix: which cells and paired timings are still to run, and their records."""

import contextlib
import dataclasses
import itertools
import tempfile
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ampsuite.common.releases import CHANNELS, release_order
from ampsuite.errors import UserError
from ampsuite.matrix.cells import (
    Cell,
    Pair,
    Pairing,
    Reference,
    channel_names,
    execute,
    failure_of,
    timed_in,
)
from ampsuite.matrix.envs.environments import Environments, Prepared, Target
from ampsuite.matrix.envs.uv import Unavailable
from ampsuite.matrix.resume import Journal, digest
from ampsuite.matrix.summary import tally
from ampsuite.results.gate.decision import exit_status
from ampsuite.results.records.read import read_record
from ampsuite.results.records.schema import Environment, Record
from ampsuite.results.records.write import write_record


@dataclass(frozen=True)
class Task:
    """A cell or a pair that is ready to run."""

    target: Target
    cell: Cell | Pair
    prepared: Prepared
    key: str  # the same after an interruption, unless the result could differ


class Matrix:
    """Hands out tasks, and takes their results. `run_here` or `slurm.Cluster` runs them.

    Records are written into `out` as they are made, and the journal remembers them until the matrix
    has finished. `fingerprint` covers the code and the machine, so that old work is reused only if
    it would give the same result.
    """

    def __init__(
        self,
        environments: Environments,
        targets: Sequence[Target],
        cells: Sequence[Cell],
        out: Path,
        say: Callable[[str], None],
        *,
        fingerprint: str,
        fresh: bool = False,
        pairing: Pairing | None = None,
    ) -> None:
        self._environments, self._fingerprint = environments, fingerprint
        asked = [pairing.reference] if pairing and pairing.reference else []
        self._channels = channel_names(environments, list(dict.fromkeys([*targets, *asked])))
        self._cells = {
            target: [dataclasses.replace(cell, channel=self._channels[target]) for cell in cells]
            for target in targets
        }
        self._pairing = pairing if pairing and (pairing.reference or len(targets) > 1) else None
        self._candidates = (
            sorted(targets, key=self._preference, reverse=True) if self._pairing else []
        )
        # Where environments are discarded the reference goes first, to be installed only once.
        self._pairs_at_once = bool(self._pairing and environments.discard)
        self._order = self._candidates if self._pairs_at_once else targets
        self._done: dict[tuple[Target, Cell], list[Record]] = {}
        self._paired: dict[Target, dict[str, list[Record]]] = {target: {} for target in targets}
        self._open: dict[Target, tuple[Prepared | Unavailable, contextlib.ExitStack]] = {}
        self.out, self.say = out, say
        self.journal = Journal(out / ".matrix", fresh=fresh)
        self.name = f"ampsuite-{digest(out.resolve(), fingerprint, targets, cells)}"

    def tasks(self) -> Generator[Task, None, None]:
        """Each unfinished cell, with its environment built.

        A discarded environment lasts only until the next is built, unless it is a reference. So its
        pairs follow its cells at once, and each task must be completed before the next is taken.
        """
        unfinished = [target for target in self._order if not self._is_finished(target)]
        self._environments.check_space(unfinished, at_once=2 if self._pairing else 1)
        try:
            for number, target in enumerate(self._order, 1):
                name = f"torch {target}" if isinstance(target, str) else target
                self.say(f"[{number}/{len(self._order)}] {name}")
                yield from self._cell_tasks(target)
                if self._pairs_at_once:
                    yield from self._pair_tasks(target)
                if not (self._pairs_at_once and self._is_reference(target)):
                    self._close(target)
        finally:
            self._close(*self._open)

    def pairs(self) -> Generator[Task, None, None]:
        """The pairs that `tasks` left, for a caller that has completed all of those."""
        try:
            for target in [] if self._pairs_at_once else self._order:
                yield from self._pair_tasks(target)
        finally:
            self._close(*self._open)

    def complete(self, task: Task, folder: Path, failure: str) -> list[Record]:
        """Saves what the task left in `folder` as its result. `failure` is how it failed."""
        try:
            records = task.cell.gather(task.prepared, folder, failure)
        except Unavailable as error:
            records = self._errors(task.target, task.cell, error)
        names = self._save(records)
        if exit_status(records) != 2:  # a broken environment is worth another try
            self.journal.remember(task.key, names)
        if isinstance(task.cell, Pair):
            self._paired[task.target][task.key] = records
        else:
            self._done[task.target, task.cell] = records
        return records

    def rescue(self, task: Task, folder: Path) -> None:
        """Saves the partial records of an interrupted task, which will run again."""
        self._save(task.cell.written(task.prepared, folder))

    def finish(self) -> dict[Target, list[Record]]:
        """Each target's runs, and then its comparisons with the reference."""
        self.journal.finish()
        return {
            target: [
                *(record for cell in cells for record in self._done[target, cell]),
                *itertools.chain(*self._paired[target].values()),
            ]
            for target, cells in self._cells.items()
        }

    def _cell_tasks(self, target: Target) -> Iterator[Task]:
        cells = self._cells[target]
        try:
            for cell in cells:
                if records := self._resume(self._key(target, cell), cell):
                    self._done[target, cell] = records
            for cell in (cell for cell in cells if (target, cell) not in self._done):
                yield Task(target, cell, self._prepare(target), self._key(target, cell))
        except Unavailable as error:
            self.say(f"  error: {error}")
            for cell in (cell for cell in cells if (target, cell) not in self._done):
                self._done[target, cell] = self._errors(target, cell, error)
                self._save(self._done[target, cell])

    def _pair_tasks(self, target: Target) -> Iterator[Task]:
        for cell, run in self._timed_runs(target):
            assert self._pairing is not None
            reference = self._reference(cell, run)
            if reference.target == target:
                continue
            pair = Pair(cell, run, reference, self._pairing.cases)
            key = digest(self._key(target, cell), run.environment.hardware, pair.workloads)
            try:
                key = digest(key, self._environments.identity(reference.target))
                if records := self._resume(key, pair):
                    self._paired[target][key] = records
                    continue
                base, new = map(self._prepare, (reference.target, target))
            except Unavailable as error:
                self.say(f"  error: {error}")
                self._paired[target][key] = self._errors(target, pair, error)
                self._save(self._paired[target][key])
            else:
                base, new = map(self._environments.with_bytecode, (base, new))
                yield Task(target, dataclasses.replace(pair, base=base), new, key)

    def _timed_runs(self, target: Target) -> Iterator[tuple[Cell, Record]]:
        for cell in self._cells[target] if self._pairing else ():
            yield from ((cell, run) for run in self._done.get((target, cell), []) if run.throughput)

    def _reference(self, cell: Cell, run: Record) -> Reference:
        """The one asked for, or else the newest target that was timed on this run's hardware.

        The newest release may not install, or may have dropped the GPU.
        """
        asked = self._pairing.reference if self._pairing else None
        hardware = cell.gpu_type, run.environment.hardware
        for target in (each for each in self._candidates if asked in (None, each)):
            for its_cell, its_run in self._timed_runs(target):
                if (its_cell.gpu_type, its_run.environment.hardware) == hardware:
                    return Reference(target, its_run.environment, frozenset(timed_in(its_run)))
        assert asked
        version, device = self._environments.version(asked), run.environment.device
        return Reference(asked, Environment(version, device, channel=self._channels[asked]))

    def _is_reference(self, target: Target) -> bool:
        if self._pairing and self._pairing.reference:
            return target == self._pairing.reference
        return any(self._reference(*run).target == target for run in self._timed_runs(target))

    def _preference(self, target: Target) -> tuple[object, ...]:
        """Ranks candidates for the reference: the one asked for, the newest, a numbered release."""
        is_asked = self._pairing is not None and target == self._pairing.reference
        with contextlib.suppress(Unavailable):  # reported when its turn comes
            self._environments.identity(target)  # asks what a channel or an interpreter stands for
        version = self._environments.version(target).partition("+")[0]
        is_numbered = isinstance(target, str) and target not in CHANNELS
        return is_asked, version[0].isdigit(), release_order(version), is_numbered

    def _prepare(self, target: Target) -> Prepared:
        """Opens the target's environment once. A reference that failed is not installed again."""
        if target not in self._open:
            stack = contextlib.ExitStack()
            try:
                self._open[target] = stack.enter_context(self._environments.open(target)), stack
            except Unavailable as error:
                self._open[target] = error, stack
        prepared, _ = self._open[target]
        if isinstance(prepared, Unavailable):
            raise prepared
        return prepared

    def _close(self, *targets: Target) -> None:
        for target in self._open.keys() & targets:
            self._open.pop(target)[1].close()

    def _errors(self, target: Target, cell: Cell | Pair, error: Unavailable) -> list[Record]:
        return cell.errors(self._environments.version(target), str(error))

    def _save(self, records: list[Record]) -> list[str]:
        return [write_record(record, self.out).name for record in records]

    def _key(self, target: Target, cell: Cell) -> str:
        return digest(self._fingerprint, self._environments.identity(target), cell)

    def _resume(self, key: str, cell: Cell | Pair) -> list[Record]:
        """The records of a task that finished before an interruption, if there are any."""
        if records := self._recall(key):
            self.say(f"  {cell.subject} finished before the interruption: {tally(records)}")
        return records

    def _recall(self, key: str) -> list[Record]:
        names = self.journal.recall(key) or []
        try:
            return [read_record(self.out / "runs" / name) for name in names]
        except UserError:  # deleted or damaged since
            return []

    def _is_finished(self, target: Target) -> bool:
        if isinstance(target, Path) or target in CHANNELS:
            return False  # finding out takes a process or a request, and may fail
        return all(self._recall(self._key(target, cell)) for cell in self._cells[target])


def run_here(matrix: Matrix) -> None:
    """Runs the tasks one after another on this machine."""
    with contextlib.closing(matrix.tasks()) as cells, contextlib.closing(matrix.pairs()) as pairs:
        for task in itertools.chain(cells, pairs):
            matrix.say(f"  running {task.cell.subject}")
            started = time.monotonic()
            with tempfile.TemporaryDirectory(prefix="ampsuite-") as name:
                folder = Path(name)
                command = task.cell.command(task.prepared, folder)
                try:
                    finished = execute(command, task.prepared.variables, folder)
                except KeyboardInterrupt:
                    matrix.rescue(task, folder)
                    raise
                records = matrix.complete(task, folder, failure_of(finished))
            matrix.say(f"  {tally(records)} ({time.monotonic() - started:.0f} s)")
