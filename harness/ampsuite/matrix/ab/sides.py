"""Opens the two environments of a comparison, and asks each what it is."""

import contextlib
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

from ampsuite.errors import UserError
from ampsuite.matrix.ab.experiment import TimingPlan
from ampsuite.matrix.ab.process import Side, WorkerError
from ampsuite.matrix.ab.workloads import CaseChoice
from ampsuite.matrix.envs.environments import Environments, Target
from ampsuite.results.records.decode import decode
from ampsuite.results.records.model import Environment
from ampsuite.runner.device_lock import alone_on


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
    with plan.start(side) as process:
        try:
            environment = decode(Environment, process.ask("describe_environment"))
            names = process.ask("list_cases", *map(str, cases.own))["names"] if cases else []
        except WorkerError as error:
            raise UserError(str(error)) from None
    packages = {**environment.packages, **side.packages}
    return Survey(dataclasses.replace(environment, packages=packages), names)


def can_share_gpu(base: Side, new: Side, plan: TimingPlan) -> bool:
    """False where a second process is refused the GPU, as in exclusive-process mode."""
    with alone_on(plan.device), plan.start(base) as first, plan.start(new) as second:
        try:
            first.ask("take_gpu")
        except WorkerError as error:
            raise UserError(f"the card cannot be used: {error}") from None
        try:
            second.ask("take_gpu")
        except WorkerError:
            return False
    return True
