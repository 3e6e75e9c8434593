"""Throughput tables. Figures share a table only if hardware, size, batch and switches agree."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from ampsuite.records import Environment, Record, Throughput
from ampsuite.records.problems import is_profile, started
from ampsuite.records.timeline import hardware_of
from ampsuite.releases import release_order

_PRECISIONS = ("fp32", "fp16", "bf16")


class Machine(NamedTuple):
    is_cpu: bool
    name: str


class Setup(NamedTuple):
    case: str
    name: str
    size: str
    batch: int
    threads: int
    switches: tuple[tuple[str, bool], ...]


@dataclass(frozen=True)
class Figure:
    latest: Throughput
    speed_up: float | None  # over fp32 in the same run
    history: list[tuple[Record, float]]


@dataclass(frozen=True)
class Table:
    workload: Setup
    precisions: list[str]
    rows: dict[str, dict[str, Figure]]  # build -> precision -> figure
    fastest: float


def machine_of(environment: Environment) -> Machine:
    if environment.gpu:
        return Machine(False, hardware_of(environment))
    if environment.device == "cpu":
        return Machine(True, environment.cpu or "a CPU of unrecorded model")
    return Machine(False, environment.device)


def build_tables(timed: list[Record]) -> dict[Machine, list[Table]]:
    """Cards first."""
    runs: dict[tuple[Machine, Setup], list[tuple[Record, dict[str, Throughput]]]]
    runs = defaultdict(list)
    for record in sorted(timed, key=started):
        workloads: dict[Setup, dict[str, Throughput]] = defaultdict(dict)
        for f in record.throughput:
            if f.samples_per_s > 0 and not is_profile(record.environment):
                switches = tuple(sorted(f.switches.items()))
                name = f.workload or f.case
                workload = Setup(f.case, name, f.size, f.batch, f.threads, switches)
                workloads[workload][f.precision] = f
        for workload, figures in workloads.items():
            runs[machine_of(record.environment), workload].append((record, figures))
    tables = defaultdict(list)
    for machine, workload in sorted(runs):
        tables[machine].append(_table(workload, runs[machine, workload]))
    return tables


def _table(workload: Setup, runs: list[tuple[Record, dict[str, Throughput]]]) -> Table:
    rows: dict[str, dict[str, Figure]] = defaultdict(dict)
    for record, figures in runs:
        row = rows[record.environment.channel or record.environment.torch]
        for precision, figure in figures.items():
            history = row[precision].history if precision in row else []
            history.append((record, figure.samples_per_s))
            base = figures.get("fp32") if precision != "fp32" else None
            speed_up = figure.samples_per_s / base.samples_per_s if base else None
            row[precision] = Figure(figure, speed_up, history)
    present = {precision for row in rows.values() for precision in row}
    return Table(
        workload,
        [each for each in _PRECISIONS if each in present] + sorted(present - {*_PRECISIONS}),
        {build: rows[build] for build in sorted(rows, key=release_order, reverse=True)},
        max(figure.latest.samples_per_s for row in rows.values() for figure in row.values()),
    )
