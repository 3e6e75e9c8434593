"""`ampsuite ab`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from ampsuite.cli import environment_options as shared
from ampsuite.cli.case_options import Cases
from ampsuite.errors import UserError

_SIDE = "a torch release, latest, nightly, or the path of a Python."


def command(
    base: Annotated[str | None, Option(help=f"The side to compare with: {_SIDE}")] = None,
    new: Annotated[str | None, Option(help=f"The side under test: {_SIDE}")] = None,
    step: Annotated[
        list[str] | None,
        Option(metavar="FILE[:FUNCTION]", help="Time your own step function. Repeatable."),
    ] = None,
    workload: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="The cases to time. All that can be, unless --step is given."),
    ] = None,
    precision: Annotated[
        list[str] | None, Option(help="For the cases: fp16 (the default), bf16, fp32, or a list.")
    ] = None,
    device: Annotated[str, Option(help="cpu, cuda, or auto: CUDA where there is a card.")] = "auto",
    threads: Annotated[int, Option(min=1, max=1024, help="CPU threads for each process.")] = 1,
    margin: Annotated[float, Option(help="The smallest change that counts, in percent.")] = 5.0,
    looks: Annotated[
        int, Option(min=1, max=100, help="Most looks, of three fresh processes a side each.")
    ] = 4,
    time_limit: Annotated[
        int, Option(min=1, help="Seconds for each workload. The first look always finishes.")
    ] = 60,
    timeout: Annotated[
        int, Option(min=1, max=86_400, help="Seconds after which a silent process has hung.")
    ] = 600,
    cases: Cases = None,
    packages: shared.With = None,
    requirements: shared.Requirements = None,
    discard: shared.Discard = False,
    envs: shared.Envs = None,
    index: shared.Index = None,
    nightly_index: shared.NightlyIndex = None,
    out: Annotated[Path, Option(help="The folder for the record and the report.")] = Path(
        "reports"
    ),
    report: Annotated[bool, Option(help="Rebuild the report in --out.")] = True,
) -> None:
    """Compare the speed of two torch releases or interpreters, paired on this machine.

    Exits 1 only on a confirmed slowdown.
    """
    from ampsuite.common.settings import case_folders, load_settings
    from ampsuite.matrix.ab.experiment import TimingPlan
    from ampsuite.matrix.ab.run import run_comparison
    from ampsuite.matrix.ab.table import print_comparison
    from ampsuite.matrix.ab.workloads import (
        CaseChoice,
        parse_precisions,
        split_names,
        step_workloads,
    )
    from ampsuite.matrix.cells import check_device
    from ampsuite.matrix.envs.environments import Environments, parse_target, tell
    from ampsuite.results.records.write import write_record
    from ampsuite.runner.machine import place

    if not 0 < margin < 100:
        raise UserError("--margin is a percentage above 0 and below 100, such as 5")
    check_device(device)
    if step and precision and not workload:
        raise UserError("--precision applies to cases; a --step function sets its own")
    settings = load_settings()
    if (pair := shared.release_pair(base, new, settings)) is None:
        raise UserError("name both sides, as in --base 2.4.1 --new latest")
    targets = parse_target(pair[0]), parse_target(pair[1])
    steps = step_workloads(step or [])
    choice = CaseChoice(
        case_folders(cases, settings),
        split_names(workload or []),
        parse_precisions(precision or []),
    )
    device = place(device).device if device == "auto" else device
    plan = TimingPlan(device, threads, margin / 100, looks, time_limit, timeout)
    _prepare(out)
    extras = shared.further_requirements(packages, requirements, settings, choice.own)
    with Environments(
        envs, index=index, nightly_index=nightly_index, discard=discard, extras=extras
    ) as environments:
        timed = choice if workload or not step else None
        record = run_comparison(environments, targets, steps, timed, plan, tell)
    assert record.comparison is not None
    print_comparison(record.environment, record.comparison)
    print(f"Record: {write_record(record, out)}")
    if report:
        shared.rebuild_report(out)
    ratios = record.comparison.ratios
    if any(row.verdict == "slower" for row in ratios):
        raise typer.Exit(1)
    if any(row.verdict == "error" for row in ratios) or all(row.ratio is None for row in ratios):
        raise typer.Exit(2)


def _prepare(out: Path) -> None:
    """Before the timing, so that its result is not lost to a bad folder."""
    try:
        (out / "runs").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot write into {out}: {error.strerror}") from None
