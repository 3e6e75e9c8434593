"""One whole comparison, from the user's options to a record.

`ampsuite ab` calls `run_comparison`. The matrix runs this module with `python -m`, in the
environment under test, so that Slurm can run it on a node. `cells.Pair` writes its argument.
"""

import contextlib
import dataclasses
import json
import math
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ampsuite.common.gpus import PRECISIONS
from ampsuite.errors import UserError
from ampsuite.matrix.ab.experiment import (
    CONFIDENCE,
    Process,
    Side,
    TimingPlan,
    WorkerError,
    WorkOrder,
    time_workloads,
)
from ampsuite.matrix.envs.environments import Environments, Target, tell
from ampsuite.results.records.schema import Comparison, Environment, Record, now
from ampsuite.results.records.write import write_record
from ampsuite.runner.device_lock import alone_on
from ampsuite.runner.machine import place


def step_workloads(steps: Sequence[str]) -> list[WorkOrder]:
    """One workload for each FILE or FILE:FUNCTION."""
    found = list(dict.fromkeys(map(_locate, steps)))
    workloads = []
    for file, function in found:
        # A record is published, so a name holds as little of the path as will tell it apart.
        namesakes = [other for other, _ in found if other.name == file.name and other != file]
        label = f"{file.parent.name}/{file.name}" if namesakes else file.name
        workloads.append(WorkOrder(f"{label}:{function}", ("load_step", str(file), function)))
    return workloads


def case_order(name: str, precision: str, own: Sequence[Path]) -> WorkOrder:
    return WorkOrder(f"{name} {precision}", ("load_case", name, precision, *map(str, own)))


@dataclass(frozen=True)
class CaseChoice:
    """Which of the cases' workloads to time."""

    own: Sequence[Path]  # a team's folders of cases
    wanted: Sequence[str]  # a case's name stands for all its workloads; empty for every case
    precisions: Sequence[str]

    def among(self, known: Sequence[str]) -> list[WorkOrder]:
        """The chosen ones of a side's workloads, each in each precision."""
        chosen = [] if self.wanted else list(known)
        for name in self.wanted:
            matching = [each for each in known if name in (each, each.partition("/")[0])]
            if not matching:
                raise UserError(f"there is no workload {name!r}; choose from {', '.join(known)}")
            chosen += matching
        return [
            case_order(name, precision, self.own)
            for name in dict.fromkeys(chosen)
            for precision in self.precisions
        ]


def split_names(options: Sequence[str]) -> list[str]:
    """Options may be repeated, or hold comma-separated lists."""
    names = (name.strip() for option in options for name in option.split(","))
    return list(dict.fromkeys(filter(None, names)))


def parse_precisions(options: Sequence[str]) -> list[str]:
    precisions = split_names([option.lower() for option in options])
    for name in precisions:
        if name not in PRECISIONS:
            raise UserError(f"unknown precision {name!r}; choose from {', '.join(PRECISIONS)}")
    return precisions or ["fp16"]


def _locate(step: str) -> tuple[Path, str]:
    """The file and the function of FILE or FILE:FUNCTION. A file's name may hold a colon."""
    name, colon, function = step.rpartition(":")
    if not colon or not function.isidentifier() or Path(step).is_file():
        name, function = step, "step"
    file = Path(name.rstrip(":")).expanduser()
    if not file.is_file():
        raise UserError(f"{file}: no such file; --step takes FILE.py or FILE.py:FUNCTION")
    if file.suffix != ".py":
        raise UserError(f"{file}: not a Python file; --step takes FILE.py or FILE.py:FUNCTION")
    return file.absolute(), function


@dataclass(frozen=True)
class Survey:
    environment: Environment
    workloads: list[str]  # the names of the cases' workloads, if they were asked for


@contextlib.contextmanager
def open_side(environments: Environments, name: str, target: Target) -> Iterator[Side]:
    with environments.open(target) as prepared:
        yield Side(
            name, prepared.python, environments.with_bytecode(prepared).variables, prepared.packages
        )


def survey(side: Side, plan: TimingPlan, cases: CaseChoice | None) -> Survey:
    """Asks a side what it is, and which workloads its cases have."""
    with Process(side, plan) as process:
        environment = process.call("describe_environment")
        names = process.call("list_cases", *map(str, cases.own)) if cases else []
    packages = {**environment.packages, **side.packages}
    return Survey(dataclasses.replace(environment, packages=packages), names)


def can_share_gpu(base: Side, new: Side, plan: TimingPlan) -> bool:
    """False where a second process is refused the GPU, as in exclusive-process mode."""
    with alone_on(plan.device), Process(base, plan) as first, Process(new, plan) as second:
        try:
            first.call("take_gpu")
        except WorkerError as error:
            raise UserError(f"the GPU cannot be used: {error}") from None
        try:
            second.call("take_gpu")
        except WorkerError:
            return False
    return True


def run_comparison(
    environments: Environments,
    targets: tuple[Target, Target],
    steps: Sequence[WorkOrder],
    cases: CaseChoice | None,
    plan: TimingPlan,
    say: Callable[[str], None],
) -> Record:
    """Opens both environments, and compares them."""
    environments.check_space(targets, at_once=2)
    for target in targets:
        environments.identity(target)  # refuses a wrong path before the other side is installed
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
    """Times the chosen cases and `orders` on two open sides."""
    started, clock = now(), time.monotonic()
    old = survey(base, plan, cases)
    workloads = [*(cases.among(old.workloads) if cases else []), *orders]
    current = survey(new, plan, cases)
    if plan.device == "cuda" and not can_share_gpu(base, new, plan):
        say("The GPU takes one process at a time, so the sides run one after the other.")
        plan = dataclasses.replace(plan, together=False)
    ratios = time_workloads(base, new, workloads, plan, say)
    comparison = Comparison(old.environment, ratios, CONFIDENCE, plan.margin)
    return Record(
        current.environment,
        results=[],
        started=started,
        seconds=round(time.monotonic() - clock, 1),
        comparison=comparison,
    )


def matrix_plan(device: str) -> TimingPlan:
    """Shorter than `ab`'s, as a matrix has some twenty workloads to time on each release.

    A clear verdict is not enough to stop at: two of these ratios make a third, with both errors.
    """
    return TimingPlan(
        device, margin=0.1, looks=2, seconds=math.inf, process_seconds=0.25, widest=1.25
    )


def _visible_gpu(gpu: str) -> dict[str, str]:
    """The variable that leaves a process one GPU of this type, on a host that may have several."""
    placement = place("cuda")
    for first, *_ in (placement.gpus, *placement.other_types):
        if first.name == gpu:
            return {"CUDA_VISIBLE_DEVICES": first.selector}
    raise UserError(f"the cases ran on the {gpu}, and this host has none")


def _side(name: str, python: str, changes: Mapping[str, str | None]) -> Side:
    variables = {key: text for key, text in {**os.environ, **changes}.items() if text is not None}
    return Side(name, Path(python), variables)


def main() -> None:
    request = json.loads(sys.argv[1])
    gpu = _visible_gpu(request["gpu"]) if request["gpu"] else {}
    base = _side("base", request["python"], request["variables"] | gpu)
    new = _side("new", sys.executable, gpu)
    own = [Path(folder) for folder in request["cases"]]
    named = (workload.rpartition(" ") for workload in request["workloads"])
    orders = [case_order(name, precision, own) for name, _, precision in named]
    plan = matrix_plan("cuda" if gpu else "cpu")
    write_record(compare_sides(base, new, orders, None, plan, tell), Path(request["out"]))


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(str(error))
