"""Changes in speed: between two releases for the gate, and from night to night for the summary.

Only a paired timing confirms a slowdown. Figures from separate runs can only make one suspected.
"""

import itertools
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from ampsuite.common.releases import RELEASES, release_order
from ampsuite.common.text import counted
from ampsuite.results.formatting import memory, rate
from ampsuite.results.gate.accepted import Accepted, reason_for
from ampsuite.results.gate.changes import Change, Kind, SpeedCoverage
from ampsuite.results.history.merge import History, by_hardware
from ampsuite.results.history.paired_ratios import PairedTimings, StepRatio, Workload
from ampsuite.results.history.problems import is_complete, started
from ampsuite.results.history.throughput import (
    ENOUGH_RUNS,
    SpeedSeries,
    Suspicion,
    machine_of,
    series_of,
    speed_series,
)
from ampsuite.results.history.timeline import StoredRun, Timeline, same_machine
from ampsuite.results.records.schema import CaseText, Record

_NAMED = 5  # workloads in one sentence


@dataclass(frozen=True)
class Slowdown:
    """A suspected slowdown or rise in memory, with its description."""

    series: SpeedSeries
    suspicion: Suspicion
    past: str = ""  # what it is compared with, if not the environment's own earlier runs

    @property
    def is_memory(self) -> bool:
        return self.suspicion.measure == "memory"

    @property
    def seen(self) -> str:
        now, usual, runs = self.suspicion.now, self.suspicion.usual, self.suspicion.runs
        past = "the run before" if runs == 1 else f"the median of {counted(runs, 'run')}"
        past = self.past or past
        change = f"{abs(now / usual - 1):.0%}"
        speed = f"{rate(self.series.latest.rate)} samples/s"
        return {
            "memory": f"peak {memory(now)}, {change} over {past} ({memory(usual)})",
            "rate": f"{speed}, {change} under {past} ({rate(usual)})",
            "calibrated": f"{speed}, {change} under {past}, allowing for the machine's load",
            "speed_up": f"{speed}, which is {now:.3g} times fp32, against {usual:.3g} in {past}",
        }[self.suspicion.measure]

    @property
    def command(self) -> str:
        """The command that would confirm it: `ab` for speed, and a second run for memory."""
        series, run = self.series, self.series.latest.run
        folder = run.cases.get(series.setup.case, CaseText()).folder
        where = ["--device", run.environment.device, *([f"--cases={folder}"] if folder else [])]
        release = series.timeline.release
        if self.is_memory:
            words = ["matrix", "--torch", release, "--case", series.setup.case]
        else:
            words = ["ab", "--base", _base_release(series), "--new", release]
            words += ["--workload", series.setup.name, "--precision", series.precision]
        return shlex.join(["ampsuite", *words, *where])


def slowdowns(series: Iterable[SpeedSeries]) -> list[Slowdown]:
    """The largest slowdown first, then the rises in memory."""
    found = [Slowdown(each, suspicion) for each in series for suspicion in each.suspicions]
    return sorted(found, key=lambda each: each.suspicion.now / each.suspicion.usual)


def speed_between(
    old: Timeline, new: Timeline, timings: PairedTimings
) -> tuple[list[Change], SpeedCoverage, list[StoredRun]]:
    """The changes in speed, how much was compared, and the paired timings that were used."""
    if old.is_profile or new.is_profile:
        return [], SpeedCoverage(why_not="an emulated GPU has no speed"), []
    if old.hardware != new.hardware:
        return [], SpeedCoverage(why_not="the two sides ran on different hardware"), []
    ratios = timings.between(old, new)
    found = [c for each in ratios.items() if (c := _paired_change(*each))]
    settled = {str(w) for w, ratio in ratios.items() if ratio.is_decided} | {c.id for c in found}
    for slowdown in _unpaired(old, new):
        if (name := str(_workload(slowdown.series))) not in settled:
            detail = f"in separate runs: {slowdown.seen}. To confirm it: {slowdown.command}"
            found.append(Change("suspected", name, slowdown.series.setup.case, detail=detail))
    return (
        found,
        _coverage(old, new, ratios),
        [run for ratio in ratios.values() for run in ratio.runs],
    )


def _paired_change(workload: Workload, ratio: StepRatio) -> Change | None:
    case = workload.name.partition("/")[0] if workload.precision else ""
    if ratio.verdict == "error":
        return Change("unchecked", str(workload), case, detail=f"timing it failed: {ratio.message}")
    kinds: dict[str, Kind] = {"slower": "slower", "faster": "faster"}
    kind = "suspected" if ratio.is_suspected else kinds.get(ratio.verdict)
    if kind is None or (seen := ratio.interval) is None:
        return None
    how = f"each timed in pairs with torch {ratio.through.release}" if ratio.through else ""
    detail = (
        f"{seen.ratio:.{1 if seen.ratio >= 2 else 2}f} times the step time "
        f"({seen.low:.2f} to {seen.high:.2f}), "
        f"{how or 'timed in pairs'} on {machine_of(ratio.new).name}"
    )
    return Change(kind, str(workload), case, detail=detail, size=(round(seen.ratio, 2),))


def _unpaired(old: Timeline, new: Timeline) -> Iterator[Slowdown]:
    """Suspected slowdowns, found by treating the old side's figures as the new side's past."""
    if old.is_shipped != new.is_shipped:  # another machine, whatever its processor is called
        return
    by_work = defaultdict(list)
    for series in series_of(new):
        by_work[series.setup, series.precision].append(series)
    for before in series_of(old):
        for now in by_work[before.setup, before.precision]:
            if same_machine(before.latest.run.environment, now.latest.run.environment):
                joined = replace(now, readings=[*before.readings, now.latest])
                # Not the ratio to fp32, which also falls when a release makes fp32 faster.
                if now.is_current and (fall := joined.fall_in_rate()):
                    yield Slowdown(joined, fall, f"torch {old.environment.release}")


def _coverage(old: Timeline, new: Timeline, ratios: dict[Workload, StepRatio]) -> SpeedCoverage:
    """How many workloads got a clear ratio, and why the others did not."""
    if not ratios and old.release == new.release and old.environment.torch == new.environment.torch:
        return SpeedCoverage(why_not="both sides are the same build of torch")
    if not ratios:
        return SpeedCoverage(why_not="the two were not timed in pairs, as `matrix` and `ab` do")
    recorded = {_workload(s) for side in (old, new) for s in series_of(side) if s.is_current}
    reasons = defaultdict(list)
    for workload in sorted(recorded | ratios.keys()):
        if (ratio := ratios.get(workload)) is None:
            reasons["Not timed in pairs"].append(workload)
        elif not ratio.is_decided:
            reasons["Too noisy to tell" if ratio.interval else "Could not be timed"].append(
                workload
            )
    left_out = tuple((reason, _named(workloads)) for reason, workloads in reasons.items())
    return SpeedCoverage(sum(ratio.is_decided for ratio in ratios.values()), left_out=left_out)


def _named(workloads: Sequence[Workload]) -> str:
    more = len(workloads) - _NAMED
    return ", ".join(map(str, workloads[:_NAMED])) + (f" and {more} more" if more > 0 else "")


def _workload(series: SpeedSeries) -> Workload:
    return Workload(series.setup.name, series.precision)


@dataclass(frozen=True)
class SpeedFlag:
    """Something about an environment's speed that is worth a look, and does not fail the night."""

    kind: Literal["slower", "suspected", "no longer timed", "no history"]
    timeline: Timeline
    workload: str
    seen: str
    run: Record  # the one that shows it
    command: str = ""  # that would confirm it


def speed_flags(history: History, accepted: Sequence[Accepted] = ()) -> list[SpeedFlag]:
    """Compares each release with the one before it, and with its own past."""
    timelines, timings = [c for c in history.timelines() if not c.is_profile], history.timings()
    flags = [
        SpeedFlag(kind, new, change.id, f"against torch {old.label}, {change.detail}", new.latest)
        for group in by_hardware(timeline for timeline in timelines if timeline.results).values()
        for old, new in itertools.pairwise(group)
        # With a past of its own, an older release has been flagged for long enough.
        if new is group[-1] or len(new.entries) <= ENOUGH_RUNS
        for change in speed_between(old, new, timings)[0]
        for kind in ("slower", "suspected")
        if change.kind == kind and not reason_for(change, new.environment, accepted)
    ]
    for each in slowdowns(speed_series(timelines)):
        series = each.series
        what = str(_workload(series)), each.seen, series.latest.run, each.command
        flags.append(SpeedFlag("suspected", series.timeline, *what))
    return flags + [flag for timeline in timelines for flag in _not_tracked(timeline)]


def _not_tracked(timeline: Timeline) -> Iterator[SpeedFlag]:
    """Workloads that were timed before, and in which a slowdown would now go unseen."""
    runs = [entry.record for entry in timeline.entries if entry.shipped == timeline.is_shipped]
    last_full = next((started(run) for run in reversed(runs) if is_complete(run)), None)
    by_workload = defaultdict(list)
    for series in series_of(timeline):
        if any(series.latest.run is run for run in runs):
            by_workload[_workload(series)].append(series)
    stopped, fresh = [], {}
    for workload, its_series in sorted(by_workload.items()):
        newest = max(its_series, key=lambda series: started(series.latest.run))
        if last_full and started(newest.latest.run) < last_full:
            stopped.append(workload)
        elif len(newest.readings) == 1 and len(its_series) > 1:
            fresh[workload] = newest
    if stopped:
        seen = "timed in earlier runs, and not in the last full one"
        yield SpeedFlag("no longer timed", timeline, _named(stopped), seen, timeline.latest)
    if fresh:
        machine = next(iter(fresh.values())).machine.name
        seen = f"no earlier figure on {machine} with the same settings, so none was compared"
        yield SpeedFlag("no history", timeline, _named(list(fresh)), seen, timeline.latest)


def _base_release(series: SpeedSeries) -> str:
    """The release to time against: that of the earlier figures, or else the nearest one.

    The earlier one is no use if it is the same, or a nightly build, which indexes do not keep.
    """
    *earlier, now = (reading.run.environment.release for reading in series.readings)
    if others := [each for each in earlier if each != now and "dev" not in each]:
        return others[-1]
    table = [row.torch for row in RELEASES if row.torch != now]
    older = [each for each in table if release_order(each) < release_order(now)]
    return older[-1] if older else table[0]
