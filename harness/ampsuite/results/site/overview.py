"""The front page's answer: what needs attention, and on what evidence."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ampsuite.common.releases import RELEASES, release_order
from ampsuite.common.text import counted
from ampsuite.results.gate.accepted import Accepted, reason_for
from ampsuite.results.gate.changes import Change, missing
from ampsuite.results.gate.decision import outstanding
from ampsuite.results.gate.speed import SpeedFlag
from ampsuite.results.history.merge import version_order
from ampsuite.results.history.problems import Problem, started
from ampsuite.results.history.timeline import Timeline, hardware_of
from ampsuite.results.records.schema import Ratio, Record
from ampsuite.results.site.columns import by_hardware, describe
from ampsuite.results.site.filters import listed
from ampsuite.results.site.states import SEVERITY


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
    confirmed: list[tuple[Record, Ratio]]  # slowdowns that `ab` found, and that no flag has
    flags: list[list[SpeedFlag]]  # each list is of one kind and one column

    @property
    def green(self) -> bool:
        wrong = self.surprises, self.new_findings, self.lapses, self.troubled, self.gaps
        return bool(self.ran) and not any(wrong)

    @property
    def wrong(self) -> list[str]:
        """What keeps it from being green, as phrases for the front page's sentence."""
        broken = sum(any(p.kind == "environment" for p in c.problems) for c in self.troubled)
        counts = (
            (sum(each.count for each in self.surprises), "unexpected result"),
            (broken, "broken environment"),
            (len(self.troubled) - broken, "incomplete run"),
            (len(self.gaps), "missing or unreadable record"),
            (sum(each.count for each in self.lapses), "skipped, missing or changed result"),
            (len(self.new_findings), "new sweep finding"),
        )
        nothing = [] if self.ran else ["no case ran"]
        return nothing + [counted(count, noun) for count, noun in counts if count]

    @property
    def slow(self) -> list[str]:
        """The same for speed, which leaves it green."""
        labels: dict[str, list[str]] = defaultdict(list)
        for flag, *_ in self.flags:
            labels[flag.kind].append(flag.timeline.label)
        labels["slower"] += [record.environment.release for record, _ in self.confirmed]
        words = {
            "slower": "a slowdown",
            "suspected": "a suspected change in speed or memory",
            "no longer timed": "a workload that is no longer timed",
        }
        found = {kind: list(dict.fromkeys(labels[kind])) for kind in words if labels[kind]}
        return [
            f"{words[kind]} in "
            + (f"torch {' and '.join(names)}" if len(names) < 3 else f"{len(names)} releases")
            for kind, names in found.items()
        ]


def what_ran(columns: list[Timeline]) -> str:
    """Such as "torch 2.16.0 on the CPU". Profiles are counted, and never named as GPUs."""
    columns = [column for column in columns if not column.unusable] or columns
    labels = list(dict.fromkeys(c.label for c in sorted(columns, key=version_order)))
    if not labels:
        return "No run of the cases is among these records"
    torch = f"torch {' and '.join(labels)}" if len(labels) < 3 else f"{len(labels)} torch releases"
    real = dict.fromkeys(column.hardware for column in columns if not column.is_profile)
    places = ["the CPU" if name == "cpu" else name for name in real]
    if profiles := {column.hardware for column in columns if column.is_gpu_profile}:
        places.append(counted(len(profiles), "emulated GPU"))
    elif any(column.is_profile for column in columns):
        places.append("emulated CUDA")
    return f"{torch} on {listed(places)}"


def next_command(column: Timeline) -> str:
    """For a report of one release: the command that compares it with a neighbour."""
    own = column.environment.release
    others = [row.torch for row in RELEASES if release_order(row.torch) != release_order(own)]
    pair = sorted([own if "dev" not in own else "nightly", others[-1]], key=release_order)
    return shlex.join(["ampsuite", "matrix", "--torch", ",".join(pair)])


def build_overview(
    columns: list[Timeline],
    comparisons: Sequence[Record] = (),
    gaps: Sequence[Problem] = (),
    accepted: Sequence[Accepted] = (),
    flags: Sequence[SpeedFlag] = (),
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
    alike: dict[tuple[str, Timeline], list[SpeedFlag]] = defaultdict(list)
    for flag in flags:
        alike[flag.kind, flag.timeline].append(flag)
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
        confirmed=list(_found_by_ab(comparisons, columns)),
        flags=sorted(alike.values(), key=lambda group: group[0].kind != "slower"),
    )


def _found_by_ab(
    comparisons: Sequence[Record], columns: list[Timeline]
) -> Iterator[tuple[Record, Ratio]]:
    """Where both sides have a column, the flags already hold each release to the one before."""
    known = {(column.environment.torch, column.hardware) for column in columns}
    for record in comparisons:
        paired, new = record.comparison, record.environment
        assert paired is not None
        sides = {(side.torch, hardware_of(new)) for side in (paired.base, new)}
        if len(sides) == 1 or not sides <= known:
            yield from ((record, ratio) for ratio in paired.ratios if ratio.verdict == "slower")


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
        run=max((column.source_of(change.id) for column, change in group), key=started),
    )
