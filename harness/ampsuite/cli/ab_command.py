"""`ampsuite ab`."""

import functools
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from ampsuite.errors import UserError

_SIDE = "a torch release, latest, nightly, or the path of a Python."


def command(
    base: Annotated[str, Option(help=f"The side to compare with: {_SIDE}", show_default=False)],
    new: Annotated[str, Option(help=f"The side under test: {_SIDE}", show_default=False)],
    step: Annotated[
        list[str] | None,
        Option(metavar="FILE[:FUNCTION]", help="Time your own step function. Repeatable."),
    ] = None,
    workload: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="The threads to time. All five, unless --step is given."),
    ] = None,
    precision: Annotated[
        list[str] | None, Option(help="For the threads: fp16 (the default), bf16, fp32, or a list.")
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
    index: Annotated[str | None, Option(help="The index to take torch releases from.")] = None,
    envs: Annotated[Path | None, Option(help="The folder that keeps environments.")] = None,
    discard: Annotated[
        bool, Option("--discard", help="Remove the environments that this run builds.")
    ] = False,
    out: Annotated[Path, Option(help="The folder for the record and the report.")] = Path(
        "reports"
    ),
    report: Annotated[bool, Option(help="Rebuild the report in --out.")] = True,
) -> None:
    """Compare the speed of two torch releases or interpreters, paired on this machine.

    Exits 1 only on a confirmed slowdown.
    """
    from ampsuite.ab.experiment import TimingPlan
    from ampsuite.ab.run import run_comparison
    from ampsuite.ab.table import print_comparison
    from ampsuite.ab.workloads import (
        parse_precisions,
        split_names,
        step_workloads,
        thread_workloads,
    )
    from ampsuite.envs import Environments, parse_target
    from ampsuite.records import write_record
    from ampsuite.runner.machine import place

    if not 0 < margin < 100:
        raise UserError("--margin is a percentage above 0 and below 100, such as 5")
    if device not in ("auto", "cpu", "cuda"):
        raise UserError(f"unknown device {device!r}; choose cpu, cuda or auto")
    if step and precision and not workload:
        raise UserError("--precision applies to the threads; a --step function sets its own")
    targets = parse_target(base), parse_target(new)
    steps = step_workloads(step or [])
    choose_threads = functools.partial(
        thread_workloads,
        wanted=split_names(workload or []),
        precisions=parse_precisions(precision or []),
    )
    device = place(device).device if device == "auto" else device
    plan = TimingPlan(device, threads, margin / 100, looks, time_limit, timeout)
    _prepare(out)
    say = functools.partial(print, file=sys.stderr, flush=True)
    with Environments(envs, index=index, discard=discard) as environments:
        record = run_comparison(
            environments,
            targets,
            steps,
            choose_threads if workload or not step else None,
            plan,
            say,
        )
    assert record.comparison is not None
    print_comparison(record.environment, record.comparison)
    print(f"Record: {write_record(record, out)}")
    if report:
        _rebuild_report(out)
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


def _rebuild_report(out: Path) -> None:
    from ampsuite.report import build_report

    for complaint in build_report([out / "runs"], out):
        print(f"ampsuite: left out {complaint}", file=sys.stderr)
    print(f"Report: {out / 'index.html'}")
