"""`ampsuite inspect`."""

import enum
import sys
from pathlib import Path
from typing import Annotated

import typer

from ampsuite.errors import UserError


class Precision(str, enum.Enum):
    fp16 = "fp16"
    bf16 = "bf16"
    fp32 = "fp32"


def command(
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
    from ampsuite.diagnose.checkpoints.inspection import inspect_checkpoint
    from ampsuite.diagnose.checkpoints.output import as_json, as_text, printable

    try:
        inspection = inspect_checkpoint(checkpoint, precision.value if precision else None, fused)
    except UserError as error:
        raise UserError(printable(str(error))) from None
    print(as_json(inspection) if json else as_text(inspection))
    for problem in inspection.unreadable:
        print(f"ampsuite: {printable(problem)}", file=sys.stderr)
    raise typer.Exit(1 if inspection.findings else 2 if inspection.unreadable else 0)
