"""How much slower one release is than another, from the records of paired timings."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from ampsuite.common.gpus import PRECISIONS
from ampsuite.common.paired_timing import Interval, judge
from ampsuite.common.releases import CHANNELS
from ampsuite.results.history.timeline import StoredRun, Timeline, hardware_of, same_machine
from ampsuite.results.records.schema import Environment, Ratio

_Side = tuple[str, str | None]  # the build of torch; the environment's name, if it has one


class Workload(NamedTuple):
    """What one ratio is about. Records store it as one string, such as "fused-adam fp16"."""

    name: str  # as in `Throughput.workload`
    precision: str  # empty for a step of `ab --step`

    @classmethod
    def of(cls, ratio: Ratio) -> "Workload":
        name, _, precision = ratio.workload.rpartition(" ")
        return cls(name, precision) if precision in PRECISIONS else cls(ratio.workload, "")

    def __str__(self) -> str:
        return f"{self.name} {self.precision}".strip()


@dataclass(frozen=True)
class StepRatio:
    """One workload's step time on `new` over that on `old`."""

    old: Environment
    new: Environment
    verdict: Literal["slower", "faster", "same", "inconclusive", "error"]
    interval: Interval | None  # None if it could not be timed; `message` says why
    message: str
    margin: float
    runs: tuple[StoredRun, ...]  # the one or two records that it comes from
    through: Environment | None = None  # the third release, if the two were not timed together

    @property
    def is_decided(self) -> bool:
        return self.verdict in ("slower", "faster", "same")

    @property
    def is_suspected(self) -> bool:
        """It looks slower by more than the margin, and the timings are too noisy to be sure."""
        looks_slower = self.interval is not None and self.interval.ratio > 1 + self.margin
        return looks_slower and self.verdict == "inconclusive"

    def inverted(self) -> "StepRatio":
        was = self.interval
        interval = was and Interval(1 / was.ratio, 1 / was.high, 1 / was.low)
        verdict = judge(interval, self.margin) if interval else self.verdict
        return replace(self, old=self.new, new=self.old, verdict=verdict, interval=interval)

    def then(self, other: "StepRatio") -> "StepRatio":
        """The ratio from this one's old side to the other's new side.

        The two errors are independent, so their logarithms add in quadrature.
        """
        margin = max(self.margin, other.margin)
        runs = self.runs + other.runs
        a, b = self.interval, other.interval
        if not (a and b):
            untimed = other if a else self
            return replace(untimed, old=self.old, new=other.new, runs=runs, through=self.new)
        ratio = a.ratio * b.ratio
        below = math.hypot(math.log(a.ratio / a.low), math.log(b.ratio / b.low))
        above = math.hypot(math.log(a.high / a.ratio), math.log(b.high / b.ratio))
        interval = Interval(ratio, ratio / math.exp(below), ratio * math.exp(above))
        verdict = judge(interval, margin)
        return StepRatio(self.old, other.new, verdict, interval, "", margin, runs, self.new)


class PairedTimings:
    """Every paired timing of a history, from which the ratio of any two environments follows."""

    def __init__(self, entries: Iterable[StoredRun] = ()) -> None:
        found: dict[tuple[str, _Side, _Side, Workload], list[StepRatio]] = defaultdict(list)
        for entry in sorted(entries, key=lambda entry: entry.order):
            for workload, ratio in _ratios(entry):
                key = hardware_of(ratio.new), _side(ratio.old), _side(ratio.new), workload
                _add(found[key], ratio)
        # By hardware and by the release on the new side, with each ratio in both directions.
        self._to: dict[tuple[str, str], list[tuple[Workload, StepRatio]]] = defaultdict(list)
        self._measured: dict[str, list[StepRatio]] = defaultdict(list)
        for (hardware, _, _, workload), ratios in found.items():
            self._measured[hardware] += ratios
            for each in (*ratios, *(ratio.inverted() for ratio in ratios)):
                self._to[hardware, each.new.release].append((workload, each))

    def between(self, old: Timeline, new: Timeline) -> dict[Workload, StepRatio]:
        """The best ratio for each workload. Empty unless the two ran on the same hardware."""
        if old.hardware != new.hardware:
            return {}
        return self.against(old.environment, new)

    def against(self, old: Environment, new: Timeline) -> dict[Workload, StepRatio]:
        """The same, for an old side that was only timed, and so may have no timeline."""
        if _same_build(old, new.environment):
            return {}
        first_legs = defaultdict(list)
        for workload, ratio in self._ending_at(old, new):
            first_legs[workload, _side(ratio.old)].append(ratio.inverted())
        paths = defaultdict(list)
        for workload, last in self._ending_at(new.environment, new):
            if _same_build(last.old, old):
                paths[workload].append(last)
            for first in first_legs[workload, _side(last.old)]:
                if same_machine(first.new, last.new):
                    paths[workload].append(first.then(last))
        return {w: max(paths[w], key=lambda ratio: _preference(ratio, new)) for w in sorted(paths)}

    def reference(self, timeline: Timeline) -> Environment | None:
        """The release that most others were timed against on this hardware."""
        ratios = [each for each in self._measured[timeline.hardware] if _applies(each, timeline)]
        ratios = [each for each in ratios if not each.runs[0].shipped] or ratios
        partners = Counter(old for old, _ in {(_side(r.old), _side(r.new)) for r in ratios})
        best = max(ratios, key=lambda r: (partners[_side(r.old)], r.runs[0].order), default=None)
        return best.old if best else None

    def to_reference(self, timeline: Timeline) -> dict[Workload, StepRatio]:
        """The ratios to `reference`. For the reference itself they are exactly 1."""
        reference = self.reference(timeline)
        if reference is None:
            return {}
        if not _same_build(reference, timeline.environment):
            return self.against(reference, timeline)
        return {
            workload: replace(ratio, old=ratio.new, verdict="same", interval=Interval(1, 1, 1))
            for workload, ratio in self._ending_at(reference, timeline)
            if ratio.interval
        }

    def workloads(self, timeline: Timeline) -> set[Workload]:
        """Those that were timed in this environment, against any other."""
        ratios = self._ending_at(timeline.environment, timeline)
        return {workload for workload, ratio in ratios if ratio.interval}

    def _ending_at(self, side: Environment, timeline: Timeline) -> list[tuple[Workload, StepRatio]]:
        """The measured ratios, and their inverses, that have this build as their new side."""
        return [
            (workload, ratio)
            for workload, ratio in self._to[timeline.hardware, side.release]
            if _same_build(ratio.new, side) and _applies(ratio, timeline)
        ]


def _ratios(entry: StoredRun) -> Iterator[tuple[Workload, StepRatio]]:
    paired, new = entry.record.comparison, entry.record.environment
    if paired is None:
        return
    old = replace(paired.base, runner=new.runner)  # both sides ran on one machine
    for each in paired.ratios:
        interval = _interval(each)
        verdict = each.verdict if interval or each.verdict == "inconclusive" else "error"
        ratio = StepRatio(old, new, verdict, interval, each.message, paired.margin, (entry,))
        yield Workload.of(each), ratio


def _interval(ratio: Ratio) -> Interval | None:
    """None if the workload was not timed, or its figures are too extreme to compute with."""
    if ratio.ratio is None or ratio.verdict == "error":
        return None
    values = ratio.ratio, ratio.low or ratio.ratio, ratio.high or ratio.ratio
    return Interval(*values) if all(1e-30 < value < 1e30 for value in values) else None


def _add(ratios: list[StepRatio], later: StepRatio) -> None:
    """A timing replaces the last on its machine, unless it is too noisy to contradict it."""
    for earlier in [each for each in ratios if same_machine(each.new, later.new)]:
        seen, was = later.interval, earlier.interval
        allows = not seen or (was is not None and seen.low <= was.ratio <= seen.high)
        if earlier.is_decided and not later.is_decided and allows:
            return
        ratios.remove(earlier)
    ratios.append(later)


def _side(environment: Environment) -> _Side:
    """`latest` is just a release. Any other channel names one of two environments of one torch."""
    return environment.torch, None if environment.channel in CHANNELS else environment.channel


def _same_build(a: Environment, b: Environment) -> bool:
    """A version without a local part, as from a failed install, stands for any of its builds."""
    alike = a.torch == b.torch or (a.release == b.release and a.release in (a.torch, b.torch))
    return alike and _side(a)[1] == _side(b)[1]


def _applies(ratio: StepRatio, timeline: Timeline) -> bool:
    """A timing shipped with ampsuite says nothing of a user's different processor."""
    is_foreign = ratio.runs[0].shipped and not timeline.is_shipped
    return not is_foreign or same_machine(ratio.new, timeline.environment)


def _preference(ratio: StepRatio, timeline: Timeline) -> tuple[object, ...]:
    """Ranks ratios: a clear verdict, then the latest processor, then recent, then direct.

    Hosted runners put one environment on several processors.
    """
    here = same_machine(ratio.new, timeline.environment)
    timed = ratio.interval is not None
    return ratio.is_decided, timed, here, min(run.order for run in ratio.runs), not ratio.through
