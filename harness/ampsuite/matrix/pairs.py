"""The matrix's paired timing: one environment against the reference, on one kind of hardware.

Separate runs on a shared machine cannot be compared, so each environment is timed again, taking
turns with the reference. Any two environments then compare through their ratios to it.
"""

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ampsuite.matrix.cells import Cell
from ampsuite.matrix.envs.environments import OWN_VARIABLES, Prepared, Target
from ampsuite.results.records.model import Comparison, Environment, Ratio, Record, now
from ampsuite.results.records.read import read_record


@dataclass(frozen=True)
class Pairing:
    """What the command asks for."""

    cases: Sequence[Path] = ()  # a team's folders of cases, and single files
    reference: Target | None = None  # None: the newest target that was timed on that hardware


@dataclass(frozen=True)
class Reference:
    target: Target
    environment: Environment  # as far as it is known before the pair runs
    workloads: frozenset[str] | None = None  # those that its own run timed; None if it had none


@dataclass(frozen=True)
class Pair:
    """Stands where a `Cell` does, so that it is run, sent to Slurm and resumed like one."""

    cell: Cell  # whose run it follows
    run: Record  # says what the selection held, and what this torch can time
    reference: Reference
    cases: Sequence[Path]
    base: Prepared | None = None  # the reference's environment, once that is open

    @property
    def card(self) -> str | None:
        return self.cell.card

    @property
    def subject(self) -> str:
        own = self.cell.channel or self.run.environment.release
        return f"the paired timing of {own} against {self.reference.target}"

    @property
    def workloads(self) -> list[str]:
        return timed_in(self.run)

    def command(self, prepared: Prepared, out: Path) -> list[str]:
        assert self.base is not None
        gpu = self.run.environment.gpu
        request = {
            "python": str(self.base.python),
            "variables": {name: self.base.variables.get(name) for name in OWN_VARIABLES},
            "gpu": gpu.name if gpu else None,
            "workloads": [name for name in self.workloads if self._is_shared(name)],
            "cases": list(map(str, self.cases)),
            "out": str(out),
        }
        return [str(prepared.python), "-m", "ampsuite.matrix.ab.pair", json.dumps(request)]

    def gather(self, prepared: Prepared, out: Path, failure: str) -> list[Record]:
        records = self.written(prepared, out)
        if failure or not records:
            return self.errors(self.run.environment.torch, failure or "the timing wrote no record")
        return records

    def written(self, prepared: Prepared, out: Path) -> list[Record]:
        return [self._labelled(read_record(file)) for file in out.glob("runs/*.json")]

    def errors(self, torch: str, message: str) -> list[Record]:
        ratios = [Ratio(name, "error", message=message) for name in self.workloads]
        comparison = Comparison(self.reference.environment, ratios)
        return [Record(self.run.environment, [], started=now(), comparison=comparison)]

    def _is_shared(self, workload: str) -> bool:
        return self.reference.workloads is None or workload in self.reference.workloads

    def _labelled(self, record: Record) -> Record:
        """With what only the controller knows, so that each side joins its own run's record."""
        assert record.comparison is not None and self.base is not None
        own = self.run.environment
        base = dataclasses.replace(
            record.comparison.base,
            channel=self.reference.environment.channel,
            runner=own.runner,
            packages=self.base.packages,
        )
        new = dataclasses.replace(
            record.environment, channel=own.channel, runner=own.runner, packages=own.packages
        )
        ratios = record.comparison.ratios + [
            Ratio(name, "inconclusive", message="the reference's own run did not time it")
            for name in self.workloads
            if not self._is_shared(name)
        ]
        comparison = dataclasses.replace(record.comparison, base=base, ratios=ratios)
        return dataclasses.replace(
            record, environment=new, comparison=comparison, selection=self.run.selection
        )


def timed_in(run: Record) -> list[str]:
    """Each workload and precision that has a figure, by the name that its ratio gets."""
    return [f"{each.workload or each.case} {each.precision}" for each in run.throughput]
