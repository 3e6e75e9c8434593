"""What `matrix` and `ab` print at their end."""

import itertools
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from ampsuite.common.releases import release_order
from ampsuite.common.text import counted
from ampsuite.results.formatting import one_line
from ampsuite.results.gate.accepted import accepted_by_team
from ampsuite.results.gate.changes import Change, changes
from ampsuite.results.gate.decision import outstanding_in
from ampsuite.results.history.merge import History
from ampsuite.results.history.problems import (
    broken_environment,
    is_gpu_profile,
    ran_something,
    record_problem,
)
from ampsuite.results.history.timeline import hardware_of
from ampsuite.results.records.schema import Comparison, Environment, Ratio, Record, Sweep
from ampsuite.results.table.model import Table as MainTable
from ampsuite.results.table.terminal import table_lines

_Row = tuple[str, Record]  # with its label
_COUNTED = ("reproduced", "absent", "unsupported")
_LISTED = 10  # unexpected results of one run

_STYLES = {"slower": "bold red", "faster": "green", "inconclusive": "yellow", "error": "red"}


def tally(records: Sequence[Record]) -> str:
    """One line on a finished task, such as "80 absent, 95 reproduced"."""
    if problem := next(filter(None, map(_problem_text, records)), None):
        return f"error: {problem}"
    counts = Counter[str](result.verdict for record in records for result in record.results)
    counts.update(each.verdict for r in records if r.comparison for each in r.comparison.ratios)
    verdicts = ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())
    return "; ".join([verdicts, *(_sweep_tally(r.sweep) for r in records if r.sweep)])


def print_summary(by_target: Mapping[str | Path, Sequence[Record]]) -> None:
    """The main table, a row for each run, what changed between releases, and what went wrong."""
    console = Console(markup=False, highlight=False, emoji=False)
    rows = [
        (_label(target, record), record) for target in by_target for record in by_target[target]
    ]
    ordinary = [
        (label, r) for label, r in rows if not (r.comparison or is_gpu_profile(r.environment))
    ]
    table = MainTable(History(record for _, record in rows))
    for hardware, columns in table.by_hardware.items():
        if not columns[0].is_profile and (lines := table_lines(table, columns)):
            on = f"torch {columns[0].label} on" if len(columns) == 1 else "By torch release, on"
            console.print("", one_line(f"{on} {hardware}"), *lines, sep="\n", soft_wrap=True)
    console.print(_runs_table(ordinary))
    if profiles := [row for row in rows if is_gpu_profile(row[1].environment)]:
        console.print("Kernels in the wheel, by GPU profile (emulated: no GPU ran anything)")
        console.print(_profiles_table(profiles))
    for line in (*_between_releases([record for _, record in ordinary]), *_problems(rows)):
        console.print(line, soft_wrap=True)


def _sweep_tally(sweep: Sweep) -> str:
    counts = f"{len(sweep.new)} new, {len(sweep.unreviewed)} unreviewed, {len(sweep.gone)} gone"
    return f"sweep: {counted(len(sweep.findings), 'finding')}, {counts}"


def _problem_text(record: Record) -> str | None:
    problem = record_problem(record)
    if problem is None:
        return None
    return one_line(problem.detail if problem.kind == "environment" else str(problem), 900)


def _unexpected(record: Record) -> list[str]:
    def words(change: Change) -> str:
        if change.kind == "unchecked":
            return "was not checked"
        return "is new" if change.sweep else change.new or change.kind

    found = [] if record.comparison else outstanding_in(record, accepted_by_team(None))
    return [f"{change.id} {words(change)}: {change.detail}" for change in found]


def _label(target: str | Path, record: Record) -> str:
    """The torch that ran, and the target that was asked for if that is not obvious from it."""
    torch = record.environment.torch
    plain = isinstance(target, str) and torch.startswith(target)
    return one_line(torch if plain else f"{torch} ({target})")


def _runs_table(rows: Sequence[_Row]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in ("torch", "device", *_COUNTED, "emulated", "outcome"):
        numeric = heading in (*_COUNTED, "emulated")
        table.add_column(heading, justify="right" if numeric else "left", overflow="fold")
    for label, record in rows:
        counts: Counter[str] = Counter(result.verdict for result in record.results)
        emulated = sum(
            r.evidence == "emulated" and r.verdict != "unsupported" for r in record.results
        )
        unexpected = len(_unexpected(record))
        outcome = (
            "error" if _problem_text(record) else f"{unexpected} not ok" if unexpected else "ok"
        )
        figures = [str(count) for count in (*(counts[verdict] for verdict in _COUNTED), emulated)]
        table.add_row(
            label,
            one_line(hardware_of(record.environment)),
            *(["-"] * len(figures) if broken_environment(record) else figures),
            outcome,
            style=None if outcome == "ok" else "red",
        )
    return table


def _profiles_table(rows: Sequence[_Row]) -> Table:
    answers: dict[str, dict[str, str]] = defaultdict(dict)
    native: dict[str, list[str]] = defaultdict(list)
    for label, record in rows:
        gpu, profile = record.environment.gpu, record.environment.device
        assert gpu is not None
        answer = {True: "yes", False: "NO", None: "unknown"}[gpu.kernels]
        answers[label][profile] = "error" if _problem_text(record) else answer
        native[profile] = gpu.native or native[profile]
    table = Table("torch", *native, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for torch, row in answers.items():
        table.add_row(torch, *(row.get(profile, "") for profile in native))
    table.add_section()
    table.add_row("native", *("\n".join(precisions) for precisions in native.values()))
    return table


def _between_releases(records: Sequence[Record]) -> Iterator[str]:
    """The known failures that begin or are fixed from each release to the next."""
    by_hardware = defaultdict(list)
    for record in sorted(records, key=lambda record: release_order(record.environment.release)):
        if not _problem_text(record):
            by_hardware[hardware_of(record.environment)].append(record)
    for old, new in itertools.chain(*map(itertools.pairwise, by_hardware.values())):
        known = [change for change in changes(old, new) if change.known and not change.sweep]
        for kind, words in (
            ("regressed", "known failures begin"),
            ("vanished", "known failures are fixed"),
        ):
            if cases := sorted({change.case for change in known if change.kind == kind}):
                step = f"{old.environment.release} -> {new.environment.release}"
                where = f" on {hardware_of(new.environment)}" if len(by_hardware) > 1 else ""
                yield one_line(f"{step}{where}, {words}: {', '.join(cases)}", 900)


def _problems(rows: Sequence[_Row]) -> Iterator[str]:
    reported = set()
    for label, record in rows:
        name = f"torch {label} on {one_line(hardware_of(record.environment))}"
        problem = _problem_text(record)
        if problem and (label, problem) not in reported:  # and not again for each profile
            reported.add((label, problem))
            answer = (
                "no full answer"
                if ran_something(record) or record.comparison
                else "no verdict on torch"
            )
            yield f"{name}: error, and {answer}: {problem}"
        if record.sweep:
            yield f"{name}: {_sweep_tally(record.sweep)}"
        unexpected = _unexpected(record)
        yield from (one_line(f"{name}: {line}", 300) for line in unexpected[:_LISTED])
        if len(unexpected) > _LISTED:
            yield f"{name}: and {len(unexpected) - _LISTED} more, in the report"


def print_comparison(new: Environment, comparison: Comparison) -> None:
    """The result of `ab`. `new` is the environment of its record."""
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
