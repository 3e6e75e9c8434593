"""The front page's answer: what needs attention, and on what evidence."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ampsuite.compare import Change
from ampsuite.compare.accepted import Accepted, reason_for
from ampsuite.compare.difference import missing
from ampsuite.compare.outstanding import outstanding
from ampsuite.records import Ratio, Record
from ampsuite.records.problems import Problem, started
from ampsuite.records.timeline import Timeline
from ampsuite.report.columns import by_hardware, describe
from ampsuite.report.states import SEVERITY


@dataclass(frozen=True)
class Concern:
    """One kind of thing that is wrong in one case, wherever it is so."""

    first: Change
    ids: set[str]
    count: int
    where: str
    emulated: bool
    run: Record  # the newest that shows it


@dataclass(frozen=True)
class Overview:
    ran: int
    unsupported: int
    failing: int  # cases
    evidence: Counter[str]
    surprises: list[Concern]
    new_findings: list[Concern]  # of the sweep
    lapses: list[Concern]
    accepted: int
    troubled: list[Timeline]
    gaps: list[Problem]
    confirmed: list[tuple[Record, Ratio]]  # slowdowns that `ab` found

    @property
    def green(self) -> bool:
        wrong = self.surprises, self.new_findings, self.lapses, self.troubled, self.gaps
        return bool(self.ran) and not any(wrong)


def build_overview(
    columns: list[Timeline],
    comparisons: Sequence[Record] = (),
    gaps: Sequence[Problem] = (),
    accepted: Sequence[Accepted] = (),
) -> Overview:
    results = [result for column in columns for result in column.results.values()]
    ran = [result for result in results if result.verdict != "unsupported"]
    found = [(c, change) for c in columns for change in outstanding(c) if change.id]
    found += _unseen_on_the_newest(columns)
    groups: dict[tuple[str, str], list[tuple[Timeline, Change]]] = defaultdict(list)
    for column, change in found:
        if not reason_for(change, column.environment, accepted):
            groups[change.kind, change.case or change.id].append((column, change))
    concerns = [_concern(group, columns) for _, group in sorted(groups.items())]
    lapses = ("missing", "unsupported", "unchecked", "moved")
    lapsed = [each for each in concerns if each.first.kind in lapses]
    surprises = [each for each in concerns if each not in lapsed and not each.first.sweep]
    return Overview(
        ran=len(ran),
        unsupported=len(results) - len(ran),
        failing=len({result.case for result in ran if result.verdict == "reproduced"}),
        evidence=Counter(result.evidence for result in ran),
        surprises=sorted(surprises, key=lambda each: SEVERITY[each.first.new or "not-run"]),
        new_findings=[each for each in concerns if each not in lapsed and each.first.sweep],
        lapses=lapsed,
        accepted=len(found) - sum(map(len, groups.values())),
        troubled=[column for column in columns if any(not c.id for c in outstanding(column))],
        gaps=list(gaps),
        confirmed=[
            (record, ratio)
            for record in comparisons
            if record.comparison
            for ratio in record.comparison.ratios
            if ratio.verdict == "slower"
        ],
    )


def _unseen_on_the_newest(columns: list[Timeline]) -> Iterator[tuple[Timeline, Change]]:
    """Results that the release before has, and that a full run of the newest one lacks."""
    for group in by_hardware([column for column in columns if column.results]).values():
        newest, run = group[-1], group[-1].current
        if len(group) > 1 and not run.partial and not run.selection:
            known = {*newest.results, *newest.lost, *run.too_slow}
            lacking = [r for r in group[-2].results.values() if r.id not in known]
            yield from ((newest, missing(r)) for r in lacking if r.verdict != "unsupported")


def _concern(group: list[tuple[Timeline, Change]], columns: list[Timeline]) -> Concern:
    return Concern(
        first=group[-1][1],
        ids={change.id for _, change in group},
        count=len(group),
        where=describe({column for column, _ in group}, columns),
        emulated=any(change.emulated for _, change in group),
        run=max((column.last_word_on(change.id) for column, change in group), key=started),
    )
