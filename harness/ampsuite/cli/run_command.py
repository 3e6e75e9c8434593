import argparse
from pathlib import Path
from typing import Annotated

import typer

from ampsuite.cli.case_options import Cases
from ampsuite.cli.output_files import JUNIT, claim_output

CONTEXT = {"allow_extra_args": True, "ignore_unknown_options": True}


def command(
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
    throughput: Annotated[bool, typer.Option(help="Time the fixed forms.")] = True,
    report: Annotated[bool, typer.Option(help="Build the report.")] = True,
    out: Annotated[Path, typer.Option(help="For records and the report.")] = Path("reports"),
) -> None:
    """Run the cases, in parallel, and write a record and the report.

    --sweep also looks for bugs that no case knows. --sweep=eager,func picks among its modes:
    eager, compile, export, func, checkpoint and distributed. --subjects GLOB narrows it.

    Other arguments go to pytest: -k EXPRESSION, -n WORKERS, -v, or paths to run alone.
    """
    from ampsuite.runner.launch import run_cases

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
