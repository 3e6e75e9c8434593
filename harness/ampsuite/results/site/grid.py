"""The tables of all results: cases and their results down the side, environments across the top."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from markupsafe import Markup

from ampsuite.causes import FAMILIES
from ampsuite.results.history.merge import by_hardware
from ampsuite.results.history.timeline import Timeline
from ampsuite.results.records.schema import Result
from ampsuite.results.site.cases import KnownCase
from ampsuite.results.site.overview import Step
from ampsuite.results.site.wording import GLYPHS, SEVERITY, STATES

_MIXED_COLUMNS = 10  # the most that fit when each heading names its hardware too


@dataclass(frozen=True)
class ResultRow:
    id: str
    causes: list[str]
    cells: Markup


@dataclass(frozen=True)
class CaseRows:
    case: KnownCase
    cells: Markup
    rows: list[ResultRow]


@dataclass(frozen=True)
class Grid:
    timelines: list[Timeline]
    cases: dict[str, CaseRows]  # by family, and then by id

    @property
    def is_mixed(self) -> bool:
        """Whether its columns are of several kinds of hardware."""
        return len({timeline.hardware for timeline in self.timelines}) > 1


def build_grids(
    timelines: list[Timeline], cases: Mapping[str, KnownCase], steps: Iterable[Step] = ()
) -> list[Grid]:
    """Real hardware, then CUDA's emulated rules, then the emulated GPUs, which run few cases.

    Each of the three is one table if it has few columns, and else one for each kind of hardware.
    """
    changed = {(timeline, change.id) for _, timeline, change in steps}
    place = {family: number for number, family in enumerate(FAMILIES)}
    ordered = sorted(
        cases.values(), key=lambda case: (place.get(case.family, len(place)), case.family, case.id)
    )
    kinds: dict[int, list[Timeline]] = defaultdict(list)
    for timeline in timelines:
        kinds[timeline.is_profile + timeline.is_gpu_profile].append(timeline)
    grids = []
    for _, kind in sorted(kinds.items()):
        for group in [kind] if len(kind) <= _MIXED_COLUMNS else by_hardware(kind).values():
            ran = [case for case in ordered if any(case.id in each.by_case for each in group)]
            grids.append(Grid(group, {case.id: _case_rows(case, group, changed) for case in ran}))
    return grids


def _case_rows(
    case: KnownCase, timelines: list[Timeline], changed: set[tuple[Timeline, str]]
) -> CaseRows:
    groups = [timeline.by_case.get(case.id, []) for timeline in timelines]
    rows = []
    for name in dict.fromkeys(result.id for group in reversed(groups) for result in group):
        across = [timeline.results.get(name) for timeline in timelines]
        causes = sorted({result.cause for result in across if result and result.cause})
        cells = map(_result_cell, across, ((timeline, name) in changed for timeline in timelines))
        rows.append(ResultRow(name, causes, Markup("".join(cells))))
    return CaseRows(case, Markup("".join(map(_case_cell, groups))), rows)


# Cells are the bulk of a page, so they are written here and kept short. No text from a record
# enters them.
def _cell(verdict: str, emulated: bool, title: str, count: str = "", step: bool = False) -> str:
    kind = verdict + " emulated" * emulated + " step" * step
    return f'<td class="{kind}" title="{title}{" (emulated)" * emulated}">{GLYPHS[verdict]}{count}'


def _result_cell(result: Result | None, step: bool = False) -> str:
    verdict = result.verdict if result else "not-run"
    emulated = result is not None and result.evidence == "emulated"
    title = STATES[verdict].words + "; changed since the release before" * step
    return _cell(verdict, emulated, title, step=step)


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
    title = "; ".join(f"{STATES[verdict].words}: {counts[verdict]}" for verdict in verdicts)
    count = f"<small>{counts[worst]}/{len(results)}</small>" if len(verdicts) > 1 else ""
    return _cell(worst, emulated, title, count)
