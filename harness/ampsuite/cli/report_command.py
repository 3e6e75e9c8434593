"""`ampsuite report`."""

import sys
from pathlib import Path
from typing import Annotated, Literal

import typer


def command(
    paths: Annotated[
        list[Path],
        typer.Argument(metavar="PATH...", help="Records, or folders of them.", readable=False),
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the site goes.")] = Path(
        "reports"
    ),
    accept: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Accepted changes, as for compare.")
    ] = None,
    form: Annotated[
        Literal["csv", "json", "markdown"] | None,
        typer.Option("--format", help="Print every result and timing, and build no site."),
    ] = None,
) -> None:
    """Merge records into a static site, at DIR/index.html.

    A file that cannot be read is named and left out, and the exit status is then 2.
    """
    from ampsuite.results.site.build import build_report, export_table

    if form:
        text, complaints = export_table(paths, form)
    else:
        text, complaints = f"Report: {out / 'index.html'}\n", build_report(paths, out, accept)
    for complaint in complaints:
        print(f"ampsuite: left out {complaint}", file=sys.stderr)
    sys.stdout.write(text)
    raise typer.Exit(2 if complaints else 0)
