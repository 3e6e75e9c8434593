"""`ampsuite bisect`."""

import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ampsuite.cli import environment_options as shared
from ampsuite.cli.case_options import Cases
from ampsuite.cli.finding_options import Records, finding_script
from ampsuite.errors import UserError

if TYPE_CHECKING:
    from ampsuite.matrix.bisect.subjects import Subject


def command(
    case: Annotated[
        str | None, typer.Argument(help="A case, one of its results, or a finding of the sweep.")
    ] = None,
    start: Annotated[
        str | None, typer.Option("--from", metavar="RELEASE", help="The older end.")
    ] = None,
    end: Annotated[
        str | None, typer.Option("--to", metavar="RELEASE", help="The newer end.")
    ] = None,
    python: Annotated[
        list[Path] | None,
        typer.Option(metavar="PATH", help="Search these environments, not releases. Repeatable."),
    ] = None,
    cases: Cases = None,
    script: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Your own script. Exit 125 skips a release.")
    ] = None,
    args: Annotated[str, typer.Option(metavar="WORDS", help="Arguments for the script.")] = "",
    every: Annotated[bool, typer.Option("--all", help="Run every release in the range.")] = False,
    patch: Annotated[bool, typer.Option("--patch", help="Narrow down to the patch.")] = False,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="For each try, its install aside.")
    ] = 600,
    device: Annotated[
        str | None, typer.Option(metavar="D", help="For a case: cpu or cuda.")
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print the answer as JSON.")] = False,
    records: Records = Path("reports"),
    packages: shared.With = None,
    requirements: shared.Requirements = None,
    discard: shared.Discard = True,
    fresh: shared.Fresh = False,
    envs: shared.Envs = None,
    index: shared.Index = None,
    nightly_index: shared.NightlyIndex = None,
) -> None:
    """Find the two releases between which a case or a script changed. Exits 1 if it did."""
    from ampsuite.common.processes import resumable
    from ampsuite.common.releases import release_name
    from ampsuite.common.settings import case_folders, load_settings
    from ampsuite.matrix.bisect import render
    from ampsuite.matrix.bisect.bisection import Bisection
    from ampsuite.matrix.bisect.points import existing, releases_between
    from ampsuite.matrix.bisect.subjects import ScriptSubject
    from ampsuite.matrix.envs.environments import Environments, tell
    from ampsuite.matrix.envs.fingerprint import circumstances

    settings = load_settings()
    if python and (start or end or patch):
        raise UserError("--python names every point, so it goes without --from, --to and --patch")
    ends = None if python else shared.release_pair(start, end, settings)
    if not (ends or python):
        raise UserError("name the range, with --from and --to; or give --python for each point")
    releases = [release_name(each) for each in ends or ()]
    if not 0 < timeout < float("inf"):
        raise UserError("--timeout takes a number of seconds above 0")
    own = case_folders(cases, settings)
    if case is not None and script is None and not args:
        subject = _named_subject(case, device, timeout, own, records)
    elif script is not None and case is None and device is None:
        subject = ScriptSubject.checked(script, _words(args), timeout)
    else:
        raise UserError("give either a case (with --device) or --script FILE (with --args)")

    with (
        resumable(),
        Environments(
            envs,
            index=index,
            nightly_index=nightly_index,
            discard=discard,
            extras=shared.further_requirements(packages, requirements, settings, own),
            say=lambda text: tell(f"  {text}"),
        ) as environments,
    ):
        points = (
            existing(environments, python) if python else releases_between(environments, *releases)
        )
        state = circumstances([*own, *filter(None, [script])], [environments.home])
        answer = Bisection(
            subject, points, environments, tell, circumstances=state, fresh=fresh
        ).run(every=every, patch=patch)
    tell(f"{environments.peak_text}\n" if discard and not python else "")
    typed = shlex.join(["ampsuite", *sys.argv[1:]])
    print(render.as_json(answer) if json else render.as_text(answer, typed))
    raise typer.Exit(1 if answer.boundaries else 0)


def _named_subject(
    name: str, device: str | None, seconds: float, own: tuple[Path, ...], records: Path
) -> "Subject":
    from ampsuite.matrix.bisect.subjects import CaseSubject, FindingSubject
    from ampsuite.matrix.cells import check_case, check_device

    source = finding_script(name, records, own)
    if source is None:
        check_case(name, own)
        check_device(device)
        return CaseSubject(name, device, seconds, own)
    if device is not None:
        raise UserError("--device is for a case; a finding's script names its own device")
    return FindingSubject(Path(name), source, (), seconds)


def _words(args: str) -> tuple[str, ...]:
    try:
        return tuple(shlex.split(args))
    except ValueError as error:
        raise UserError(f"--args: {error}") from None
