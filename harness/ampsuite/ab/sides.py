"""Opens the two environments of a comparison, and asks each what it is."""

import contextlib
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

from ampsuite.ab.experiment import TimingPlan
from ampsuite.ab.process import Side, WorkerError
from ampsuite.ab.workloads import CaseChoice
from ampsuite.device_lock import alone_on
from ampsuite.envs import Environments, Target
from ampsuite.errors import UserError
from ampsuite.records import Environment
from ampsuite.records.decode import decode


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


def can_share_card(base: Side, new: Side, plan: TimingPlan) -> bool:
    """False where a second process is refused the card, as in exclusive-process mode."""
    with alone_on(plan.device), plan.start(base) as first, plan.start(new) as second:
        try:
            first.ask("take_card")
        except WorkerError as error:
            raise UserError(f"the card cannot be used: {error}") from None
        try:
            second.ask("take_card")
        except WorkerError:
            return False
    return True
