"""The front page below the main table: what needs attention, and what has changed."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from ampsuite.common.releases import RELEASES, release_order
from ampsuite.common.text import counted, listed
from ampsuite.results.gate.accepted import Accepted, reason_for
from ampsuite.results.gate.changes import (
    HEADINGS,
    Change,
    changes,
    differences,
    missing,
)
from ampsuite.results.gate.decision import outstanding
from ampsuite.results.gate.speed import SpeedFlag
from ampsuite.results.history.merge import by_hardware, version_order
from ampsuite.results.history.problems import Problem, started
from ampsuite.results.history.timeline import Timeline, hardware_of
from ampsuite.results.records.schema import Ratio, Record, Result
from ampsuite.results.site.wording import SEVERITY, STATES, describe, places

# Kinds of change in which nothing fails, but something is no longer checked as it was.
_UNCHECKED = ("missing", "unsupported", "unchecked", "moved")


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
    evidence: Counter[str]
    unexpected: list[Concern]
    new_findings: list[Concern]  # of the sweep
    unchecked: list[Concern]
    accepted: int
    incomplete: list[Timeline]
    problems: list[Problem]
    confirmed: list[tuple[Record, Ratio]]  # slowdowns that `ab` found, and that no flag has
    flags: list[list[SpeedFlag]]  # each list is of one kind and one environment

    @property
    def green(self) -> bool:
        wrong = self.unexpected, self.new_findings, self.unchecked, self.incomplete, self.problems
        return bool(self.ran) and not any(wrong)

    @property
    def wrong(self) -> list[str]:
        """What keeps it from being green, as phrases for the front page's sentence."""
        broken = sum(any(p.kind == "environment" for p in t.problems) for t in self.incomplete)
        counts = (
            (sum(each.count for each in self.unexpected), "unexpected result"),
            (broken, "broken environment"),
            (len(self.incomplete) - broken, "incomplete run"),
            (len(self.problems), "missing or unreadable record"),
            (sum(each.count for each in self.unchecked), "skipped, missing or changed result"),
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


def what_ran(timelines: list[Timeline]) -> str:
    """Such as "torch 2.16.0 on the CPU". Profiles are counted, and never named as GPUs."""
    timelines = [timeline for timeline in timelines if not timeline.unusable] or timelines
    labels = list(dict.fromkeys(t.label for t in sorted(timelines, key=version_order)))
    if not labels:
        return "No run of the cases is among these records"
    torch = f"torch {' and '.join(labels)}" if len(labels) < 3 else f"{len(labels)} torch releases"
    real = by_hardware(timeline for timeline in timelines if not timeline.is_profile)
    names = [places(group) for group in real.values()]
    if profiles := {timeline.hardware for timeline in timelines if timeline.is_gpu_profile}:
        names.append(counted(len(profiles), "emulated GPU"))
    elif any(timeline.is_profile for timeline in timelines):
        names.append("emulated CUDA")
    return f"{torch} on {listed(names)}"


def next_command(timeline: Timeline) -> str:
    """For a report of one release: the command that compares it with a neighbour."""
    own = timeline.environment.release
    others = [row.torch for row in RELEASES if release_order(row.torch) != release_order(own)]
    pair = sorted([own if "dev" not in own else "nightly", others[-1]], key=release_order)
    return shlex.join(["ampsuite", "matrix", "--torch", ",".join(pair)])


def build_overview(
    timelines: list[Timeline],
    comparisons: Sequence[Record] = (),
    problems: Sequence[Problem] = (),
    accepted: Sequence[Accepted] = (),
    flags: Sequence[SpeedFlag] = (),
) -> Overview:
    """Groups what the gate finds outstanding in each environment, less what is accepted."""
    results = [result for timeline in timelines for result in timeline.results.values()]
    ran = [result for result in results if result.verdict != "unsupported"]
    found = [(t, change) for t in timelines for change in outstanding(t) if change.id]
    found += _unseen_on_the_newest(timelines)
    groups: dict[tuple[str, str], list[tuple[Timeline, Change]]] = defaultdict(list)
    for timeline, change in found:
        if not reason_for(change, timeline.environment, accepted):
            groups[change.kind, change.case or change.id].append((timeline, change))
    concerns = [_concern(group, timelines) for _, group in sorted(groups.items())]
    unchecked = [each for each in concerns if each.first.kind in _UNCHECKED]
    unexpected = [each for each in concerns if each not in unchecked and not each.first.sweep]
    alike: dict[tuple[str, Timeline], list[SpeedFlag]] = defaultdict(list)
    for flag in flags:
        alike[flag.kind, flag.timeline].append(flag)
    return Overview(
        ran=len(ran),
        unsupported=len(results) - len(ran),
        evidence=Counter(result.evidence for result in ran),
        unexpected=sorted(unexpected, key=lambda each: SEVERITY[each.first.new or "not-run"]),
        new_findings=[each for each in concerns if each not in unchecked and each.first.sweep],
        unchecked=unchecked,
        accepted=len(found) - sum(map(len, groups.values())),
        incomplete=[
            timeline
            for timeline in timelines
            if any(not change.id for change in outstanding(timeline))
        ],
        problems=list(problems),
        confirmed=list(_found_by_ab(comparisons, timelines)),
        flags=sorted(alike.values(), key=lambda group: group[0].kind != "slower"),
    )


def _found_by_ab(
    comparisons: Sequence[Record], timelines: list[Timeline]
) -> Iterator[tuple[Record, Ratio]]:
    """Where both sides ran the cases too, the flags already compare each with the one before."""
    known = {(timeline.environment.torch, timeline.hardware) for timeline in timelines}
    for record in comparisons:
        paired, new = record.comparison, record.environment
        assert paired is not None
        sides = {(side.torch, hardware_of(new)) for side in (paired.base, new)}
        if len(sides) == 1 or not sides <= known:
            yield from ((record, ratio) for ratio in paired.ratios if ratio.verdict == "slower")


def _unseen_on_the_newest(timelines: list[Timeline]) -> Iterator[tuple[Timeline, Change]]:
    """Results that the release before has, and that a full run of the newest one lacks."""
    for group in by_hardware([timeline for timeline in timelines if timeline.results]).values():
        newest, run = group[-1], group[-1].current
        if len(group) > 1 and not run.partial and not run.selection:
            known = {*newest.results, *newest.lost, *run.too_slow}
            lacking = [r for r in group[-2].results.values() if r.id not in known]
            yield from ((newest, missing(r)) for r in lacking if r.verdict != "unsupported")


def _concern(group: list[tuple[Timeline, Change]], timelines: list[Timeline]) -> Concern:
    return Concern(
        first=group[-1][1],
        ids={change.id for _, change in group},
        count=len(group),
        where=describe({timeline for timeline, _ in group}, timelines),
        emulated=any(change.emulated for _, change in group),
        run=max((timeline.source_of(change.id) for timeline, change in group), key=started),
    )


Step = tuple[Timeline, Timeline, Change]  # old, new

_UNEXPECTED = {name for name, state in STATES.items() if state.unexpected}
# Kind of change -> the state that colours it, and its words. Other kinds are not news here.
_BETWEEN_RELEASES = {
    "regressed": ("present", "now fails"),
    "vanished": ("absent", "no longer fails"),
    "changed": ("present", "fails differently"),
    "fix-broken": ("fix-broken", "fix stops working"),
    "moved": ("unsupported", "behaviour changed"),
    "unsupported": ("unsupported", "no longer runs"),
    "recovered": ("absent", "as expected again"),
}
_BETWEEN_RUNS = {
    **_BETWEEN_RELEASES,
    "error": ("error", "now crashes"),
    "missing": ("unsupported", "missing"),
    "supported": ("unsupported", "now runs"),
    "added": ("unsupported", "new"),
    "gone": ("absent", "gone"),
}


@dataclass
class Item:
    """One kind of change to one case."""

    first: Change
    state: str
    words: str
    ids: set[str] = field(default_factory=set)
    timelines: set[Timeline] = field(default_factory=set)
    emulated: bool = False
    where: str = ""

    @property
    def run(self) -> Record:
        return max((timeline.latest for timeline in self.timelines), key=started)


@dataclass(frozen=True)
class ReleaseStep:
    old: str
    new: str
    items: list[Item]


def since_last_run(timelines: list[Timeline]) -> list[Item]:
    """What each environment's newest run changed."""
    found = [
        (timeline, change)
        for timeline in timelines
        if timeline.before
        for change in changes(timeline.before.last_known, timeline.latest)
    ]
    items = _group(found, _BETWEEN_RUNS)
    for item in items:
        item.where = describe(item.timelines, timelines)
    return items


def left_behind(timelines: list[Timeline], is_earlier: Callable[[Record], bool]) -> str:
    """The environments that did not run in the latest night, in words."""
    return describe({timeline for timeline in timelines if is_earlier(timeline.latest)}, timelines)


def along_releases(timelines: list[Timeline]) -> list[Step]:
    """What `compare` finds from each release to the next, on each kind of hardware."""
    return [
        step
        for group in by_hardware(timelines).values()
        for step in _along(group)
        if step[2].kind in _BETWEEN_RELEASES and step[2].id
    ]


def between_releases(timelines: list[Timeline], along: list[Step]) -> list[ReleaseStep]:
    """Newest first."""
    only_cpu = {timeline.hardware for timeline in timelines if not timeline.is_profile} == {"cpu"}
    steps: dict[tuple[str, str], list[tuple[Timeline, Change]]] = defaultdict(list)
    for old, new, change in along:
        steps[old.label, new.label].append((new, change))
    found = []
    for (old_label, new_label), pairs in sorted(
        steps.items(), key=lambda step: version_order(step[1][0][0]), reverse=True
    ):
        items = _group(pairs, _BETWEEN_RELEASES)
        for item in items:
            shown = [timeline for timeline in timelines if timeline in item.timelines]
            on_the_cpu = any(timeline.hardware == "cpu" for timeline in shown)
            item.where = "" if only_cpu and on_the_cpu else places(shown)
        found.append(ReleaseStep(old_label, new_label, items))
    return found


def _along(timelines: list[Timeline]) -> Iterator[Step]:
    """Compares each result with the nearest older release that has an answer for it.

    So a release that crashed, or ran only some cases, widens a step and does not hide it.
    """
    answered: dict[str, Timeline] = {}
    for previous, timeline in zip([None, *timelines], timelines, strict=False):
        shares: dict[Timeline, list[Result]] = defaultdict(list)
        for result in timeline.results.values():
            old = answered.get(result.id)
            has_answer = result.verdict not in ("unsupported", "error")
            if old and (has_answer or old is previous):
                shares[old].append(result)
            if has_answer:
                answered[result.id] = timeline
        for old, results in shares.items():
            before = replace(old.current, results=[old.results[r.id] for r in results])
            for change in differences(before, replace(timeline.current, results=results)):
                yield old, timeline, change


def _group(found: list[tuple[Timeline, Change]], wording: dict[str, tuple[str, str]]) -> list[Item]:
    items: dict[tuple[str, str, str], Item] = {}
    for timeline, change in found:
        if change.kind not in wording or not change.id:
            continue
        state, words = wording[change.kind]
        if change.new == change.kind != "unsupported":  # the cases did not expect it
            state, words = change.kind, f"{words}, unexpectedly"
        item = items.setdefault(
            (change.kind, state, change.case or change.id), Item(change, state, words)
        )
        item.ids.add(change.id)
        item.timelines.add(timeline)
        item.emulated |= change.emulated
    order = list(HEADINGS)
    return sorted(
        items.values(),
        key=lambda i: (i.state not in _UNEXPECTED, order.index(i.first.kind), i.first.case),
    )
