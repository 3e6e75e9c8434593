"""`ampsuite compare`."""

import enum
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from ampsuite.errors import UserError


class Format(str, enum.Enum):
    text = "text"
    markdown = "markdown"
    json = "json"
    junit = "junit"


def command(
    old: Annotated[
        str | None,
        typer.Argument(
            help="A record, a folder or RELEASE[@HARDWARE]. Default: the settings' first."
        ),
    ] = None,
    new: Annotated[
        str | None, typer.Argument(help="The same, for the later side. Default: their last.")
    ] = None,
    form: Annotated[Format, typer.Option("--format", help="How to print it.")] = Format.text,
    json: Annotated[bool, typer.Option("--json", help="Short for --format json.")] = False,
    reports: Annotated[
        Path, typer.Option("--in", metavar="DIR", help="Where a release's records are looked up.")
    ] = Path("reports"),
    accept: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Changes that have been accepted.")
    ] = None,
    write_accepted: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Add the present findings to this file.")
    ] = None,
    reason: Annotated[
        str, typer.Option(metavar="TEXT", help="The reason that --write-accepted gives them.")
    ] = "Accepted with --write-accepted; no reason was given.",
    fail_on: Annotated[
        list[str] | None,
        typer.Option(metavar="KIND,...", help="What fails: blocking, stale, or kinds of change."),
    ] = None,
) -> None:
    """Say whether a move between two runs or releases is safe, and why. Exits 1 on a finding."""
    from ampsuite.results.gate import accepted, junit, render
    from ampsuite.results.gate.gate import Gate, parse_fail_on
    from ampsuite.results.gate.sides import compare_sides
    from ampsuite.results.gate.wording import one_line

    if not reason.strip():
        raise UserError("--reason is empty")
    kinds = parse_fail_on(fail_on or [])
    entries = accepted.accepted_by_team(accept, may_be_new=accept == write_accepted)
    columns, unread = compare_sides(*_sides(old, new), reports)
    for problem in unread:
        print(f"ampsuite: {one_line(problem.detail, 900)}", file=sys.stderr)
    gate = Gate.of(columns, entries, kinds)
    if write_accepted:
        if unread:
            raise UserError("nothing was accepted, since a record could not be read")
        earlier = accepted.accepted_by_team(write_accepted, may_be_new=True)
        # In an ASCII locale, the bytes of an argument arrive undecoded.
        entries = gate.accepting(earlier, os.fsencode(reason).decode(errors="replace"))
        accepted.save_accepted(write_accepted, entries)
        print(f"ampsuite: {write_accepted} accepts {len(entries)} in all", file=sys.stderr)
        gate = Gate.of(columns, entries, kinds)
    forms = {
        Format.text: render.as_text,
        Format.markdown: render.as_markdown,
        Format.json: render.as_json,
        Format.junit: junit.as_junit,
    }
    print(forms[Format.json if json else form](gate))
    raise typer.Exit(2 if unread else int(not gate.passes))


def _sides(old: str | None, new: str | None) -> tuple[str, str]:
    from ampsuite.common.releases import release_names
    from ampsuite.common.settings import load_settings

    if old and new:
        return old, new
    listed = ",".join(load_settings().releases) if old is None else ""
    releases = release_names(listed) if listed else []
    if len(releases) < 2:
        raise UserError("name OLD and NEW, or list two releases under [tool.ampsuite]")
    return releases[0], releases[-1]
