"""The main table as CSV, JSON or Markdown, with a row for each result and for each timing."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ampsuite.results.formatting import one_line
from ampsuite.results.history.timeline import Timeline
from ampsuite.results.records.schema import ENVIRONMENT
from ampsuite.results.table.model import Table


class Row(NamedTuple):
    """None stands for what does not apply."""

    case: str
    id: str
    torch: str
    hardware: str
    evidence: str | None = None
    precision: str | None = None
    verdict: str | None = None
    samples_per_s: float | None = None  # as its own run measured it
    paired_samples_per_s: float | None = None  # comparable between releases
    reference: str | None = None  # the torch that the ratio is to
    step_time_ratio: float | None = None
    ratio_low: float | None = None
    ratio_high: float | None = None
    model: str | None = None
    batch: int | None = None
    channel: str | None = None
    reason: str | None = None  # why it was skipped, or what was not as expected


CSV_HEADER = ",".join(Row._fields)


def rows(table: Table) -> Iterator[Row]:
    for column in table.columns:
        yield from _results(table, column)
        yield from _timings(table, column)


def _row(column: Timeline, case: str, name: str) -> Row:
    environment = column.environment
    return Row(case, name, environment.torch, column.hardware, channel=environment.channel)


def _results(table: Table, column: Timeline) -> Iterator[Row]:
    # A run that broke or was cut short gets a row, or its absence would read as no failure.
    for problem in column.problems:
        yield _row(column, ENVIRONMENT, ENVIRONMENT)._replace(
            evidence=_evidence(column),
            verdict="error",
            reason=one_line(str(problem), 400),
        )
    for result in column.results.values():
        is_plain = result.ok and result.verdict != "unsupported"
        yield _row(column, result.case, result.id)._replace(
            evidence=result.evidence,
            precision=table.precision_of(result) or None,
            verdict=result.verdict,
            reason=None if is_plain else one_line(result.message, 400),
        )


def _timings(table: Table, column: Timeline) -> Iterator[Row]:
    for workload, speed in table.speeds[column].items():
        figure, ratio = speed.reading.figure, speed.to_reference
        row = _row(column, figure.case, workload.name)._replace(
            evidence=_evidence(column),
            precision=workload.precision,
            samples_per_s=figure.samples_per_s,
            paired_samples_per_s=speed.paired_rate and _rounded(speed.paired_rate),
            model=figure.size or None,
            batch=figure.batch or None,
        )
        if ratio and ratio.interval:
            row = row._replace(
                reference=ratio.old.torch,
                step_time_ratio=_rounded(ratio.interval.ratio),
                ratio_low=_rounded(ratio.interval.low),
                ratio_high=_rounded(ratio.interval.high),
            )
        yield row


def _evidence(column: Timeline) -> str:
    if column.is_profile:
        return "emulated"
    return "cpu" if column.environment.device == "cpu" else "gpu"


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")


def as_csv(table: Table) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(Row._fields)
    writer.writerows(map(_never_a_formula, row) for row in rows(table))
    return text.getvalue()


def _never_a_formula(value: object) -> object:
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value


def as_json(table: Table) -> str:
    return "[\n" + ",\n".join(json.dumps(row._asdict()) for row in rows(table)) + "\n]\n"


def as_markdown(table: Table) -> str:
    lines = [Row._fields, ["---"] * len(Row._fields), *(map(_as_text, row) for row in rows(table))]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _as_text(value: object) -> str:
    """An id's brackets stay as they are: only `](` or `][` would make them a link."""
    text = "" if value is None else one_line(str(value), 500)
    return re.sub(r"[\\`*_<>|&~$]|(?<=\])[(\[]", r"\\\g<0>", text)


FORMATS: dict[str, Callable[[Table], str]] = {
    "csv": as_csv,
    "json": as_json,
    "markdown": as_markdown,
}
