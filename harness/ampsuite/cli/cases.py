"""The commands that work on the cases in this environment: `run`, `list` and `repro`."""

import argparse
import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from ampsuite.cli.options import Cases, Records, adopt_cases, finding_script
from ampsuite.cli.output_files import JUNIT, claim_output
from ampsuite.errors import UserError

RUN_CONTEXT = {"allow_extra_args": True, "ignore_unknown_options": True}


def run(
    context: typer.Context,
    device: Annotated[str, typer.Option(help="auto, cpu or cuda.")] = "auto",
    gpu: Annotated[
        str | None,
        typer.Option(help="Profiles to emulate: k80,v100, or all, or cuda-rules."),
    ] = None,
    case: Annotated[
        list[str] | None, typer.Option(help="One case, or one result's id. May be repeated.")
    ] = None,
    cases: Cases = None,
    slow: Annotated[bool, typer.Option("--slow", help="Also run the slow scenarios.")] = False,
    throughput: Annotated[bool, typer.Option(help="Measure throughput.")] = True,
    report: Annotated[bool, typer.Option(help="Build the report.")] = True,
    out: Annotated[Path, typer.Option(help="For records and the report.")] = Path("reports"),
) -> None:
    """Run the cases, in parallel, and write a record and the report.

    --sweep also looks for bugs that no case knows. --sweep=eager,func picks among its modes:
    eager, compile, export, func, checkpoint and distributed. --subjects GLOB narrows it.

    Other arguments go to pytest: -k EXPRESSION, -n WORKERS, -v, or paths to run alone.
    """
    from ampsuite.runner.entry import run_cases

    claim_output("--junitxml", _junit_file(context.args), JUNIT)
    arguments = [f"--device={device}", f"--out={out}", *(f"--case={name}" for name in case or [])]
    arguments += [f"--cases={folder}" for folder in cases or []]
    arguments += [] if gpu is None else [f"--gpu={gpu}"]
    flags = {"--slow": slow, "--no-throughput": not throughput, "--no-report": not report}
    arguments += [flag for flag, given in flags.items() if given]
    raise typer.Exit(run_cases([*arguments, *context.args]))


def _junit_file(for_pytest: list[str]) -> Path | None:
    """pytest would overwrite whatever is there, and leave it if the run is refused."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--junitxml", "--junit-xml", nargs="?", type=Path)
    file: Path | None = parser.parse_known_args(for_pytest)[0].junitxml
    return file and file.expanduser()


def list_cases(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    cases: Cases = None,
) -> None:
    """List the cases, with their causes and sources."""
    from ampsuite.runner.environment import require_torch

    adopt_cases(cases)
    require_torch()
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    from ampsuite.common.paths import case_files, case_id, own_folders
    from ampsuite.runner.loading import describe, require_case, trials

    found, complaints = [], []
    for path in case_files(own_folders()):
        try:
            require_case(path)
        except UserError as error:
            complaints.append(f"ampsuite: {error}")
        else:
            found.append((path, describe(path)))
    if as_json:
        listed = [
            {
                "case": case_id(path),
                "causes": sorted({trial.cause for trial in trials(path) if trial.cause}),
                "sources": text.sources,
                "family": text.family,
                "title": text.title,
                "ids": [trial.id for trial in trials(path)],
            }
            for path, text in found
        ]
        print(json.dumps(listed, indent=2))
    else:
        table = Table(box=None, pad_edge=False)
        table.add_column("family", no_wrap=True)
        table.add_column("case", no_wrap=True)
        table.add_column("what it shows")
        for path, text in found:
            table.add_row(Text(text.family), Text(case_id(path)), Text(text.title))
        console = Console()
        (console if console.is_terminal else Console(width=200)).print(table)
    if complaints:
        print("\n".join(complaints), file=sys.stderr)
        raise typer.Exit(2)


def repro(
    result_id: Annotated[
        str,
        typer.Argument(
            metavar="ID",
            help="A case, one result such as 'fused-adam[unfused-group]', or a sweep's finding.",
        ),
    ],
    fixed: Annotated[
        bool, typer.Option("--fixed/--broken", help="Which of the two versions to print.")
    ] = False,
    cases: Cases = None,
    records: Records = Path("reports"),
) -> None:
    """Print a stand-alone script of a case or a finding, which needs only torch's own libraries."""
    from ampsuite.common.paths import own_folders
    from ampsuite.runner.environment import require_torch

    adopt_cases(cases)
    if found := finding_script(result_id, records, own_folders()):
        if fixed:
            raise UserError("a finding has one script, with its reference in it, so drop --fixed")
        print(found, end="")
        return
    require_torch()
    from ampsuite.runner.scripts.build import script

    print(script(result_id, fixed), end="")
