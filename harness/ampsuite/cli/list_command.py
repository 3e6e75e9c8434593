import json
import sys
from typing import Annotated

import typer

from ampsuite.cli.case_options import Cases, adopt_cases
from ampsuite.errors import UserError


def command(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    cases: Cases = None,
) -> None:
    """List the cases, with their causes and sources."""
    from ampsuite.runner.environment import require_torch

    adopt_cases(cases)
    require_torch()
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    from ampsuite.common.paths import case_files, case_id, own_folders
    from ampsuite.runner.loading import describe, require_case, trials

    found, complaints = [], []
    for path in case_files(own_folders()):
        try:
            require_case(path)
        except UserError as error:
            complaints.append(f"ampsuite: {error}")
        else:
            found.append((path, describe(path)))
    if as_json:
        listed = [
            {
                "case": case_id(path),
                "causes": sorted({trial.cause for trial in trials(path) if trial.cause}),
                "sources": text.sources,
                "family": text.family,
                "title": text.title,
                "ids": [trial.id for trial in trials(path)],
            }
            for path, text in found
        ]
        print(json.dumps(listed, indent=2))
    else:
        table = Table(box=None, pad_edge=False)
        table.add_column("family", no_wrap=True)
        table.add_column("case", no_wrap=True)
        table.add_column("what it shows")
        for path, text in found:
            table.add_row(Text(text.family), Text(case_id(path)), Text(text.title))
        console = Console()
        (console if console.is_terminal else Console(width=200)).print(table)
    if complaints:
        print("\n".join(complaints), file=sys.stderr)
        raise typer.Exit(2)
