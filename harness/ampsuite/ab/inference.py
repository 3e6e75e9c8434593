"""From block timings to a verdict.

Two fresh processes running identical code differ by more than two blocks of one process do (memory
layout, allocator state), so each process is reduced to one figure and only those are tested.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy import stats

Verdict = Literal["slower", "faster", "same", "inconclusive"]

# The share of a process's blocks that is dropped at each end, as disturbed.
_TRIM = 0.1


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


def summarize(rounds: Sequence[Sequence[float]]) -> list[float]:
    """One step time for each process, from `rounds[round][process]`.

    What a round's blocks have in common is the machine's mood at that moment. It is taken out
    first, so that a block is trimmed for being odd in its round and not for a slow round.
    """
    logs = np.log(rounds)
    mood = np.median(logs, axis=1, keepdims=True)
    figures = stats.trim_mean(logs - mood, _TRIM) + stats.trim_mean(mood, _TRIM)
    return [float(each) for each in np.exp(figures)]


def estimate(waves: Sequence[Wave], error_rate: float) -> Interval:
    """New over base, with Student's interval for a randomized block design on log times.

    Each wave is a block, so drift between waves cancels. With one process a side in each wave
    this is the paired t interval, and with one wave it is the two-sample one.
    """
    logs = np.log([[wave.base, wave.new] for wave in waves])
    logs -= logs.mean(axis=(1, 2), keepdims=True)
    sides = logs.mean(axis=(0, 2), keepdims=True)
    freedom = logs.size - len(waves) - 1
    variance = float(((logs - sides) ** 2).sum()) / freedom
    effect = float(sides[0, 1, 0] - sides[0, 0, 0])
    reach = stats.t.isf(error_rate / 2, freedom) * math.sqrt(4 * variance / logs.size)
    return Interval(math.exp(effect), math.exp(effect - reach), math.exp(effect + reach))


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
