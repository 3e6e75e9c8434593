"""A comparison as the terminal shows it."""

import statistics
from collections.abc import Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from ampsuite.results.records.model import Comparison, Environment, Ratio

_STYLES = {"slower": "bold red", "faster": "green", "inconclusive": "yellow", "error": "red"}


def print_comparison(new: Environment, comparison: Comparison) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 200  # a log has no right edge
    console.print(f"Step time of torch {new.torch} over {comparison.base.torch}, on {new.hardware}")
    figures = ("base ms", "new ms", "ratio", "interval", "n")
    table = Table(
        Column("workload", overflow="fold"),
        *(Column(name, justify="right", no_wrap=True) for name in figures),
        Column("verdict", no_wrap=True),
        box=None,
        pad_edge=False,
    )
    for row in comparison.ratios:
        verdict = Text(row.verdict, _STYLES.get(row.verdict, ""))
        table.add_row(Text(row.workload), *_figures(row), verdict)
    console.print(table)
    notes = [
        f"n is processes a side. The intervals hold together with {comparison.confidence:.0%} "
        f'confidence; "same" is within {comparison.margin * 100:g}%.',
        *(f"{row.workload}: {row.message}" for row in comparison.ratios if row.message),
    ]
    if any(row.verdict == "inconclusive" and row.ratio for row in comparison.ratios):
        notes.append("More --looks and a longer --time-limit narrow an inconclusive interval.")
    if comparison.base.python != new.python:
        notes.append(
            f"Python differs too ({comparison.base.python} and {new.python}), "
            "so a change need not be torch's."
        )
    if new.device == "cpu":
        notes.append("CPU timings tell nothing about a GPU.")
    console.print("\n".join(notes), soft_wrap=True)


def _figures(row: Ratio) -> list[str]:
    if row.ratio is None:
        return ["-"] * 5
    return [
        _milliseconds(row.base_seconds),
        _milliseconds(row.new_seconds),
        f"{row.ratio:.3f}",
        f"{row.low:.3f}-{row.high:.3f}",
        str(len(row.base_seconds)),
    ]


def _milliseconds(seconds: Sequence[float]) -> str:
    value = statistics.geometric_mean(seconds) * 1000
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"
