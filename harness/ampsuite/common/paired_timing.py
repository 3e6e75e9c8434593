"""Timing two sides in pairs, and from the timings a verdict. `ab` and the audit share it.

Two fresh processes running identical code differ by more than two blocks of one process do (memory
layout, allocator state), so `ab` reduces each process to one figure and tests only those.

The audit runs in the user's environment, so this needs only the standard library.
"""

import functools
import math
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median
from typing import Literal, TypeVar

Verdict = Literal["slower", "faster", "same", "inconclusive"]
_Side = TypeVar("_Side")

MIN_ROUNDS = 3
# Blocks are short so that both sides meet the same disturbances. A GPU idles until a block's first
# step is queued, so there a block is a stream of steps, long enough to hide that.
_BLOCK_SECONDS = {"cpu": 0.012, "cuda": 0.2}
_MIN_BLOCK_STEPS = {"cpu": 1, "cuda": 8}
# The share of a process's blocks that is dropped at each end, as disturbed.
_TRIM = 0.1
_SCHEDULER = Path("/proc/thread-self/schedstat")


@dataclass(frozen=True)
class Wave:
    """Seconds a step, for each of the processes that were timed together. The sides are equal."""

    base: Sequence[float]
    new: Sequence[float]


@dataclass(frozen=True)
class Interval:
    ratio: float
    low: float
    high: float


def seconds_queued() -> float:
    """How long this thread has waited, ready to run, for a core. Only Linux tells."""
    return int(_SCHEDULER.read_bytes().split()[1]) / 1e9 if _SCHEDULER.exists() else 0.0


def time_block(advance: Callable[[int], object], steps: int, one_thread: bool) -> float:
    """Seconds a step. `advance` takes that many steps, and returns when the device has finished.

    If all the work is on this thread, its waits for a core are left out. Beside a GPU or other
    threads, work goes on during those waits, so they count.
    """
    queued = seconds_queued if one_thread else lambda: 0.0
    started, before = time.perf_counter(), queued()
    advance(steps)
    waited = queued() - before
    return max(time.perf_counter() - started - waited, 1e-9) / steps


def block_steps(device: str, step_seconds: float) -> int:
    return max(_MIN_BLOCK_STEPS[device], math.ceil(_BLOCK_SECONDS[device] / step_seconds))


def timed_round(sides: Sequence[_Side], time_block: Callable[[_Side], float]) -> list[float]:
    """One block for each side, run in a random order."""
    order = random.SystemRandom().sample(range(len(sides)), len(sides))
    seconds = {index: time_block(sides[index]) for index in order}
    return [seconds[index] for index in range(len(sides))]


def summarize(rounds: Sequence[Sequence[float]]) -> list[float]:
    """One step time for each process, from `rounds[round][process]`.

    A round's blocks share the machine's load at that moment. That offset is taken out first, so
    that a block is trimmed for being an outlier in its round, and not for being in a slow round.
    """
    logs = [[math.log(seconds) for seconds in blocks] for blocks in rounds]
    offsets = [median(blocks) for blocks in logs]
    own = [[each - offset for each in row] for row, offset in zip(logs, offsets, strict=True)]
    return [math.exp(_trimmed(blocks) + _trimmed(offsets)) for blocks in zip(*own, strict=True)]


def _trimmed(values: Sequence[float]) -> float:
    cut = int(_TRIM * len(values))
    return fmean(sorted(values)[cut : len(values) - cut])


def estimate(waves: Sequence[Wave], error_rate: float) -> Interval:
    """New over base, with Student's interval for a randomized block design on log times.

    Each wave is a block, so drift between waves cancels. With one process a side in each wave
    this is the paired t interval, and with one wave it is the two-sample one.
    """
    base: list[float] = []
    new: list[float] = []
    for wave in waves:
        level = fmean(map(math.log, [*wave.base, *wave.new]))
        base += [math.log(seconds) - level for seconds in wave.base]
        new += [math.log(seconds) - level for seconds in wave.new]
    count = len(base) + len(new)
    freedom = count - len(waves) - 1
    variance = (_squares(base) + _squares(new)) / freedom
    effect = fmean(new) - fmean(base)
    reach = _student(error_rate, freedom) * math.sqrt(4 * variance / count)
    return Interval(math.exp(effect), math.exp(effect - reach), math.exp(effect + reach))


def _squares(values: Sequence[float]) -> float:
    mean = fmean(values)
    return sum((value - mean) ** 2 for value in values)


@functools.cache
def _student(error_rate: float, freedom: int) -> float:
    """The size that Student's t exceeds with this chance."""
    low, high = 0.0, math.pi / 2
    for _ in range(60):
        angle = (low + high) / 2
        low, high = (angle, high) if _within(angle, freedom) < 1 - error_rate else (low, angle)
    return math.sqrt(freedom) * math.tan(low)


def _within(angle: float, freedom: int) -> float:
    """The chance that |t| is below sqrt(freedom) * tan(angle), which is a finite series."""
    odd = freedom % 2
    total, term = 0.0, math.sin(angle) * math.cos(angle) ** odd
    for power in range(odd, freedom - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    return (angle + total) * 2 / math.pi if odd else total


def judge(interval: Interval, margin: float) -> Verdict:
    """A change must be both certain (the interval excludes 1) and larger than the margin."""
    limit = 1 + margin
    if interval.low > 1 and interval.ratio > limit:
        return "slower"
    if interval.high < 1 and interval.ratio < 1 / limit:
        return "faster"
    if interval.low >= 1 / limit and interval.high <= limit:
        return "same"
    return "inconclusive"
