"""`ampsuite explain`."""

import sys
from typing import Annotated

import typer

# A notebook's traceback begins with a row of dashes, which is not an option.
CONTEXT = {"ignore_unknown_options": True}


def command(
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
    from ampsuite.causes.ranking import explain
    from ampsuite.diagnose.explain import output, source

    arguments = text or ["-"]
    if arguments == ["-"] and sys.stdin.isatty():
        print("Paste the error, then press Ctrl-D on a new line.", file=sys.stderr)
    explanation = explain(source.read_pieces(arguments))
    shown = output.as_json(explanation) if json else output.as_text(explanation)
    encoding = sys.stdout.encoding or "utf-8"
    print(shown.encode(encoding, "replace").decode(encoding))
    raise typer.Exit(1 if explanation.is_a_finding else 0)
