"""The few lines that end a run."""

import shlex
from collections import Counter

import pytest

from ampsuite.common.gpus import PROFILES
from ampsuite.common.paths import cases_root
from ampsuite.results.history.merge import History
from ampsuite.results.records.schema import ENVIRONMENT, Record, Sweep, SweepFinding
from ampsuite.results.table.model import Table
from ampsuite.results.table.terminal import table_lines
from ampsuite.runner.collection import NAMED_PATHS


def selection(config: pytest.Config) -> str:
    """The arguments that narrowed the run."""
    words = [word for case in config.option.case for word in ("--case", case)]
    for flag, expression in (("-k", config.option.keyword), ("-m", config.option.markexpr)):
        words += [flag, expression] if expression else []
    here = config.invocation_params.dir
    whole = (cases_root(), cases_root().parent, here, here / "cases")
    words += [path for path in config.stash[NAMED_PATHS] if (here / path).resolve() not in whole]
    return shlex.join(words)


def lines(record: Record) -> list[str]:
    environment, results = record.environment, record.results
    heading = f"torch {environment.torch} on {environment.hardware}"
    if results and results[0].id == ENVIRONMENT:
        cause = f" ({results[0].cause})" if results[0].cause else ""
        return [f"{heading}: error{cause}: {results[0].message}"]

    verdicts = Counter(result.verdict for result in results)
    evidence = Counter(result.evidence for result in results if result.verdict != "unsupported")
    shown = [f"{heading}{', partial' if record.partial else ''}: {_counts(verdicts)}"]
    shown.append(f"evidence: {_counts(evidence)}")
    if environment.gpu and environment.device in PROFILES:
        kernels = {True: "yes", False: "no", None: "a build without CUDA does not know"}
        shown.append(
            f"kernels in this wheel: {kernels[environment.gpu.kernels]}; "
            f"native: {', '.join(environment.gpu.native)}"
        )
    shown += [f"  {r.verdict}: {r.id}" for r in results if not r.ok]
    shown += [f"not run: {len(record.not_run)}"] if record.not_run else []
    shown += _sweep(record.sweep) if record.sweep else []
    return shown


def table(records: list[Record]) -> list[str]:
    """The main table, of one run's records."""
    made = Table(History(records))
    lines = table_lines(made, made.columns)
    return ["", *lines] if lines else []


def _sweep(sweep: Sweep) -> list[str]:
    known = sum(finding.known for finding in sweep.findings)
    shown = [
        f"sweep ({', '.join(sweep.modes)}): {sum(sweep.checked.values()):,} checked, "
        f"{sum(sweep.passed_over.values()):,} skipped; {len(sweep.new)} new, {known} known, "
        f"{len(sweep.unreviewed)} unreviewed, {len(sweep.gone)} gone"
    ]
    shown += [f"  unreviewed: {_name(f)}: {f.detail}" for f in sweep.unreviewed]
    shown += [f"  new: {_name(f)}: {f.detail}" for f in sweep.new]
    shown += [f"  gone: {name}" for name in sweep.gone]
    shown += [f"  incomplete: {problem}" for problem in sweep.problems]
    if sweep.new or sweep.unreviewed:
        shown.append("`ampsuite repro ID` prints a finding's script.")
        shown.append("`ampsuite accept-sweep RECORD` makes the findings known.")
    return shown


def _name(finding: SweepFinding) -> str:
    return finding.id + " (emulated)" * finding.emulated


def _counts(counter: Counter) -> str:
    return ", ".join(f"{count} {name}" for name, count in counter.most_common()) or "none"
