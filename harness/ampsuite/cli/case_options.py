"""The option of every command that can name a case."""

from pathlib import Path
from typing import Annotated

import typer

Cases = Annotated[
    list[Path] | None,
    typer.Option("--cases", metavar="DIR", help="Add a folder of your own cases. Repeatable."),
]


def adopt_cases(flags: list[Path] | None) -> None:
    from ampsuite.common.paths import adopt
    from ampsuite.common.settings import case_folders, load_settings

    adopt(case_folders(flags, load_settings()))
