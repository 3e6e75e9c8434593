"""Opens the two environments of a comparison, and asks each what it is."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from ampsuite.ab.experiment import TimingPlan
from ampsuite.ab.process import Process, Side, WorkerError
from ampsuite.envs import Environments, Target
from ampsuite.errors import UserError
from ampsuite.records import Environment
from ampsuite.records.decode import decode


@dataclass(frozen=True)
class Survey:
    environment: Environment
    threads: list[str]  # the names of the threads' workloads, if they were asked for


@contextlib.contextmanager
def open_side(environments: Environments, name: str, target: Target) -> Iterator[Side]:
    with environments.open(target) as prepared:
        # Dozens of processes will import torch, and compiling it anew triples what each costs.
        variables = {
            **prepared.variables,
            "PYTHONPYCACHEPREFIX": str(environments.home / "bytecode"),
        }
        variables.pop("PYTHONDONTWRITEBYTECODE", None)
        yield Side(name, prepared.python, variables)


def survey(side: Side, plan: TimingPlan, *, with_threads: bool) -> Survey:
    with contextlib.closing(Process(side, plan.device, plan.threads, plan.timeout)) as process:
        try:
            environment = decode(Environment, process.ask("describe_environment"))
            threads = process.ask("list_threads")["names"] if with_threads else []
        except WorkerError as error:
            raise UserError(str(error)) from None
    return Survey(environment, threads)
