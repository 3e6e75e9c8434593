"""The `ampsuite` command. Each module here is one subcommand, and imports its work lazily."""

import importlib
import io
import sys
from typing import Annotated

import typer

from ampsuite import __version__
from ampsuite.errors import UserError

COMMANDS = (
    *("run", "list", "repro", "matrix", "report", "compare", "bisect", "ab", "bundle"),
    *("audit", "doctor", "explain", "inspect", "accept-sweep"),
)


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
    for name in COMMANDS:
        module = importlib.import_module(f"{__name__}.{name.replace('-', '_')}_command")
        app.command(name, context_settings=getattr(module, "CONTEXT", None))(module.command)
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
