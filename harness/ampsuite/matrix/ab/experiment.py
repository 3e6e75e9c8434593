"""Times workloads on two sides, until each has a clear answer.

A *wave* is a set of fresh processes, as many for each side, that take turns at blocks of steps.
Each process gives one figure. A *look* adds three figures a side, and then checks whether the
confidence interval is narrow enough to stop.
"""

import contextlib
import math
import os
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ampsuite.common.paired_timing import (
    MIN_ROUNDS,
    Wave,
    block_steps,
    estimate,
    judge,
    summarize,
    timed_round,
)
from ampsuite.common.remote import Remote, RemoteError
from ampsuite.errors import UserError
from ampsuite.matrix.ab.worker import Loaded, NotTimed
from ampsuite.results.records.schema import Ratio
from ampsuite.runner.device_lock import alone_on

CONFIDENCE = 0.95  # that every interval in the table, at every look, holds its true ratio
PROCESSES_PER_LOOK = 3  # on each side

# Another process has just emptied the caches. Refilling them costs both sides the same, which would
# pull the ratio towards 1, so steps shorter than this get an untimed lead-in.
_SHORT_STEP_SECONDS = 0.03


@dataclass(frozen=True)
class Side:
    """One of the two environments that are compared."""

    name: str  # "base" or "new"
    python: Path
    variables: Mapping[str, str] = field(default_factory=lambda: dict(os.environ))
    packages: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class WorkOrder:
    """A workload, by its name in the record and the call that loads it."""

    name: str
    request: tuple[str, ...]  # the worker's method that loads it, and the arguments


@dataclass(frozen=True)
class TimingPlan:
    """How long and how precisely to time."""

    device: str = "cpu"
    threads: int = 1
    margin: float = 0.05
    looks: int = 4
    seconds: float = 60.0  # for each workload; the first look is always finished
    timeout: float = 600.0  # for one call to a worker
    together: bool = True  # False: the device takes one process at a time
    process_seconds: float = 0.7  # of timed blocks, for each process and workload
    # Stop at an interval whose high over low is at most this, and not at a clear verdict.
    widest: float | None = None

    @property
    def width(self) -> int:
        """Processes a side that are alive together. A GPU has room for few full-size models."""
        return PROCESSES_PER_LOOK if self.device == "cpu" else 1


class WorkerError(UserError):
    """A call raised, or its process died or hung."""


class Process:
    """A `worker.Worker` in one side's environment. Its errors name that side."""

    def __init__(self, side: Side, plan: TimingPlan) -> None:
        self.side, self._timeout = side, plan.timeout
        limits = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(plan.threads))
        self._remote = Remote(
            side.python,
            "ampsuite.matrix.ab.worker:Worker",
            plan.device,
            plan.threads,
            variables={**side.variables, **limits, "AMPSUITE_DEVICE": plan.device},
        )

    def __enter__(self) -> "Process":
        return self

    def __exit__(self, *exception: object) -> None:
        self._remote.close()

    def call(self, method: str, *arguments: object) -> Any:
        self.send(method, *arguments)
        return self.receive()

    def send(self, method: str, *arguments: object) -> None:
        self._remote.send(method, *arguments)

    def receive(self) -> Any:
        try:
            return self._remote.receive(self._timeout)
        except NotTimed as reason:
            raise NotTimed(f"not timed on the {self.side.name} side: {reason}") from None
        except (UserError, RemoteError) as error:
            raise WorkerError(f"{self.side.name} side: {error}") from None


@dataclass(frozen=True)
class _Figure:
    """One process's time for a step."""

    side: Side
    seconds: float
    batch: int | None


@dataclass
class _Timings:
    workload: WorkOrder
    waves: list[Wave] = field(default_factory=list)
    failure: Ratio | None = None


def time_workloads(
    base: Side,
    new: Side,
    workloads: Sequence[WorkOrder],
    plan: TimingPlan,
    progress: Callable[[str], None] = lambda text: None,
) -> list[Ratio]:
    """The ratio of step times, new over base, for each workload. One that fails spares the rest."""
    # Bonferroni: every look at every workload is a chance of a false alarm, used or not.
    error_rate = (1 - CONFIDENCE) / (plan.looks * max(len(workloads), 1))
    rows = [_Timings(workload) for workload in workloads]
    undecided = rows
    with alone_on(plan.device):
        deadline = time.monotonic() + plan.seconds * len(workloads)
        for look in range(1, plan.looks + 1):
            started = time.monotonic()
            progress(f"Look {look} of at most {plan.looks}: {len(undecided)} to time")
            for _ in range(PROCESSES_PER_LOOK // plan.width):
                _run_wave(base, new, undecided, plan)
            undecided = [row for row in undecided if _needs_another_look(row, error_rate, plan)]
            # The next look may meet more load than this one did.
            if not undecided or time.monotonic() + 1.3 * (time.monotonic() - started) > deadline:
                break
    return [row.failure or _ratio(row, error_rate, plan) for row in rows]


def _needs_another_look(row: _Timings, error_rate: float, plan: TimingPlan) -> bool:
    if row.failure:
        return False
    interval = estimate(row.waves, error_rate)
    if plan.widest:
        return interval.high / interval.low > plan.widest
    return judge(interval, plan.margin) == "inconclusive"


def _ratio(row: _Timings, error_rate: float, plan: TimingPlan) -> Ratio:
    interval = estimate(row.waves, error_rate)
    return Ratio(
        row.workload.name,
        judge(interval, plan.margin),
        interval.ratio,
        interval.low,
        interval.high,
        base_seconds=[seconds for wave in row.waves for seconds in wave.base],
        new_seconds=[seconds for wave in row.waves for seconds in wave.new],
    )


def _run_wave(base: Side, new: Side, rows: Sequence[_Timings], plan: TimingPlan) -> None:
    """Adds one wave of figures to each row, or marks the row as failed."""
    sides = random.sample([base, new] * plan.width, 2 * plan.width)
    figures: dict[WorkOrder, list[_Figure]] = {row.workload: [] for row in rows}
    for group in [sides] if plan.together else [[side] for side in sides]:
        for workload, found in _time_group(group, rows, plan).items():
            figures[workload] += found
    for row in (row for row in rows if not row.failure):
        found = figures[row.workload]
        if len({figure.batch for figure in found}) > 1:
            reason = "the device's memory does not hold the same batch for both sides"
            row.failure = Ratio(row.workload.name, "inconclusive", message=reason)
        else:
            times = ([each.seconds for each in found if each.side is side] for side in (base, new))
            row.waves.append(Wave(*times))


def _time_group(
    sides: Sequence[Side], rows: Sequence[_Timings], plan: TimingPlan
) -> dict[WorkOrder, list[_Figure]]:
    """Workloads share fresh processes, and so their imports. A failure gets the rest new ones."""
    figures = {}
    waiting = [row for row in rows if not row.failure]
    while waiting:
        with contextlib.ExitStack() as stack:
            processes = [stack.enter_context(Process(side, plan)) for side in sides]
            try:
                while waiting:
                    row = waiting.pop(0)
                    try:
                        figures[row.workload] = _measure(processes, row.workload, plan)
                    except NotTimed as why:
                        row.failure = Ratio(row.workload.name, "inconclusive", message=str(why))
            except WorkerError as error:
                row.failure = Ratio(row.workload.name, "error", message=str(error))
    return figures


def _measure(processes: Sequence[Process], workload: WorkOrder, plan: TimingPlan) -> list[_Figure]:
    """Loads the workload in all processes at once, and then times them in turns."""
    for process in processes:
        process.send(*workload.request)
    loaded: list[Loaded] = []
    refusals = []
    for process in processes:  # each reply is read, since the next workload reuses the processes
        try:
            loaded.append(process.receive())
        except NotTimed as refusal:
            refusals.append(refusal)
    if refusals:
        raise refusals[0]
    step_seconds = statistics.geometric_mean(each.step_seconds for each in loaded)
    steps = block_steps(plan.device, step_seconds)
    lead_in = math.ceil(steps / 2) if step_seconds < _SHORT_STEP_SECONDS else 0
    core = random.randrange(os.cpu_count() or 1)
    count = max(MIN_ROUNDS, round(plan.process_seconds / (steps * step_seconds)))
    rounds = [
        timed_round(processes, lambda process: process.call("time_block", lead_in, steps, core))
        for _ in range(count)
    ]
    return [
        _Figure(process.side, seconds, each.batch)
        for process, seconds, each in zip(processes, summarize(rounds), loaded, strict=True)
    ]
