"""How often the matrix's paired timing is wrong, on the built-in workloads and real timings.

    python benchmarks/matrix_calibration.py [--repeats 1]

A repeat times every workload in three precisions twice, as the matrix does: with identical sides,
and with one side that spins after each step for 30% of the processor time that the step took. A try
is one workload in one precision; the tries of one timing share their processes. Exits 1 if
identical sides give a `slower`, or if fewer than 19 in 20 slowdowns are caught.
"""

import argparse
import math
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from ampsuite.common.gpus import PRECISIONS
from ampsuite.common.paired_timing import Interval
from ampsuite.matrix.ab.compare import CaseChoice, matrix_plan
from ampsuite.matrix.ab.experiment import Side, time_workloads
from ampsuite.results.history.paired_ratios import StepRatio
from ampsuite.results.records.schema import Environment, Ratio
from ampsuite.runner.workloads import workloads

SLOWDOWN = 1.3
PLAN = matrix_plan("cpu")
# A case of the same name takes the built-in one's place.
SLOWED_CASE = '''"""A built-in case, whose steps take SLOWDOWN times as long."""
import dataclasses, os, pathlib, time
from ampsuite.case import Case
from ampsuite.runner.loading import load

def slowed(form):
    def steps(run):
        started = time.thread_time()
        for step in form(run):
            until = started + float(os.environ["SLOWDOWN"]) * (time.thread_time() - started)
            while time.thread_time() < until:
                pass
            yield step
            started = time.thread_time()
    return steps

built_in = load(pathlib.Path({path!r}))
workloads = [dataclasses.replace(each, form=slowed(each.form)) for each in built_in.workloads]
CASE = Case(*built_in.scenarios, needs=built_in.needs, workloads=workloads)
'''


def timed(slowdown: float) -> list[Ratio]:
    base, new = (
        Side(name, Path(sys.executable), {**os.environ, "SLOWDOWN": str(factor)})
        for name, factor in (("base", 1), ("new", slowdown))
    )
    known = workloads()
    with tempfile.TemporaryDirectory() as folder:
        for path in {each.path for each in known.values()}:
            Path(folder, path.name).write_text(SLOWED_CASE.format(path=str(path)))
        started, used = time.monotonic(), os.times()
        rows = time_workloads(
            base, new, CaseChoice([Path(folder)], [], PRECISIONS).among([*known]), PLAN
        )
    processor = sum(os.times()[2:4]) - sum(used[2:4])
    print(f"\n{slowdown} times: {time.monotonic() - started:.0f} s, {processor:.0f} s of processor")
    for row in rows:
        if row.ratio is None:
            sys.exit(f"{row.workload}: {row.message}")
        figures = f"{row.ratio:.3f}  {row.low:.3f}-{row.high:.3f}  n={len(row.base_seconds)}"
        print(f"{row.workload:32}{figures}  {row.verdict}", flush=True)
    return rows


def as_step(row: Ratio) -> StepRatio:
    assert row.ratio and row.low and row.high
    here, interval = Environment("", "cpu"), Interval(row.ratio, row.low, row.high)
    return StepRatio(here, here, row.verdict, interval, "", PLAN.margin, ())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=1)
    identical: list[StepRatio] = []
    slowed: list[StepRatio] = []
    for _ in range(parser.parse_args().repeats):
        identical += map(as_step, timed(1))
        slowed += map(as_step, timed(SLOWDOWN))
    # As `compare` has it for two releases that were each timed against the reference.
    derived = [old.inverted().then(new) for old, new in zip(identical, slowed, strict=True)]
    shares = []
    print()
    for name, tries in (("identical", identical), ("slowed", slowed), ("derived", derived)):
        slower = sum(each.verdict == "slower" for each in tries)
        reaches = [math.sqrt(i.high / i.low) - 1 for each in tries if (i := each.interval)]
        width = f"intervals reach {statistics.median(reaches):.0%}, at most {max(reaches):.0%}"
        print(f"{name:10}{slower} of {len(tries)} slower; {width}")
        shares.append(slower / len(tries))
    print(f"load average on {os.cpu_count()} cores: {os.getloadavg()[1]:.1f}")
    sys.exit(int(shares[0] > 0 or min(shares[1:]) < 19 / 20))


if __name__ == "__main__":
    main()
