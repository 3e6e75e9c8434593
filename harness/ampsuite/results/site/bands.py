"""The front page's matrix: only results that change, each as bands of releases that agree."""

from dataclasses import dataclass, replace

from ampsuite.results.site.archive import KnownCase
from ampsuite.results.site.grid import CaseRows, Grid, ResultRow, Section
from ampsuite.results.site.states import STATES, is_unexpected
from ampsuite.results.torch_bugs import FAMILY

# A step that leaves the verdict as it was -> the glyph and the words of the band that follows.
_OTHERWISE = {
    "changed": ("\N{NOT EQUAL TO}", "fails another way"),
    "moved": ("\N{INCREMENT}", "moved by torch"),
}


@dataclass(frozen=True)
class Band:
    verdict: str
    emulated: bool
    glyph: str
    words: str
    width: int = 1
    joined: bool = False  # it only differs from the band before in being emulated


@dataclass(frozen=True)
class BandRow:
    case: KnownCase
    ids: list[str]  # the case's results that read alike
    bands: tuple[Band, ...]
    whole_case: bool


@dataclass(frozen=True)
class Changing:
    grid: Grid
    sections: list[tuple[Section, list[BandRow]]]


def what_changes(grids: list[Grid]) -> list[Changing]:
    """Each grid is of one kind of hardware, or a band would run across two. torch's bugs lead."""
    found = []
    for grid in grids:
        sections = [
            (section, rows)
            for section in grid.sections
            if (rows := [row for group in section.cases for row in _rows(group)])
        ]
        sections.sort(key=lambda section: section[1][0].case.family != FAMILY)
        if sections:
            found.append(Changing(grid, sections))
    return found


def _changes(row: ResultRow) -> bool:
    results = list(filter(None, row.across))
    answers = {result.verdict for result in results} - {"unsupported"}
    return any(row.steps) or len(answers) > 1 or any(map(is_unexpected, results))


def _rows(group: CaseRows) -> list[BandRow]:
    alike: dict[tuple[Band, ...], list[str]] = {}
    for row in filter(_changes, group.rows):
        alike.setdefault(_bands(row), []).append(row.id)
    return [
        BandRow(group.case, ids, bands, len(ids) == len(group.rows)) for bands, ids in alike.items()
    ]


def _bands(row: ResultRow) -> tuple[Band, ...]:
    bands: list[Band] = []
    for result, step in zip(row.across, row.steps, strict=True):
        verdict = result.verdict if result else "not-run"
        emulated = result is not None and result.evidence == "emulated" and verdict != "unsupported"
        last = bands[-1] if bands and bands[-1].verdict == verdict else None
        if last and not step and last.emulated == emulated:
            bands[-1] = replace(last, width=last.width + 1)
        elif last and not step:
            bands.append(replace(last, emulated=emulated, width=1, joined=True))
        else:
            usual = STATES[verdict].glyph, STATES[verdict].short
            looks = usual if STATES[verdict].unexpected else _OTHERWISE.get(step, usual)
            bands.append(Band(verdict, emulated, *looks))
    return tuple(bands)
