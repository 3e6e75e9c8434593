"""One whole comparison, from two targets to a record."""

import dataclasses
import time
from collections.abc import Callable, Sequence

from ampsuite.matrix.ab.experiment import CONFIDENCE, TimingPlan, WorkOrder, compare
from ampsuite.matrix.ab.process import Side
from ampsuite.matrix.ab.sides import can_share_gpu, open_side, survey
from ampsuite.matrix.ab.workloads import CaseChoice
from ampsuite.matrix.envs.environments import Environments, Target
from ampsuite.results.records.model import Comparison, Record, now


def run_comparison(
    environments: Environments,
    targets: tuple[Target, Target],
    steps: Sequence[WorkOrder],
    cases: CaseChoice | None,
    plan: TimingPlan,
    say: Callable[[str], None],
) -> Record:
    environments.check_space(targets, at_once=2)
    for target in targets:
        environments.identity(target)  # a wrong path is told before the other side is installed
    with (
        open_side(environments, "base", targets[0]) as base,
        open_side(environments, "new", targets[1]) as new,
    ):
        return compare_sides(base, new, steps, cases, plan, say)


def compare_sides(
    base: Side,
    new: Side,
    orders: Sequence[WorkOrder],
    cases: CaseChoice | None,
    plan: TimingPlan,
    say: Callable[[str], None],
) -> Record:
    started, clock = now(), time.monotonic()
    old = survey(base, plan, cases)
    workloads = [*(cases.among(old.workloads) if cases else []), *orders]
    current = survey(new, plan, cases)
    if plan.device == "cuda" and not can_share_gpu(base, new, plan):
        say("The GPU takes one process at a time, so the sides run one after the other.")
        plan = dataclasses.replace(plan, together=False)
    ratios = compare(base, new, workloads, plan, say)
    comparison = Comparison(old.environment, ratios, CONFIDENCE, plan.margin)
    return Record(
        current.environment,
        results=[],
        started=started,
        seconds=round(time.monotonic() - clock, 1),
        comparison=comparison,
    )
