"""An audit as one HTML file, with plots of each layer's range and error."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jinja2

from ampsuite import __version__
from ampsuite.diagnose.audit import report as say
from ampsuite.diagnose.audit.report import AuditReport
from ampsuite.diagnose.audit.results import LARGEST, LayerRange, PrecisionAudit

_MOST_TICKS = 6
_MOST_DECADES = 12
_ABOVE_THE_AXIS = -7


@dataclass(frozen=True)
class Dot:
    x: float  # in percent of the plot, as are all positions
    y: float
    style: str
    title: str


@dataclass(frozen=True)
class LayerChart:
    title: str
    dots: list[Dot]
    ticks: list[tuple[float, str]]
    limit: float | None
    legend: dict[str, str]  # by style


def as_html(report: AuditReport) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("ampsuite.diagnose.audit", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    template = environment.get_template("page.html")
    return template.render(report=report, say=say, charts=_charts, version=__version__)


def _charts(found: PrecisionAudit) -> list[LayerChart]:
    kept = set(found.keep_in_fp32)
    ranges = [
        (index, "kept" if each.name in kept else "plain" if each.headroom else "wide", each.peak)
        for index, each in enumerate(found.layers)
    ]
    stands = "plain" if found.safe else "kept"
    errors = [
        (index, style, error)
        for index, each in enumerate(found.layers)
        for style, error in ((stands, each.error), ("planned", each.planned_error))
        if error
    ]
    limit = LARGEST["fp16"] if found.name == "fp16" else None
    in_range = {
        "plain": f"in {found.name}",
        "kept": "kept in fp32",
        "wide": f"no {found.name} work",
    }
    in_error = {stands: "as it stands", "planned": "with the plan", "broken": "not finite"}
    drawn = [
        _chart("Largest value", found.layers, ranges, say.number, in_range, limit),
        _chart("Error of the output against fp32", found.layers, errors, say.percent, in_error),
    ]
    return [each for each in drawn if each.dots]


def _chart(
    title: str,
    layers: Sequence[LayerRange],
    values: Sequence[tuple[int, str, float]],
    spell: Callable[[float], str],
    legend: dict[str, str],
    limit: float | None = None,
) -> LayerChart:
    """Places one dot for each (layer's index, style, value), on a logarithmic axis."""
    logs = [math.log10(value) for *_, value in values if 0 < value < math.inf]
    logs += [math.log10(limit)] if limit else []
    top = math.floor(max(logs, default=0)) + 1
    bottom = max(math.floor(min(logs, default=0)), top - _MOST_DECADES)

    def y(value: float) -> float:
        if not math.isfinite(value):
            return _ABOVE_THE_AXIS
        return round(100 * min(max((top - math.log10(value)) / (top - bottom), 0), 1), 2)

    dots = [
        Dot(
            round(100 * (index + 0.5) / len(layers), 2),
            y(value),
            style if math.isfinite(value) else "broken",
            f"{say.layer(layers[index].name)}: {spell(value)}",
        )
        for index, style, value in values
        if value > 0
    ]
    dots.sort(key=lambda dot: dot.style == "kept")  # on top
    decades = range(top, bottom - 1, -math.ceil((top - bottom) / _MOST_TICKS))
    ticks = [(y(10.0**each), spell(10.0**each)) for each in decades]
    used = {style: text for style, text in legend.items() if any(d.style == style for d in dots)}
    return LayerChart(title, dots, ticks, y(limit) if limit else None, used)
