"""One whole comparison, from two targets to a record."""

import time
from collections.abc import Callable, Sequence

from ampsuite.ab.experiment import CONFIDENCE, TimingPlan, WorkOrder, compare
from ampsuite.ab.sides import open_side, survey
from ampsuite.envs import Environments, Target
from ampsuite.records import Comparison, Record, now

# Given the names of the threads' workloads, gives the ones to time.
ThreadChoice = Callable[[Sequence[str]], list[WorkOrder]]


def run_comparison(
    environments: Environments,
    targets: tuple[Target, Target],
    steps: Sequence[WorkOrder],
    choose_threads: ThreadChoice | None,
    plan: TimingPlan,
    say: Callable[[str], None],
) -> Record:
    started, clock = now(), time.monotonic()
    environments.check_space(targets)
    for target in targets:
        environments.identity(target)  # a wrong path is told before the other side is installed
    with (
        open_side(environments, "base", targets[0]) as base,
        open_side(environments, "new", targets[1]) as new,
    ):
        old = survey(base, plan, with_threads=choose_threads is not None)
        workloads = [*(choose_threads(old.threads) if choose_threads else []), *steps]
        current = survey(new, plan, with_threads=choose_threads is not None)
        ratios = compare(base, new, workloads, plan, say)
    comparison = Comparison(old.environment, ratios, CONFIDENCE, plan.margin)
    return Record(
        current.environment,
        results=[],
        started=started,
        seconds=round(time.monotonic() - clock, 1),
        comparison=comparison,
    )
