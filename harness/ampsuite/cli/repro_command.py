from pathlib import Path
from typing import Annotated

import typer

from ampsuite.cli.case_options import Cases, adopt_cases
from ampsuite.cli.finding_options import Records, finding_script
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
    records: Records = Path("reports"),
) -> None:
    """Print a stand-alone script of a case or a finding, which needs only torch's own libraries."""
    from ampsuite.common.paths import own_folders
    from ampsuite.runner.environment import require_torch

    adopt_cases(cases)
    if found := finding_script(result_id, records, own_folders()):
        if fixed:
            raise UserError("a finding has one script, with its twin in it, so drop --fixed")
        print(found, end="")
        return
    require_torch()
    from ampsuite.runner.scripts.lookup import script

    print(script(result_id, fixed), end="")
