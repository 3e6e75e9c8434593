"""`ampsuite matrix`."""

import itertools
from pathlib import Path
from typing import Annotated

import typer

from ampsuite.cli import environment_options as shared
from ampsuite.cli.case_options import Cases
from ampsuite.cli.output_files import JUNIT, claim_output
from ampsuite.errors import UserError

# For paths and --sweep[=MODE,...], since typer has no option whose value may be left out.
CONTEXT = {"allow_extra_args": True, "ignore_unknown_options": True}


def command(
    context: typer.Context,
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
        typer.Option(
            metavar="P,Q", help="Types of card, such as t4,a100. Emulated, unless Slurm has them."
        ),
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
    cases: Cases = None,
    subjects: Annotated[
        str | None, typer.Option(metavar="GLOB,...", help="Narrows --sweep to these subjects.")
    ] = None,
    slow: Annotated[bool, typer.Option("--slow", help="Include the slow cases.")] = False,
    no_throughput: Annotated[bool, typer.Option("--no-throughput", help="Time nothing.")] = False,
    reference: Annotated[
        str | None,
        typer.Option(
            metavar="RELEASE|PATH",
            help="Time each release in pairs against this one. Default: the newest of two or more.",
        ),
    ] = None,
    no_report: Annotated[bool, typer.Option("--no-report", help="Write only records.")] = False,
    out: Annotated[Path, typer.Option(metavar="DIR", help="For records and report.")] = Path(
        "reports"
    ),
    junitxml: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write the results as JUnit XML.")
    ] = None,
    slurm: Annotated[bool, typer.Option("--slurm", help="Send each cell as a Slurm job.")] = False,
    sbatch: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="An sbatch option for every job. Repeatable."),
    ] = None,
    packages: shared.With = None,
    requirements: shared.Requirements = None,
    discard: shared.Discard = False,
    fresh: shared.Fresh = False,
    envs: shared.Envs = None,
    index: shared.Index = None,
    nightly_index: shared.NightlyIndex = None,
) -> None:
    """Run the cases on several torch releases, and end with one summary and one report.

    Paths, of case files or of folders, run those cases alone.

    --sweep also sweeps each release for torch's own bugs; --sweep=MODE,... chooses the modes.
    """
    from ampsuite.common.processes import resumable
    from ampsuite.common.releases import release_names
    from ampsuite.common.settings import case_folders, load_settings
    from ampsuite.matrix.cells import Cell, case_options, cases_at, check_device
    from ampsuite.matrix.cluster import Cluster
    from ampsuite.matrix.envs.environments import Environments, Target, parse_target, tell
    from ampsuite.matrix.envs.fingerprint import circumstances
    from ampsuite.matrix.layout import lay_out, with_sbatch_flags
    from ampsuite.matrix.pairs import Pairing
    from ampsuite.matrix.run import Matrix, run_here
    from ampsuite.matrix.summary import print_summary
    from ampsuite.results.gate.accepted import accepted_by_team
    from ampsuite.results.gate.junit import write_junit
    from ampsuite.results.gate.outstanding import exit_status

    junitxml = claim_output("--junitxml", junitxml, JUNIT)
    paths, sweep = _paths_and_sweep(context.args, subjects)
    settings = load_settings()
    releases = torch or ([] if python else settings.releases)
    targets: list[Target] = [*(release_names(",".join(releases)) if releases else [])]
    targets += dict.fromkeys(python or [])
    if not targets:
        raise UserError("name what to run on: --torch 2.4.1,2.16.0, --torch all, or --python PATH")
    check_device(device)
    _check_slurm(slurm, discard, sbatch)
    if reference and no_throughput:
        raise UserError("--reference is for timing, so it does not go with --no-throughput")
    accepted = accepted_by_team(None)
    own = case_folders(cases, settings) if cases or not paths else ()  # as for `run`
    places = [*own, *(file for path in paths for file in cases_at(path))]
    options = (*case_options(own), *["--slow"] * slow, *["--no-throughput"] * no_throughput)
    cluster = with_sbatch_flags(settings.slurm, sbatch or [])
    cards = gpu if gpu is not None else ",".join(settings.cards) or None
    selection = [*map(str, paths), *_selection(case or [], keyword, places), *sweep]
    cells = lay_out(Cell(device, options=options), selection, cards, cluster, slurm)
    base = parse_target(reference) if reference else None
    pairing = None if no_throughput else Pairing(places, base)

    with (
        resumable(),
        Environments(
            envs,
            index=index,
            nightly_index=nightly_index,
            discard=discard,
            extras=shared.further_requirements(packages, requirements, settings, places),
            say=lambda text: tell(f"  {text}"),
        ) as environments,
    ):
        if base:
            environments.identity(base)  # a wrong path is told before anything is installed
        state = circumstances(places, [out / "runs", environments.home], on_this_machine=not slurm)
        matrix = Matrix(
            environments,
            targets,
            cells,
            out,
            tell,
            circumstances=state,
            fresh=fresh,
            pairing=pairing,
        )
        if slurm:
            Cluster(matrix, cluster).run()
        else:
            run_here(matrix)
        by_target = matrix.finish()
    print_summary(by_target)
    records = list(itertools.chain(*by_target.values()))
    if junitxml:
        write_junit(records, junitxml, accepted)
    if discard:
        print(environments.peak_text)
    print(f"Records: {out / 'runs'}", flush=True)
    is_whole = no_report or shared.rebuild_report(out)
    raise typer.Exit(exit_status(records, accepted) if is_whole else 2)


def _paths_and_sweep(words: list[str], subjects: str | None) -> tuple[list[Path], list[str]]:
    """From the words that typer did not know: the paths, and the sweep's words for `run`."""
    from ampsuite.results.records.sweep import MODES
    from ampsuite.sweep.launch import parse_modes

    paths, modes = [], None
    for before, word in itertools.pairwise(["", *words]):
        if word.partition("=")[0] == "--sweep":
            modes = word.partition("=")[2]
        elif word.startswith("-"):
            raise UserError(
                f"no such option: {word.partition('=')[0]}; `ampsuite matrix --help` lists them"
            )
        elif before == "--sweep" and (word in MODES or not Path(word).exists()):
            modes = word
        else:
            paths.append(Path(word).expanduser().absolute())
    if modes is None:
        if subjects:
            raise UserError("--subjects narrows the sweep, so it needs --sweep")
        return paths, []
    sweep = f"--sweep={','.join(parse_modes(modes))}"
    return paths, [sweep, *[f"--subjects={subjects}"] * bool(subjects)]


def _selection(cases: list[str], keyword: str | None, own: list[Path]) -> list[str]:
    from ampsuite.matrix.cells import check_case

    words = ["-k", keyword] if keyword else []
    for wanted in cases:
        check_case(wanted, own)
        words += ["--case", wanted]
    return words


def _check_slurm(slurm: bool, discard: bool, sbatch: list[str] | None) -> None:
    from ampsuite.matrix.slurm import require_slurm

    if sbatch and not slurm:
        raise UserError("--sbatch goes with --slurm")
    if slurm and discard:
        raise UserError("--slurm needs all its environments at once, so it cannot --discard them")
    if slurm:
        require_slurm()
