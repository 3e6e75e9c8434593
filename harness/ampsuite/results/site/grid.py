"""The matrix: cases and their results down the side, columns across the top."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from markupsafe import Markup

from ampsuite.causes import FAMILIES
from ampsuite.results.history.merge import version_order
from ampsuite.results.history.timeline import Timeline
from ampsuite.results.records.schema import Result
from ampsuite.results.site.archive import KnownCase
from ampsuite.results.site.columns import by_hardware
from ampsuite.results.site.news import Step
from ampsuite.results.site.states import SEVERITY, STATES

_Slots = Sequence[Timeline | None]
_Steps = Mapping[tuple[Timeline | None, str], str]  # column and result id -> the kind of change


@dataclass(frozen=True)
class ResultRow:
    id: str
    causes: list[str]
    cells: Markup
    across: list[Result | None]
    steps: list[str]  # for each column, the kind of change from the release before, or ""


@dataclass(frozen=True)
class CaseRows:
    case: KnownCase
    cells: Markup
    rows: list[ResultRow]


@dataclass(frozen=True)
class Section:
    title: str
    cases: list[CaseRows]
    slots: _Slots


@dataclass(frozen=True)
class Grid:
    heads: list[Timeline]
    sections: list[Section]
    profiles: bool = False


def build_grids(
    columns: list[Timeline], cases: dict[str, KnownCase], along: Iterable[Step] = ()
) -> list[Grid]:
    """A grid each for real devices and for CUDA's rules, by family, and one for profiles, by GPU.

    A profile runs two or three cases. Beside the others, its columns would be nearly all blank.
    """
    steps: _Steps = {(column, change.id): change.kind for _, column, change in along}
    place = {family: number for number, family in enumerate(FAMILIES)}
    ordered = sorted(
        cases.values(), key=lambda case: (place.get(case.family, len(place)), case.family, case.id)
    )
    grids = []
    real = [column for column in columns if not column.is_profile]
    rehearsed = [column for column in columns if column.is_profile and not column.is_gpu_profile]
    for own in filter(None, (real, rehearsed)):
        families = defaultdict(list)
        for rows in _case_rows(ordered, own, steps):
            families[rows.case.family_title].append(rows)
        grids.append(Grid(own, [Section(title, rows, own) for title, rows in families.items()]))
    if profiles := [column for column in columns if column.is_gpu_profile]:
        heads = {column.label: column for column in sorted(profiles, key=version_order)}
        sections = []
        for hardware, group in by_hardware(profiles).items():
            present = {column.label: column for column in group}
            slots = [present.get(label) for label in heads]
            sections.append(Section(hardware, _case_rows(ordered, slots, steps), slots))
        grids.append(Grid(list(heads.values()), sections, profiles=True))
    return grids


def split_by_case(grids: list[Grid]) -> dict[str, list[Grid]]:
    """Each case's share of the grids, for its own page."""
    shares = defaultdict(list)
    for grid in grids:
        sections = defaultdict(list)
        for section in grid.sections:
            for rows in section.cases:
                sections[rows.case.id].append(Section(section.title, [rows], section.slots))
        for case, found in sections.items():
            shares[case].append(Grid(grid.heads, found, grid.profiles))
    return shares


def _case_rows(cases: list[KnownCase], slots: _Slots, steps: _Steps) -> list[CaseRows]:
    found = []
    for case in cases:
        groups = [slot.by_case.get(case.id, []) if slot else [] for slot in slots]
        by_id = [{result.id: result for result in group} for group in groups]
        rows = []
        for result_id in dict.fromkeys(each for results in reversed(by_id) for each in results):
            across = [results.get(result_id) for results in by_id]
            causes = sorted({result.cause for result in across if result and result.cause})
            kinds = [steps.get((slot, result_id), "") for slot in slots]
            cells = _join(map(_result_cell, across, kinds))
            rows.append(ResultRow(result_id, causes, cells, across, kinds))
        if rows:
            found.append(CaseRows(case, _join(map(_case_cell, groups)), rows))
    return found


# Cells are the bulk of a page, so they are written here and kept short. No text from a
# record enters them.
def _join(cells: Iterable[str]) -> Markup:
    return Markup("".join(cells))


def _cell(verdict: str, emulated: bool, title: str, count: str = "", step: bool = False) -> str:
    kind = verdict + " emulated" * emulated + " step" * step
    return f'<td class="{kind}" title="{title}">{STATES[verdict].glyph}{count}'


def _result_cell(result: Result | None, step: str = "") -> str:
    verdict = result.verdict if result else "not-run"
    emulated = result is not None and result.evidence == "emulated"
    title = verdict + ", emulated" * emulated + f"; {step} since the release before" * bool(step)
    return _cell(verdict, emulated, title, step=bool(step))


def _case_cell(results: list[Result]) -> str:
    if not results:
        return _result_cell(None)
    counts = Counter(result.verdict for result in results)
    verdicts = sorted(counts, key=SEVERITY.__getitem__)
    worst = verdicts[0]
    # Where only the controls could run, a tick would claim that the failure is gone.
    if worst == "absent" and {r.verdict for r in results if r.cause} == {"unsupported"}:
        worst = "unsupported"
    emulated = any(r.evidence == "emulated" for r in results if r.verdict == worst)
    title = ", ".join(f"{counts[verdict]} {verdict}" for verdict in verdicts)
    count = f"<small>{counts[worst]}/{len(results)}</small>" if len(verdicts) > 1 else ""
    return _cell(worst, emulated, f"{title}; emulated" if emulated else title, count)
