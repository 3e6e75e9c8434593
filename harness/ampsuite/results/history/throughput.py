"""Each workload's throughput from run to run, and the rule for a suspected slowdown.

These figures come from separate runs, so they only raise a suspicion. A paired timing confirms it.
docs/speed.md gives the rule's limits.
"""

import functools
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ampsuite.results.history.problems import is_complete
from ampsuite.results.history.timeline import Timeline, hardware_of, same_machine
from ampsuite.results.records.schema import Environment, Record, Throughput

Measure = Literal["rate", "calibrated", "speed_up", "memory"]  # attributes of a `Reading`

_PAST_RUNS = 14  # the last figure is compared with the median of this many
ENOUGH_RUNS = 7  # to know how steady a series is
# The least and the most by which a rate has to fall. Noise must not hide a halving.
_LEAST_DROP, _MOST_DROP = 1.25, 1.5
_DROP_BESIDE_FP32 = 1.1  # enough, if the ratio to fp32 has fallen too
_MEMORY_RISE = 1.1


class Machine(NamedTuple):
    is_cpu: bool
    name: str


class Setup(NamedTuple):
    """All that must be the same for two figures to be comparable, but machine and precision."""

    case: str
    name: str
    size: str
    batch: int
    threads: int
    switches: tuple[tuple[str, bool], ...]


@dataclass(frozen=True)
class Reading:
    """One throughput figure, with the measures that follow from it."""

    run: Record
    figure: Throughput
    fp32: Throughput | None  # of the same run

    @property
    def rate(self) -> float:
        return self.figure.samples_per_s

    @property
    def times_fp32(self) -> float | None:
        return self.rate / self.fp32.samples_per_s if self.fp32 else None

    @property
    def speed_up(self) -> float | None:
        """`times_fp32`, corrected for a change in the machine's speed between the two timings."""
        if not (self.fp32 and self.times_fp32):
            return None
        calibrations = _usable(self.figure.yardstick), _usable(self.fp32.yardstick)
        return self.times_fp32 * (
            calibrations[0] / calibrations[1] if calibrations[0] and calibrations[1] else 1
        )

    @property
    def calibrated(self) -> float | None:
        """The rate, corrected for the machine's speed: samples in the time of a fixed sum."""
        return _usable(self.rate * self.figure.yardstick)

    @property
    def memory(self) -> float | None:
        return _usable(self.figure.peak_memory_bytes)


@dataclass(frozen=True)
class Suspicion:
    """A measure whose last value is far from its median."""

    measure: Measure
    usual: float
    now: float
    runs: int  # of which `usual` is the median


@dataclass(frozen=True, eq=False)
class SpeedSeries:
    """One environment's figures that agree in machine, setup and precision."""

    timeline: Timeline
    machine: Machine
    setup: Setup
    precision: str
    readings: list[Reading]  # oldest first
    is_current: bool = True  # False once a complete run no longer has it

    @property
    def latest(self) -> Reading:
        return self.readings[-1]

    @functools.cached_property
    def suspicions(self) -> list[Suspicion]:
        if not self.is_current:
            return []
        return list(filter(None, (self.fall_in_rate() or self._lost_speed_up(), self._growth())))

    def fall_in_rate(self) -> Suspicion | None:
        rate = self._rate()
        return rate if rate and self._has_dropped(rate) else None

    def _lost_speed_up(self) -> Suspicion | None:
        """A smaller fall in the rate, which the ratio to fp32 bears out."""
        rate, ratio = self._rate(), self._against_the_past("speed_up")
        is_slower = rate is not None and rate.usual / rate.now >= _DROP_BESIDE_FP32
        return ratio if ratio and is_slower and self._has_dropped(ratio) else None

    def _rate(self) -> Suspicion | None:
        return self._against_the_past("calibrated") or self._against_the_past("rate")

    def _growth(self) -> Suspicion | None:
        memory = self._against_the_past("memory")
        return memory if memory and memory.now / memory.usual >= _MEMORY_RISE else None

    def _past(self, measure: Measure) -> list[float]:
        values = (getattr(reading, measure) for reading in self.readings[:-1])
        return list(filter(None, values))[-_PAST_RUNS:]

    def _against_the_past(self, measure: Measure) -> Suspicion | None:
        past, now = self._past(measure), getattr(self.latest, measure)
        return Suspicion(measure, statistics.median(past), now, len(past)) if past and now else None

    def _has_dropped(self, seen: Suspicion) -> bool:
        """Whether it fell by three times its past range, in logarithms, within fixed bounds."""
        past = self._past(seen.measure)
        noise = (max(past) / min(past)) ** 3 if len(past) >= ENOUGH_RUNS else _MOST_DROP
        return seen.usual / seen.now >= min(max(noise, _LEAST_DROP), _MOST_DROP)


def machine_of(environment: Environment) -> Machine:
    """The GPU or the processor model, as it is shown beside a figure."""
    if environment.gpu:
        return Machine(False, hardware_of(environment))
    if environment.device == "cpu":
        name = environment.cpu or "a CPU of unrecorded model"
        # Virtual machines give different processors one name.
        about = [f"model {environment.cpu_id}"] if environment.cpu_id else []
        about += [f"native {' '.join(environment.cpu_native)}"] if environment.cpu_native else []
        name += f" ({', '.join(about)})" if about else ""
        return Machine(True, f"{name} [{environment.runner}]" if environment.runner else name)
    return Machine(False, environment.device)


def speed_series(timelines: Iterable[Timeline]) -> list[SpeedSeries]:
    """The series of all these environments. Emulated ones have no speed."""
    return [
        series
        for timeline in timelines
        if not timeline.is_profile
        for series in series_of(timeline)
    ]


@functools.lru_cache(maxsize=256)  # the site compares each environment with every other
def series_of(timeline: Timeline) -> list[SpeedSeries]:
    timed = [entry for entry in timeline.entries if entry.record.throughput]
    # A shipped figure comes from another machine, whatever its processor is called.
    runs = [entry.record for entry in timed if entry.shipped == timed[-1].shipped]
    found: dict[tuple[Machine, Setup, str], list[Reading]] = defaultdict(list)
    current: set[tuple[Machine, Setup, str]] = set()
    for run in runs:
        if is_complete(run):
            current.clear()
        # A record with no processor id joins the latest processor that it may have run on.
        alike = (r.environment for r in runs[::-1] if same_machine(r.environment, run.environment))
        machine = machine_of(run.environment if run.environment.cpu_id else next(alike))
        for (setup, precision), reading in _readings(run).items():
            key = machine, setup, precision
            found[key].append(reading)
            current.add(key)
    return [SpeedSeries(timeline, *key, found[key], key in current) for key in sorted(found)]


def _readings(run: Record) -> dict[tuple[Setup, str], Reading]:
    figures = {(_setup(f), f.precision): f for f in run.throughput if _usable(f.samples_per_s)}
    readings = {}
    for (setup, precision), figure in figures.items():
        base = figures.get((setup, "fp32")) if precision != "fp32" else None
        readings[setup, precision] = Reading(run, figure, base)
    return readings


def _setup(f: Throughput) -> Setup:
    switches = tuple(sorted(f.switches.items()))
    return Setup(f.case, f.workload or f.case, f.size, f.batch, f.threads, switches)


def _usable(value: float) -> float | None:
    """None for what was not measured, or is too far out to be divided."""
    return value if 1e-30 < value < 1e30 else None
