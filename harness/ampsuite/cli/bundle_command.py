"""`ampsuite bundle`."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer


def command(
    folder: Annotated[Path, typer.Argument(help="The folder to make.")],
    python_version: Annotated[
        str, typer.Option(metavar="X.Y", help="The Python that will run it.")
    ] = f"{sys.version_info.major}.{sys.version_info.minor}",
    platform: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="If not this one, as in aarch64-manylinux_2_28."),
    ] = None,
) -> None:
    """Make a folder that runs the cases in a container or environment with no network."""
    from ampsuite.matrix.envs.bundle import make_bundle

    make_bundle(folder, python_version, platform)
    print(
        f"With Python {python_version} and your torch, run: python {shlex.quote(str(folder))} run"
    )
