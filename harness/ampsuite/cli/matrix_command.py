"""`ampsuite matrix`."""

from pathlib import Path
from typing import Annotated

import typer

from ampsuite.cli.environment_options import Discard, Envs, Fresh, Index, NightlyIndex
from ampsuite.errors import UserError


def command(
    torch: Annotated[
        list[str] | None,
        typer.Option(metavar="A,B", help="Releases, such as 2.4.1,2.16.0; all, latest or nightly."),
    ] = None,
    python: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="PATH", help="An environment of your own, left unchanged. Repeatable."
        ),
    ] = None,
    gpu: Annotated[
        str | None,
        typer.Option(metavar="P,Q", help="Also answer for these GPU profiles, such as t4,a100."),
    ] = None,
    device: Annotated[
        str | None, typer.Option(metavar="D", help="cpu or cuda. Default: a card if there is one.")
    ] = None,
    case: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="Only this case or result. Repeatable.")
    ] = None,
    keyword: Annotated[
        str | None, typer.Option("-k", metavar="EXPR", help="Only what matches, as in pytest.")
    ] = None,
    slow: Annotated[bool, typer.Option("--slow", help="Include the slow cases.")] = False,
    no_throughput: Annotated[bool, typer.Option("--no-throughput", help="Time nothing.")] = False,
    no_report: Annotated[bool, typer.Option("--no-report", help="Write only records.")] = False,
    out: Annotated[Path, typer.Option(metavar="DIR", help="For records and report.")] = Path(
        "reports"
    ),
    discard: Discard = False,
    fresh: Fresh = False,
    envs: Envs = None,
    index: Index = None,
    nightly_index: NightlyIndex = None,
) -> None:
    """Run the cases on several torch releases, and end with one summary and one report."""
    from ampsuite.envs.children import resumable
    from ampsuite.envs.environments import Environments, Target, tell
    from ampsuite.gpus import parse_profiles
    from ampsuite.matrix.cells import Cell, check_case, check_device
    from ampsuite.matrix.run import Matrix
    from ampsuite.matrix.summary import exit_status, print_summary
    from ampsuite.releases import release_names
    from ampsuite.report import build_report

    targets: list[Target] = [*(release_names(",".join(torch)) if torch else [])]
    targets += dict.fromkeys(python or [])
    if not targets:
        raise UserError("name what to run on: --torch 2.4.1,2.16.0, --torch all, or --python PATH")
    check_device(device)
    shared = ("--slow",) * slow + ("--no-throughput",) * no_throughput
    selection = ["-k", keyword] if keyword else []
    for wanted in case or []:
        check_case(wanted)
        selection += ["--case", wanted]
    cells = [Cell(device, options=(*shared, *selection))]
    if gpu is not None:
        # Not narrowed: the profiles run a few cases of their own, which a selection would miss.
        cells.append(Cell(profiles=tuple(parse_profiles(gpu)), options=shared))

    with (
        resumable(),
        Environments(
            envs,
            index=index,
            nightly_index=nightly_index,
            discard=discard,
            say=lambda text: tell(f"  {text}"),
        ) as environments,
    ):
        by_target = Matrix(environments, cells, out, tell, fresh=fresh).run(targets)
    print_summary(by_target)
    if discard:
        print(environments.peak_text)
    print(f"Records: {out / 'runs'}", flush=True)
    complaints = [] if no_report else build_report([out / "runs"], out)
    for complaint in complaints:
        tell(f"ampsuite: the report leaves out {complaint}")
    if not no_report:
        print(f"Report: {out / 'index.html'}")
    raise typer.Exit(2 if complaints else max(map(exit_status, by_target.values())))
