"""`ampsuite audit`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from ampsuite.cli.output_files import HTML, JSON, claim_outputs, write_output


def command(
    target: Annotated[
        str,
        typer.Argument(
            metavar="FILE:FUNCTION",
            help="Returns (model, loss) or (model, loss, optimizer). loss() runs one batch.",
        ),
    ],
    precision: Annotated[
        list[str] | None,
        typer.Option(metavar="fp16|bf16", help="Audit only this one. By default, both."),
    ] = None,
    json_file: Annotated[
        Path | None, typer.Option("--json", metavar="FILE", help="Also write all of it as JSON.")
    ] = None,
    html_file: Annotated[
        Path | None,
        typer.Option("--html", metavar="FILE", help="Also write a page with plots by layer."),
    ] = None,
    emulate_cuda: Annotated[
        bool, typer.Option("--emulate-cuda", help="Apply CUDA's cast policy on the CPU.")
    ] = False,
    timing_seconds: Annotated[
        float,
        typer.Option(min=0, help="Roughly the most to spend on time and memory. 0 skips them."),
    ] = 30.0,
    python: Annotated[
        Path | None,
        typer.Option(metavar="PATH", help="Run in this environment. Nothing is installed into it."),
    ] = None,
) -> None:
    """Tell whether a model is safe in 16 bits, what must stay in fp32, and whether it pays."""
    from ampsuite.diagnose.audit import launch, page
    from ampsuite.diagnose.audit.results import PRECISIONS, checked_precisions
    from ampsuite.diagnose.audit.target import audit_target, locate_target
    from ampsuite.diagnose.doctor.launch import interpreter

    json_file, html_file = claim_outputs(("--json", json_file, JSON), ("--html", html_file, HTML))
    file, function = locate_target(target)
    options: dict[str, Any] = {
        "precisions": checked_precisions(precision or PRECISIONS),
        "emulate_cuda": emulate_cuda,
        "timing_seconds": timing_seconds,
    }
    if python is None:
        report = audit_target(file, function, **options)
    else:
        report = launch.audit_in(interpreter(python), file, function, **options)
    print(report, flush=True)
    if json_file is not None:
        write_output("--json", json_file, json.dumps(report.to_json(), indent=2) + "\n")
    if html_file is not None:
        write_output("--html", html_file, page.as_html(report))
    raise typer.Exit(0 if report.safe else 1)
