"""Throughput tables. Figures share a table only if hardware, size, batch and switches agree."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from ampsuite.common.gpus import PRECISIONS
from ampsuite.results.history.merge import version_order
from ampsuite.results.history.throughput import Machine, Setup, SpeedSeries
from ampsuite.results.history.timeline import Timeline
from ampsuite.results.site.addresses import slug


@dataclass(frozen=True)
class Table:
    workload: Setup
    precisions: list[str]
    rows: dict[Timeline, dict[str, SpeedSeries]]  # by precision; the newest release first
    fastest: float
    suspected: bool


def build_tables(series: Iterable[SpeedSeries]) -> dict[Machine, list[Table]]:
    """GPUs first."""
    alike: dict[tuple[Machine, Setup], list[SpeedSeries]] = defaultdict(list)
    for each in series:
        alike[each.machine, each.setup].append(each)
    tables = defaultdict(list)
    for machine, workload in sorted(alike):
        tables[machine].append(_table(workload, alike[machine, workload]))
    return tables


def row_anchor(series: SpeedSeries) -> str:
    return slug(f"{series.setup.name} {series.timeline.name} {series.machine} {series.setup}")


def _table(workload: Setup, series: list[SpeedSeries]) -> Table:
    rows: dict[Timeline, dict[str, SpeedSeries]] = defaultdict(dict)
    for each in series:
        rows[each.timeline][each.precision] = each
    present = {each.precision for each in series}
    return Table(
        workload,
        [each for each in PRECISIONS if each in present] + sorted(present - {*PRECISIONS}),
        {timeline: rows[timeline] for timeline in sorted(rows, key=version_order, reverse=True)},
        max(each.latest.rate for each in series),
        any(each.suspicions for each in series),
    )
