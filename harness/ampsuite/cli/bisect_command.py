"""`ampsuite bisect`."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from ampsuite.cli.environment_options import Discard, Envs, Fresh, Index, NightlyIndex
from ampsuite.errors import UserError


def command(
    start: Annotated[str, typer.Option("--from", metavar="RELEASE", help="The older end.")],
    end: Annotated[str, typer.Option("--to", metavar="RELEASE", help="The newer end.")],
    case: Annotated[str | None, typer.Argument(help="A case, or one of its results.")] = None,
    script: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Your own script. Exit 125 skips a release.")
    ] = None,
    args: Annotated[str, typer.Option(metavar="WORDS", help="Arguments for the script.")] = "",
    extras: Annotated[
        list[str] | None,
        typer.Option("--with", metavar="PACKAGE", help="Install this too. Repeatable."),
    ] = None,
    every: Annotated[bool, typer.Option("--all", help="Run every release in the range.")] = False,
    patch: Annotated[bool, typer.Option("--patch", help="Narrow down to the patch.")] = False,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="For each try, its install aside.")
    ] = 600,
    device: Annotated[
        str | None, typer.Option(metavar="D", help="For a case: cpu or cuda.")
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print the answer as JSON.")] = False,
    discard: Discard = True,
    fresh: Fresh = False,
    envs: Envs = None,
    index: Index = None,
    nightly_index: NightlyIndex = None,
) -> None:
    """Find the two releases between which a case or a script changed. Exits 1 if it did."""
    from ampsuite.bisect import render
    from ampsuite.bisect.bisection import Bisection
    from ampsuite.bisect.subjects import CaseSubject, ScriptSubject
    from ampsuite.envs.children import resumable
    from ampsuite.envs.environments import Environments, tell
    from ampsuite.matrix.cells import check_case, check_device
    from ampsuite.releases import release_name

    ends = release_name(start), release_name(end)
    if not 0 < timeout < float("inf"):
        raise UserError("--timeout takes a number of seconds above 0")
    subject: CaseSubject | ScriptSubject
    if case is not None and script is None and not args:
        check_case(case)
        check_device(device)
        subject = CaseSubject(case, device, timeout)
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
            extras=extras or (),
            say=lambda text: tell(f"  {text}"),
        ) as environments,
    ):
        answer = Bisection(subject, environments, tell, fresh=fresh).run(
            *ends, every=every, patch=patch
        )
    tell(f"{environments.peak_text}\n" if discard else "")
    typed = shlex.join(["ampsuite", *sys.argv[1:]])
    print(render.as_json(answer) if json else render.as_text(answer, typed))
    raise typer.Exit(1 if answer.boundaries else 0)


def _words(args: str) -> tuple[str, ...]:
    try:
        return tuple(shlex.split(args))
    except ValueError as error:
        raise UserError(f"--args: {error}") from None
