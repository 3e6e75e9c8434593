"""`ampsuite accept-sweep`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from ampsuite.errors import UserError


def command(
    records: Annotated[list[Path], typer.Argument(help="Records, or folders of them.")],
    into: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="The folder of baselines. Default: the one that runs read."
        ),
    ] = None,
) -> None:
    """Make the findings of recorded sweeps the known ones, for their releases and hardware."""
    from ampsuite.results.baselines import known_findings
    from ampsuite.results.records.read import read_records

    def refuse(problem: str) -> None:
        raise UserError(f"nothing was accepted: {problem}")

    read_by_runs = known_findings.project_baselines()
    folder = into or read_by_runs
    before = known_findings.baselines(folder)
    after: dict[str, known_findings.Baseline] = {}
    # The newest record of a release has the last word.
    for record in sorted(read_records(records, refuse), key=lambda each: each.started):
        sweep, release = record.sweep, record.environment.release
        if sweep is None:
            continue
        if sweep.problems or sweep.selection:
            why = sweep.problems[0] if sweep.problems else f"it took only {sweep.selection!r}"
            typer.echo(f"Left out, a sweep of torch {release} that is not whole: {why}", err=True)
            continue
        baseline = (before | after).get(sweep.hardware, known_findings.Baseline())
        after[sweep.hardware] = known_findings.accepted(baseline, sweep, release)
    if not after:
        refuse("none of these records has a whole sweep; make one with `ampsuite run --sweep`")
    for hardware, baseline in after.items():
        old = before.get(hardware, known_findings.Baseline()).findings.keys()
        added, removed = baseline.findings.keys() - old, old - baseline.findings.keys()
        path = known_findings.write_baseline(baseline, hardware, folder)
        print(f"{path}: {len(baseline.findings)} known, {len(added)} added, {len(removed)} removed")
    if folder.resolve() not in (read_by_runs.resolve(), known_findings.FOLDER.resolve()):
        setting = f"sweep-baselines = {json.dumps(str(folder))}"
        print(f"Runs will read it once [tool.ampsuite] in pyproject.toml has: {setting}")
