"""The `ampsuite` command.

Each subcommand is a function in one of the modules here, and is registered in `build_app`. It
parses options and prints. It imports the package that does the work only when it is called, so
that `--help` is fast and a command that needs no torch never imports it.
"""

import io
import sys
from typing import Annotated

import typer

from ampsuite import __version__
from ampsuite.cli import cases, diagnose, matrix, results
from ampsuite.errors import UserError


def _print_version(asked: bool) -> None:
    if asked:
        print(f"ampsuite {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Reproduce, track and diagnose PyTorch mixed-precision failures.

    Exit status: 0 all as expected, 1 a finding, 2 bad input or a broken environment.
    """


def build_app() -> typer.Typer:
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
    app.callback()(_options)
    app.command(context_settings=cases.RUN_CONTEXT)(cases.run)
    app.command("list")(cases.list_cases)
    app.command()(cases.repro)
    app.command(context_settings=matrix.MATRIX_CONTEXT)(matrix.matrix)
    app.command()(results.report)
    app.command()(results.compare)
    app.command()(matrix.bisect)
    app.command()(matrix.ab)
    app.command()(matrix.bundle)
    app.command()(diagnose.audit)
    app.command(context_settings=diagnose.DOCTOR_CONTEXT)(diagnose.doctor)
    app.command(context_settings=diagnose.EXPLAIN_CONTEXT)(diagnose.explain)
    app.command()(diagnose.inspect)
    app.command()(results.accept_sweep)
    return app


def print_any_text() -> None:
    """What the locale cannot encode is printed as an escape, so that no output ends a command."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def main() -> None:
    print_any_text()
    try:
        build_app()(prog_name="ampsuite")
    except UserError as error:
        print(f"ampsuite: {error}", file=sys.stderr)
        sys.exit(2)
