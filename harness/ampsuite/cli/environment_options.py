"""What the commands that build torch environments share."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from ampsuite.common.settings import Settings

_PANEL = "Environments"

Discard = Annotated[
    bool,
    typer.Option(
        "--discard/--keep",
        help="Remove each new environment after use, to stay within 25 GB; or keep it for reuse.",
        rich_help_panel=_PANEL,
    ),
]
Envs = Annotated[
    Path | None,
    typer.Option(
        "--envs",
        metavar="DIR",
        help="Where environments are kept. Default: AMPSUITE_HOME, or ~/.cache/ampsuite.",
        rich_help_panel=_PANEL,
    ),
]
Index = Annotated[
    str | None,
    typer.Option(
        "--index",
        metavar="URL",
        help="Take torch from this index, to choose a CUDA or CPU build. Default: AMPSUITE_INDEX.",
        rich_help_panel=_PANEL,
    ),
]
NightlyIndex = Annotated[
    str | None,
    typer.Option(
        "--nightly-index",
        metavar="URL",
        help="The index of pre-release wheels. Default: AMPSUITE_NIGHTLY_INDEX.",
        rich_help_panel=_PANEL,
    ),
]
With = Annotated[
    list[str] | None,
    typer.Option(
        "--with",
        metavar="PACKAGE",
        help="Install this beside each torch. Repeatable.",
        rich_help_panel=_PANEL,
    ),
]
Requirements = Annotated[
    list[Path] | None,
    typer.Option(
        "--requirements",
        "-r",
        metavar="FILE",
        help="Install what this file lists beside each torch. Repeatable.",
        rich_help_panel=_PANEL,
    ),
]
Fresh = Annotated[
    bool, typer.Option("--fresh", help="Start afresh, and do not resume an interrupted run.")
]


def further_requirements(
    packages: list[str] | None,
    files: list[Path] | None,
    settings: "Settings",
    cases: Sequence[Path] = (),
) -> list[str]:
    """The flags' or else the settings', and the dependencies of this project and the cases'."""
    from ampsuite.common.settings import load_settings
    from ampsuite.matrix.envs.environments import tell
    from ampsuite.matrix.envs.extras import anchored, project_dependencies, read_requirements

    if packages or files:
        listed = [line for file in files or [] for line in read_requirements(file)]
        asked = [*anchored(packages or [], Path.cwd()), *listed]
    elif isinstance(settings.requirements, Path):
        asked = read_requirements(settings.requirements)
    else:
        asked = list(anchored(settings.requirements, settings.file.parent)) if settings.file else []
    projects = {each.file: each for each in (settings, *map(load_settings, cases))}.values()
    return asked + [line for each in projects for line in project_dependencies(each, asked, tell)]


def release_pair(old: str | None, new: str | None, settings: "Settings") -> tuple[str, str] | None:
    """The two given, with the settings' first and last release for one that is not."""
    from ampsuite.common.releases import release_names

    if not (old and new) and settings.releases:
        names = release_names(",".join(settings.releases))
        old, new = old or names[0], new or names[-1]
    return (old, new) if old and new else None


def rebuild_report(out: Path) -> bool:
    """Builds the report of the records in `out`, and says whether all could be read."""
    from ampsuite.results.site.build import build_report

    complaints = build_report([out / "runs"], out)
    for complaint in complaints:
        print(f"ampsuite: the report leaves out {complaint}", file=sys.stderr)
    print(f"Report: {out / 'index.html'}")
    return not complaints
