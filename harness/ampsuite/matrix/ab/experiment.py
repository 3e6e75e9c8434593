"""Times workloads on two sides in waves of fresh processes, until each has a clear answer."""

import contextlib
import json
import math
import os
import queue
import random
import statistics
import subprocess
import tempfile
import threading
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
from ampsuite.common.processes import Finished, end_of, started
from ampsuite.results.records.schema import Ratio
from ampsuite.runner.device_lock import alone_on

_WORKER = Path(__file__).with_name("worker.py")


@dataclass(frozen=True)
class Side:
    name: str  # "base" or "new"
    python: Path
    variables: Mapping[str, str] = field(default_factory=lambda: dict(os.environ))
    packages: Mapping[str, str] = field(default_factory=dict)


class WorkerError(Exception):
    """A request raised, or its process died or hung."""


class Process:
    def __init__(self, side: Side, device: str, threads: int, timeout: float) -> None:
        self.side = side
        self._timeout = timeout
        limits = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(threads))
        with contextlib.ExitStack() as resources:
            self._log = resources.enter_context(tempfile.TemporaryFile())
            self._child = resources.enter_context(
                started(
                    [side.python, _WORKER, device, str(threads)],
                    {**side.variables, **limits, "AMPSUITE_DEVICE": device},
                    subprocess.PIPE,
                    self._log,
                    source=subprocess.PIPE,
                )
            )
            self._resources = resources.pop_all()
        self._replies: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()

    def ask(self, *request: object) -> dict[str, Any]:
        self.send(*request)
        return self.receive()

    def send(self, *request: object) -> None:
        assert self._child.stdin is not None
        with contextlib.suppress(OSError):  # `receive` tells how it died
            self._child.stdin.write(json.dumps(request).encode() + b"\n")
            self._child.stdin.flush()

    def receive(self) -> dict[str, Any]:
        try:
            line = self._replies.get(timeout=self._timeout)
        except queue.Empty:
            raise self._failure(f"no answer in {self._timeout:g} s") from None
        if not line:
            raise self._failure(self._cause_of_death())
        reply: dict[str, Any] = json.loads(line)
        if "error" in reply:
            raise self._failure(reply["error"])
        return reply

    def close(self) -> None:
        self._resources.close()
        assert self._child.stdin is not None
        with contextlib.suppress(OSError):
            self._child.stdin.close()

    def _listen(self) -> None:
        assert self._child.stdout is not None
        with self._child.stdout as lines:
            for line in lines:
                # Anything else was printed while the interpreter started.
                if line.startswith(b'{"') and line.rstrip().endswith(b"}"):
                    self._replies.put(line)
        self._replies.put(b"")

    def _failure(self, cause: str) -> WorkerError:
        return WorkerError(f"{self.side.name} side: {cause}")

    def _cause_of_death(self) -> str:
        finished = Finished(self._child.wait(), "", end_of(self._log))
        said = f" after printing {finished.last_line[:200]!r}" if finished.last_line else ""
        return f"the process {finished.ending}{said}"


CONFIDENCE = 0.95  # that every interval in the table, at every look, holds its true ratio
PROCESSES_PER_LOOK = 3  # on each side

# Another process has just emptied the caches. Refilling them costs both sides the same, which would
# pull the ratio towards 1, so steps shorter than this get an untimed lead-in.
_SHORT_STEP_SECONDS = 0.03


class NotTimed(Exception):
    """Nothing is broken, but one side cannot time the workload."""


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
    together: bool = True  # False: the device takes one process at a time
    process_seconds: float = 0.7  # of timed blocks, for each process and workload
    # Stop at an interval whose high over low is at most this, and not at a clear verdict.
    widest: float | None = None

    @property
    def width(self) -> int:
        """Processes a side that are alive together. A GPU has room for few full-size models."""
        return PROCESSES_PER_LOOK if self.device == "cpu" else 1

    def start(self, side: Side) -> "contextlib.closing[Process]":
        return contextlib.closing(Process(side, self.device, self.threads, self.timeout))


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
            processes = [stack.enter_context(plan.start(side)) for side in sides]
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
    """The processes load side by side, and then run one at a time."""
    for process in processes:
        process.send(*workload.request)
    loaded = [process.receive() for process in processes]
    for process, reply in zip(processes, loaded, strict=True):
        if "unmeasurable" in reply:
            raise NotTimed(f"not timed on the {process.side.name} side: {reply['unmeasurable']}")
    step_seconds = statistics.geometric_mean(reply["seconds"] for reply in loaded)
    steps = block_steps(plan.device, step_seconds)
    lead_in = math.ceil(steps / 2) if step_seconds < _SHORT_STEP_SECONDS else 0
    block = ("time_block", lead_in, steps, random.randrange(os.cpu_count() or 1))
    count = max(MIN_ROUNDS, round(plan.process_seconds / (steps * step_seconds)))
    rounds = [
        timed_round(processes, lambda each: each.ask(*block)["seconds"]) for _ in range(count)
    ]
    return [
        _Figure(process.side, each, reply.get("batch"))
        for process, each, reply in zip(processes, summarize(rounds), loaded, strict=True)
    ]
