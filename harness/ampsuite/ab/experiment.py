"""Times workloads on two sides in waves of fresh processes, until each has a clear answer."""

import contextlib
import math
import os
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from ampsuite.ab.inference import Wave, estimate, judge, summarize
from ampsuite.ab.process import NotTimed, Process, Side, WorkerError
from ampsuite.device_lock import alone_on
from ampsuite.records import Ratio

CONFIDENCE = 0.95  # that every interval in the table, at every look, holds its true ratio
PROCESSES_PER_LOOK = 3  # on each side

# Blocks are short so that both sides meet the same disturbances.
_BLOCK_SECONDS = 0.012
_SECONDS_PER_PROCESS = 0.7
_MIN_ROUNDS = 3
# Another process has just emptied the caches. Refilling them costs both sides the same, which would
# pull the ratio towards 1, so steps shorter than this get an untimed lead-in.
_SHORT_STEP_SECONDS = 0.1


@dataclass(frozen=True)
class WorkOrder:
    name: str
    request: tuple[str, ...]  # what makes a worker load it


@dataclass(frozen=True)
class TimingPlan:
    device: str = "cpu"
    threads: int = 1
    margin: float = 0.05
    looks: int = 4
    seconds: float = 60.0  # for each workload; the first look is always finished
    timeout: float = 600.0  # for one request

    @property
    def width(self) -> int:
        """Processes a side that are alive together. A card has room for few full-size models."""
        return PROCESSES_PER_LOOK if self.device == "cpu" else 1


@dataclass
class _Timings:
    workload: WorkOrder
    waves: list[Wave] = field(default_factory=list)
    failure: Ratio | None = None


def compare(
    base: Side,
    new: Side,
    workloads: Sequence[WorkOrder],
    plan: TimingPlan,
    progress: Callable[[str], None] = lambda text: None,
) -> list[Ratio]:
    # Bonferroni: every look at every workload is a chance of a false alarm, used or not.
    error_rate = (1 - CONFIDENCE) / (plan.looks * len(workloads))
    rows = [_Timings(workload) for workload in workloads]
    undecided = rows
    with alone_on(plan.device):
        deadline = time.monotonic() + plan.seconds * len(workloads)
        for look in range(1, plan.looks + 1):
            started = time.monotonic()
            progress(f"Look {look} of at most {plan.looks}: {len(undecided)} to time")
            for _ in range(PROCESSES_PER_LOOK // plan.width):
                _run_wave(base, new, undecided, plan)
            undecided = [
                row
                for row in undecided
                if not row.failure and _ratio(row, error_rate, plan).verdict == "inconclusive"
            ]
            # The next look may meet more load than this one did.
            if not undecided or time.monotonic() + 1.3 * (time.monotonic() - started) > deadline:
                break
    return [row.failure or _ratio(row, error_rate, plan) for row in rows]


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
    """Workloads share a wave's processes, and so its imports. A failure gets the rest new ones."""
    waiting = [row for row in rows if not row.failure]
    while waiting:
        with _fresh_processes([base, new] * plan.width, plan) as processes:
            while waiting:
                row = waiting.pop(0)
                try:
                    figures = _measure(processes, row.workload)
                except NotTimed as reason:
                    row.failure = Ratio(row.workload.name, "inconclusive", message=str(reason))
                    break
                except WorkerError as error:
                    row.failure = Ratio(row.workload.name, "error", message=str(error))
                    break
                timed = list(zip(processes, figures, strict=True))
                row.waves.append(
                    Wave(
                        base=[seconds for process, seconds in timed if process.side is base],
                        new=[seconds for process, seconds in timed if process.side is new],
                    )
                )


@contextlib.contextmanager
def _fresh_processes(sides: list[Side], plan: TimingPlan) -> Iterator[list[Process]]:
    random.shuffle(sides)
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(
                contextlib.closing(Process(side, plan.device, plan.threads, plan.timeout))
            )
            for side in sides
        ]


def _measure(processes: Sequence[Process], workload: WorkOrder) -> list[float]:
    """Each process's step time. They load side by side, and then run one at a time."""
    for process in processes:
        process.send(*workload.request)
    loaded = [process.receive() for process in processes]
    if len({reply.get("batch") for reply in loaded}) > 1:
        raise NotTimed("the device's memory does not hold the same batch for both sides")
    step_seconds = statistics.geometric_mean(reply["seconds"] for reply in loaded)
    steps = math.ceil(_BLOCK_SECONDS / step_seconds)
    lead_in = math.ceil(steps / 2) if step_seconds < _SHORT_STEP_SECONDS else 0
    block = ("time_block", lead_in, steps, random.randrange(os.cpu_count() or 1))
    rounds = []
    for _ in range(max(_MIN_ROUNDS, round(_SECONDS_PER_PROCESS / (steps * step_seconds)))):
        order = random.sample(processes, len(processes))
        seconds = {process: process.ask(*block)["seconds"] for process in order}
        rounds.append([seconds[process] for process in processes])
    return summarize(rounds)
