"""The commands that read records: `report`, `compare` and `accept-sweep`."""

import json
import os
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from ampsuite.errors import UserError


def report(
    paths: Annotated[
        list[Path],
        typer.Argument(metavar="PATH...", help="Records, or folders of them.", readable=False),
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the site goes.")] = Path(
        "reports"
    ),
    accept: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Accepted changes, as for compare.")
    ] = None,
    form: Annotated[
        Literal["csv", "json", "markdown"] | None,
        typer.Option("--format", help="Print every result and timing, and build no site."),
    ] = None,
) -> None:
    """Merge records into a static site, at DIR/index.html.

    A file that cannot be read is named and left out, and the exit status is then 2.
    """
    from ampsuite.results.site.build import build_report, export_table

    if form:
        text, complaints = export_table(paths, form)
    else:
        text, complaints = f"Report: {out / 'index.html'}\n", build_report(paths, out, accept)
    for complaint in complaints:
        print(f"ampsuite: left out {complaint}", file=sys.stderr)
    sys.stdout.write(text)
    raise typer.Exit(2 if complaints else 0)


def compare(
    old: Annotated[
        str | None,
        typer.Argument(
            help="A record, a folder or RELEASE[@HARDWARE]. Default: the settings' first."
        ),
    ] = None,
    new: Annotated[
        str | None, typer.Argument(help="The same, for the later side. Default: their last.")
    ] = None,
    form: Annotated[
        Literal["text", "markdown", "json", "junit"],
        typer.Option("--format", help="How to print it."),
    ] = "text",
    json: Annotated[bool, typer.Option("--json", help="Short for --format json.")] = False,
    reports: Annotated[
        Path, typer.Option("--in", metavar="DIR", help="Where a release's records are looked up.")
    ] = Path("reports"),
    accept: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Changes that have been accepted.")
    ] = None,
    write_accepted: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Add the present findings to this file.")
    ] = None,
    reason: Annotated[
        str, typer.Option(metavar="TEXT", help="The reason that --write-accepted gives them.")
    ] = "Accepted with --write-accepted; no reason was given.",
    fail_on: Annotated[
        list[str] | None,
        typer.Option(metavar="KIND,...", help="What fails: blocking, stale, or kinds of change."),
    ] = None,
) -> None:
    """Say whether a move between two runs or releases is safe, and why. Exits 1 on a finding."""
    from ampsuite.results.formatting import one_line
    from ampsuite.results.gate import accepted, junit, render
    from ampsuite.results.gate.compare import compare_sides
    from ampsuite.results.gate.decision import Gate, parse_fail_on

    if not reason.strip():
        raise UserError("--reason is empty")
    kinds = parse_fail_on(fail_on or [])
    entries = accepted.accepted_by_team(accept, may_be_new=accept == write_accepted)
    diffs, unread = compare_sides(*_sides(old, new), reports)
    for problem in unread:
        print(f"ampsuite: {one_line(problem.detail, 900)}", file=sys.stderr)
    gate = Gate.of(diffs, entries, kinds)
    if write_accepted:
        if unread:
            raise UserError("nothing was accepted, since a record could not be read")
        earlier = accepted.accepted_by_team(write_accepted, may_be_new=True)
        # In an ASCII locale, the bytes of an argument arrive undecoded.
        entries = gate.accepting(earlier, os.fsencode(reason).decode(errors="replace"))
        accepted.save_accepted(write_accepted, entries)
        print(f"ampsuite: {write_accepted} accepts {len(entries)} in all", file=sys.stderr)
        gate = Gate.of(diffs, entries, kinds)
    formats = {
        "text": render.as_text,
        "markdown": render.as_markdown,
        "json": render.as_json,
        "junit": junit.as_junit,
    }
    print(formats["json" if json else form](gate))
    raise typer.Exit(2 if unread else int(not gate.passes))


def _sides(old: str | None, new: str | None) -> tuple[str, str]:
    from ampsuite.common.releases import release_names
    from ampsuite.common.settings import load_settings

    if old and new:
        return old, new
    listed = ",".join(load_settings().releases) if old is None else ""
    releases = release_names(listed) if listed else []
    if len(releases) < 2:
        raise UserError("name OLD and NEW, or list two releases under [tool.ampsuite]")
    return releases[0], releases[-1]


def accept_sweep(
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
            typer.echo(
                f"Left out, a sweep of torch {release} that is not complete: {why}", err=True
            )
            continue
        baseline = (before | after).get(sweep.hardware, known_findings.Baseline())
        after[sweep.hardware] = known_findings.accepted(baseline, sweep, release)
    if not after:
        refuse("none of these records has a complete sweep; make one with `ampsuite run --sweep`")
    for hardware, baseline in after.items():
        old = before.get(hardware, known_findings.Baseline()).findings.keys()
        added, removed = baseline.findings.keys() - old, old - baseline.findings.keys()
        path = known_findings.write_baseline(baseline, hardware, folder)
        print(f"{path}: {len(baseline.findings)} known, {len(added)} added, {len(removed)} removed")
    if folder.resolve() not in (read_by_runs.resolve(), known_findings.FOLDER.resolve()):
        setting = f"sweep-baselines = {json.dumps(str(folder))}"
        print(f"Runs will read it once [tool.ampsuite] in pyproject.toml has: {setting}")
