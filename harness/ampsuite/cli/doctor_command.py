"""`ampsuite doctor`."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from ampsuite.cli.output_files import JSON, claim_output, write_output

# Everything after the script's name is the script's own.
CONTEXT = {"allow_interspersed_args": False}


def command(
    script: Annotated[
        list[str],
        typer.Argument(
            metavar="SCRIPT [ARGS]...",
            help="A script, or a launcher such as torchrun, and its own arguments.",
        ),
    ],
    module: Annotated[
        bool, typer.Option("-m", help="SCRIPT names a module, as for python -m.")
    ] = False,
    json_file: Annotated[
        Path | None,
        typer.Option("--json", metavar="FILE", help="Also write the diagnosis as JSON."),
    ] = None,
    ignore: Annotated[
        list[str] | None,
        typer.Option(metavar="ID", help="Leave out this cause and its consequences. Repeatable."),
    ] = None,
    max_steps: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Stop the script after N optimizer steps."),
    ] = None,
    python: Annotated[
        Path | None,
        typer.Option(metavar="PATH", help="Run in this environment. Nothing is installed into it."),
    ] = None,
    emulate_cuda: Annotated[
        bool,
        typer.Option("--emulate-cuda", help="Run a CUDA script on the CPU, under CUDA's rules."),
    ] = False,
) -> None:
    """Run a training script unchanged, and name the root cause of its mixed-precision fault."""
    from ampsuite.diagnose.doctor import launch
    from ampsuite.diagnose.doctor.findings import check_ids
    from ampsuite.diagnose.doctor.render import render

    json_file = claim_output("--json", json_file, JSON)
    ignored = check_ids(part.strip() for each in ignore or () for part in each.split(","))
    interpreter = launch.interpreter(python)
    target = ["-m", script[0]] if module else [launch.script_path(script[0], interpreter)]

    arguments = [*target, *script[1:]]
    diagnosis, status = launch.diagnose(interpreter, arguments, max_steps, emulate_cuda)
    diagnosis = diagnosis.without(ignored)
    print(f"\n{render(diagnosis)}", file=sys.stderr)
    if json_file is not None:
        text = json.dumps({**diagnosis.to_json(), "exit_status": status}, indent=2) + "\n"
        write_output("--json", json_file, text)
    raise typer.Exit(1 if diagnosis.findings else status)
