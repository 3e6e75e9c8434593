"""The commands that look at a user's own work: `audit`, `doctor`, `explain` and `inspect`."""

import contextlib
import enum
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ampsuite.cli.options import interpreter
from ampsuite.cli.output_files import HTML, JSON, claim_output, claim_outputs, write_output
from ampsuite.errors import UserError

if TYPE_CHECKING:
    from ampsuite.diagnose.audit.report import AuditReport

_SECONDS_TO_STOP = 30  # for an interrupted audit, which cannot stop inside a kernel


def audit(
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
    from ampsuite.diagnose.audit import page
    from ampsuite.diagnose.audit.report import details_text
    from ampsuite.diagnose.audit.results import PRECISIONS, checked_precisions
    from ampsuite.diagnose.audit.target import locate_target

    json_file, html_file = claim_outputs(("--json", json_file, JSON), ("--html", html_file, HTML))
    file, function = locate_target(target)
    options: dict[str, Any] = {
        "precisions": checked_precisions(precision or PRECISIONS),
        "emulate_cuda": emulate_cuda,
        "timing_seconds": timing_seconds,
    }
    arguments = str(file), function, options
    report = _audit_here(*arguments) if python is None else _audit_in(python, *arguments)
    print(details_text(report), flush=True)
    if json_file is not None:
        write_output("--json", json_file, json.dumps(report.to_json(), indent=2) + "\n")
    if html_file is not None:
        write_output("--html", html_file, page.as_html(report))
    raise typer.Exit(130 if report.interrupted else 0 if report.safe else 1)


def _audit_here(file: str, function: str, options: dict[str, Any]) -> "AuditReport":
    from ampsuite.diagnose.audit.report import verdicts_text
    from ampsuite.diagnose.audit.target import TargetAudit

    target = TargetAudit(file, function, options)
    print(verdicts_text(target.judge()), flush=True)
    return target.finish()


def _audit_in(python: Path, file: str, function: str, options: dict[str, Any]) -> "AuditReport":
    from ampsuite.common.remote import Remote, RemoteError
    from ampsuite.diagnose.audit.report import verdicts_text

    factory = "ampsuite.diagnose.audit.target:TargetAudit"
    target = Remote(interpreter(python), factory, file, function, options, quiet=False)
    try:
        report: AuditReport = target.call("judge")
        print(verdicts_text(report), flush=True)
        try:
            report = target.call("finish")
        except KeyboardInterrupt:
            # Ctrl-C reaches the child too, which answers with what it has. If not, the verdicts do.
            with contextlib.suppress(RemoteError, KeyboardInterrupt):
                report = target.receive(_SECONDS_TO_STOP)
        return report
    except RemoteError as error:
        raise UserError(f"the audit did not finish: {error}") from None
    finally:
        target.close()


# Everything after the script's name is the script's own.
DOCTOR_CONTEXT = {"allow_interspersed_args": False}


def doctor(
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
    from ampsuite.diagnose.doctor.diagnosis import check_ids, render

    json_file = claim_output("--json", json_file, JSON)
    ignored = check_ids(part.strip() for each in ignore or () for part in each.split(","))
    executable = interpreter(python)
    target = ["-m", script[0]] if module else [launch.script_path(script[0], executable)]

    arguments = [*target, *script[1:]]
    diagnosis, status = launch.diagnose(executable, arguments, max_steps, emulate_cuda)
    diagnosis = diagnosis.without(ignored)
    print(f"\n{render(diagnosis)}", file=sys.stderr)
    if json_file is not None:
        text = json.dumps({**diagnosis.to_json(), "exit_status": status}, indent=2) + "\n"
        write_output("--json", json_file, text)
    raise typer.Exit(diagnosis.exit_status(status))


# A notebook's traceback begins with a row of dashes, which is not an option.
EXPLAIN_CONTEXT = {"ignore_unknown_options": True}


def explain(
    text: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="TEXT | FILE | -",
            help="An error's text, a log file of any size, or - for standard input (the default).",
            show_default=False,
        ),
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print JSON, with every cause.")] = False,
) -> None:
    """Name the likely causes of an error, traceback or log.

    Exit status: 1 if a symptom of a fault is recognised, 0 if none is, 2 on bad input.
    """
    from ampsuite.diagnose.explain.explanation import as_json, as_text, explain
    from ampsuite.diagnose.explain.inputs import read_pieces

    arguments = text or ["-"]
    if arguments == ["-"] and sys.stdin.isatty():
        print("Paste the error, then press Ctrl-D on a new line.", file=sys.stderr)
    explanation = explain(read_pieces(arguments))
    shown = as_json(explanation) if json else as_text(explanation)
    encoding = sys.stdout.encoding or "utf-8"
    print(shown.encode(encoding, "replace").decode(encoding))
    raise typer.Exit(1 if explanation.is_a_finding else 0)


class Precision(str, enum.Enum):
    fp16 = "fp16"
    bf16 = "bf16"
    fp32 = "fp32"


def inspect(
    checkpoint: Annotated[
        Path, typer.Argument(help="A torch.save or safetensors file, or a checkpoint's folder.")
    ],
    precision: Annotated[
        Precision | None,
        typer.Option(help="The run's precision, where the checkpoint does not state it."),
    ] = None,
    fused: Annotated[
        bool, typer.Option("--fused", help="The run will resume with a fused optimizer.")
    ] = False,
    json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Find what in a checkpoint will break a resumed run. Its pickled code is never run."""
    from ampsuite.common.text import printable
    from ampsuite.diagnose.checkpoints.inspection import as_json, as_text, inspect_checkpoint

    try:
        inspection = inspect_checkpoint(checkpoint, precision.value if precision else None, fused)
    except UserError as error:
        raise UserError(printable(str(error))) from None
    print(as_json(inspection) if json else as_text(inspection))
    for problem in inspection.unreadable:
        print(f"ampsuite: {printable(problem)}", file=sys.stderr)
    raise typer.Exit(1 if inspection.findings else 2 if inspection.unreadable else 0)
