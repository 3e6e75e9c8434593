from pathlib import Path
from typing import Annotated

import typer

from ampsuite.cli.case_options import Cases, adopt_cases
from ampsuite.errors import UserError


def command(
    result_id: Annotated[
        str,
        typer.Argument(
            metavar="ID",
            help="A case, one result such as 'fused-adam[unfused-group]', or a sweep's finding.",
        ),
    ],
    fixed: Annotated[
        bool, typer.Option("--fixed/--broken", help="Which of the two forms to print.")
    ] = False,
    cases: Cases = None,
    records: Annotated[
        Path, typer.Option(metavar="DIR", help="Where to look for a finding that is new.")
    ] = Path("reports"),
) -> None:
    """Print a stand-alone script of a case or a finding, which needs only torch's own libraries."""
    from ampsuite.runner.environment import require_torch

    adopt_cases(cases)
    if found := _finding_script(result_id, records, fixed):
        print(found, end="")
        return
    require_torch()
    from ampsuite.repro import script

    print(script(result_id, fixed), end="")


def _finding_script(name: str, folder: Path, fixed: bool) -> str | None:
    """None if the name is a case's."""
    from ampsuite import sweep
    from ampsuite.locate import case_files, case_id, own_folders
    from ampsuite.records import read_records
    from ampsuite.records.sweep import MODES

    is_a_case = name.partition("[")[0] in map(case_id, case_files(own_folders()))
    if is_a_case or name.partition("-")[0] not in MODES:
        return None
    if fixed:
        raise UserError("a sweep's finding has one script, with its twin in it, so drop --fixed")
    unread: list[str] = []
    runs = folder / "runs" if (folder / "runs").is_dir() else folder
    sweeps = [record.sweep for record in read_records([runs], unread.append) if record.sweep]
    if found := sweep.script(name, sweeps[::-1]):
        return found
    advice = "; ".join([*unread[:3], "--records names another folder"])
    raise UserError(f"no case or finding {name!r} is known, or is in a record in {runs} ({advice})")
