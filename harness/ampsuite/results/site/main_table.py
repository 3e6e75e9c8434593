"""The pages of the main table: one for each kind of hardware, and one for each release."""

import functools
from collections import Counter
from dataclasses import dataclass

from ampsuite.common.gpus import CUDA_RULES, PRECISIONS
from ampsuite.results.formatting import one_line, rate
from ampsuite.results.history.merge import version_order
from ampsuite.results.history.timeline import Timeline
from ampsuite.results.site.addresses import (
    TABLE_FOLDER,
    anchor,
    case_address,
    result_anchor,
    scenario_address,
    slug,
)
from ampsuite.results.table.model import Cell, Table


@dataclass(frozen=True)
class Shown:
    """A cell, with what depends on its neighbours."""

    cell: Cell
    share: float | None = None  # of the highest throughput that any GPU has for the case
    fastest: bool = False  # of the GPUs, in this precision

    @property
    def address(self) -> str:
        """A known failure opens on its fix, and anything else on what the run observed."""
        cell = self.cell
        if cell.result is None:
            return f"runs.html#{anchor(cell.column)}" if cell.reason else ""
        if cell.result.verdict == "reproduced":
            return scenario_address(cell.case, cell.result.scenario)
        target = result_anchor(cell.result.id, cell.case)
        return f"{case_address(cell.case)}#{target}@{anchor(cell.column)}"

    @property
    def details(self) -> str:
        cell, speed = self.cell, self.cell.speed
        parts = [cell.status.words + " (emulated)" * cell.emulated, one_line(cell.reason)]
        if speed and speed.paired_rate:
            parts.append(f"its own run measured {rate(speed.reading.rate)} samples/s")
        return "; ".join(filter(None, parts))


@dataclass(frozen=True, eq=False)
class View:
    """One page of the table: one kind of hardware by release, or one release by hardware."""

    table: Table
    name: str  # of the hardware, or of the release
    columns: list[Timeline]
    by_release: bool  # else the columns are one release's kinds of hardware

    @property
    def subject(self) -> Timeline:
        """A column of the hardware that it is named for."""
        return next((c for c in self.columns if c.hardware == self.name), self.columns[0])

    @property
    def address(self) -> str:
        name = f"on {self.name}" if self.by_release else f"torch {self.name}"
        return f"{TABLE_FOLDER}/{slug(name)}.html"

    @functools.cached_property
    def rows(self) -> dict[str, dict[str, list[Shown]]]:
        """By case and precision."""
        return {case: self._of_case(case) for case in self.table.cases}

    @functools.cached_property
    def cells(self) -> list[Cell]:
        return [each.cell for rows in self.rows.values() for row in rows.values() for each in row]

    @functools.cached_property
    def needs_attention(self) -> bool:
        unexpected = any(cell.status.unexpected for cell in self.cells)
        return unexpected or any(column.problems for column in self.columns)

    def _of_case(self, case: str) -> dict[str, list[Shown]]:
        rows = {p: [self.table.cell(case, p, c) for c in self.columns] for p in PRECISIONS}
        if self.by_release:
            return {precision: list(map(Shown, row)) for precision, row in rows.items()}
        # Only GPUs that timed one model share a scale. A CPU times a far smaller one.
        timed = {
            (cell.precision, cell.column): cell.speed
            for row in rows.values()
            for cell in row
            if cell.speed and cell.column.environment.device != "cpu"
        }
        sizes = Counter(speed.reading.figure.size for speed in timed.values())
        size = max(sizes, key=sizes.__getitem__, default="")
        rates = {key: s.rate for key, s in timed.items() if s.reading.figure.size == size}

        def shown(cell: Cell) -> Shown:
            if (own := rates.get((cell.precision, cell.column))) is None:
                return Shown(cell)
            rivals = [each for (precision, _), each in rates.items() if precision == cell.precision]
            return Shown(cell, own / max(rates.values()), len(rivals) > 1 and own == max(rivals))

        return {precision: list(map(shown, row)) for precision, row in rows.items()}


def _with_real_gpus(table: Table, group: list[Timeline]) -> list[Timeline]:
    """A profile's releases, with a real GPU's column wherever that has replaced the profile's."""
    real = [gpu for profile, gpu in table.replaced.items() if profile.hardware == group[0].hardware]
    return sorted([*group, *real], key=version_order)


class Views:
    """Every page of the table that has something to show."""

    def __init__(self, table: Table) -> None:
        groups = list(table.by_hardware.values()) if table.cases else []
        if any(column.is_gpu_profile for column in table.columns):
            # The profiles already say what the run under CUDA's rules says.
            groups = [group for group in groups if group[0].environment.device != CUDA_RULES]
        # Hardware that ran none of the table's cases would give an empty page.
        columns = {
            column
            for group in groups
            if any(c.by_case.keys() & table.cases or not c.results for c in group)
            for column in group
        }
        self.of_hardware = [
            View(table, name, _with_real_gpus(table, group), by_release=True)
            for name, group in table.by_hardware.items()
            if group[0] in columns
        ]
        self.of_releases = [
            View(table, name, kept, by_release=False)
            for name, group in table.by_release.items()
            if len(kept := [column for column in group if column in columns]) > 1
        ]

    @property
    def leading(self) -> list[View]:
        """The front page's: the hardware and the release that have the most to show."""

        def merit(view: View) -> tuple[bool, int, int]:
            real = [column for column in view.columns if not column.is_profile]
            gpus = sum(column.environment.device != "cpu" for column in real)
            if view.by_release and view.subject.is_profile:
                return view.needs_attention, 0, 0
            return view.needs_attention, len(real), gpus

        first = max(self.of_hardware, key=merit, default=None)
        second = max(reversed(self.of_releases), key=merit, default=None)
        if first and second and len(first.columns) == 1 and first.columns[0] in second.columns:
            return [second]
        return [view for view in (first, second) if view]
