"""Geometry for the SVG plots of loss, loss scale and throughput history."""

import itertools
import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ampsuite.results.formatting import memory, rate
from ampsuite.results.history.problems import started
from ampsuite.results.history.throughput import Measure, SpeedSeries
from ampsuite.results.records.schema import Curve
from ampsuite.results.site.markup import day

# The drawing area inside a plot's viewBox of 360 by 130.
LEFT, RIGHT, TOP, BOTTOM = 58, 352, 16, 108


@dataclass(frozen=True)
class Plot:
    version: str  # "broken" or "fixed"
    steps: int
    line: str
    skipped: str
    nonfinite: str
    high: str
    low: str
    summary: str


@dataclass(frozen=True)
class NightsPlot:
    title: str
    lines: dict[str, str]  # by precision
    suspects: list[tuple[str, str]]  # x, y
    high: str
    low: str
    first: str  # day
    last: str


_MEASURES: dict[Measure, str] = {
    "rate": "Samples a second",
    "calibrated": "The same, corrected for the machine's own speed",
    "speed_up": "Ratio to fp32",
    "memory": "Peak memory",
}


@dataclass(frozen=True)
class _Axis:
    low: float
    high: float
    log: bool

    def y(self, value: float) -> float:
        # Halved, since the span of two finite numbers may not be finite.
        low, high, at = (
            math.log(max(each, self.low)) if self.log else each / 2
            for each in (self.low, self.high, value)
        )
        share = (at - low) / (high - low) if high > low else 0.5
        return BOTTOM - share * (BOTTOM - TOP)


def plot_rows(curves: dict[str, Curve]) -> list[tuple[str, list[Plot]]]:
    """Loss, then loss scale. The plots in a row share both axes, broken before fixed."""
    versions = sorted(curves.items(), key=lambda item: item[0] != "broken")
    steps = max(max(len(curve.loss), len(curve.scale)) for _, curve in versions)
    rows = []
    for title, name in (("Loss", "loss"), ("Loss scale", "scale")):
        series = [(version, getattr(curve, name), curve.skipped) for version, curve in versions]
        if not any(values for _, values, _ in series):
            continue
        finite = [value for _, values, _ in series for value in values if value is not None]
        axis = _axis(finite, prefer_log=name == "scale")
        plots = [
            _plot(version, values, skipped, steps, axis, name == "scale")
            for version, values, skipped in series
        ]
        rows.append((f"{title} (log)" if axis.log else title, plots))
    return rows


def nights_plots(series: Sequence[SpeedSeries]) -> list[NightsPlot]:
    """One for each measure that was taken twice, with a line for each precision."""
    runs = sorted({id(r.run): r.run for s in series for r in s.readings}.values(), key=started)
    step = (RIGHT - LEFT) / len(runs)
    across = {id(run): f"{LEFT + (number + 0.5) * step:.0f}" for number, run in enumerate(runs)}
    calibrations = [r.figure.yardstick for s in series for r in s.readings if r.calibrated]
    found = []
    for measure, title in _MEASURES.items():
        unit = statistics.median(calibrations) if measure == "calibrated" and calibrations else 1
        points = {
            s: [(across[id(r.run)], v / unit) for r in s.readings if (v := getattr(r, measure))]
            for s in series
        }
        if max(map(len, points.values())) < 2:
            continue
        values = [value for line in points.values() for _, value in line]
        # Logarithmic and never narrow: a halving is as deep on every line, and noise looks small.
        axis = _Axis(min(values) / 1.5, max(values) * 1.5, log=True)
        drawn = {s: [(x, f"{axis.y(v):.0f}") for x, v in ps] for s, ps in points.items() if ps}
        words = memory if measure == "memory" else rate
        lines = {s.precision: f"M{' '.join(map(' '.join, ps))}h.1" for s, ps in drawn.items()}
        suspects = [
            ps[-1] for s, ps in drawn.items() if measure in [x.measure for x in s.suspicions]
        ]
        ends = words(axis.high), words(axis.low), day(runs[0]), day(runs[-1])
        found.append(NightsPlot(title, lines, suspects, *ends))
    return found


def _axis(values: list[float], prefer_log: bool) -> _Axis:
    low, high = min(values, default=0), max(values, default=0)
    smallest = min((value for value in values if value > 0), default=high)
    if low >= 0 and smallest < high and (prefer_log or (low > 0 and high > 1000 * low)):
        return _Axis(smallest, high, log=True)
    return _Axis(low, high, log=False)


def _plot(
    version: str,
    values: list[float | None],
    skipped: list[int],
    steps: int,
    axis: _Axis,
    say_end: bool,
) -> Plot:
    width = (RIGHT - LEFT) / steps
    line = []
    for finite, run in itertools.groupby(enumerate(values), key=lambda p: p[1] is not None):
        if finite:
            points = (f"{LEFT + (i + 0.5) * width:.0f} {axis.y(v or 0):.0f}" for i, v in run)
            line.append(f"M{' '.join(dict.fromkeys(points))}h.1")  # a lone point is a dot
    skips = sorted({step for step in skipped if 0 <= step < steps})
    missing = [step for step, value in enumerate(values) if value is None]
    summary = [f"{len(values)} step{'s' * (len(values) != 1)}" if values else "none recorded"]
    summary += [f"{len(skips)} skipped"] * bool(skips)
    summary += [f"{len(missing)} not finite"] * bool(missing)
    # The text of a result gives the loss as a mean over several steps, so no last one is given.
    if say_end and values and values[-1] is not None:
        summary.append(f"ends at {_short(values[-1])}")
    return Plot(
        version=version,
        steps=steps,
        line="".join(line),
        skipped=_bands(skips, width, TOP, BOTTOM),
        nonfinite=_bands(missing, width, TOP - 10, TOP - 5),
        high=_short(axis.high) if line else "",
        low=_short(axis.low) if line else "",
        summary=", ".join(summary),
    )


def _short(value: float) -> str:
    return f"{value:.0f}" if 100 <= abs(value) < 1e6 else f"{value:.3g}"


def _bands(steps: Iterable[int], width: float, top: int, bottom: int) -> str:
    """One rectangle for each unbroken run of steps."""
    bands = []
    for _, run in itertools.groupby(enumerate(steps), key=lambda pair: pair[1] - pair[0]):
        inside = [step for _, step in run]
        left, span = LEFT + inside[0] * width, max(len(inside) * width, 1)
        bands.append(f"M{left:.1f} {top}h{span:.1f}V{bottom}h-{span:.1f}z")
    return "".join(bands)
