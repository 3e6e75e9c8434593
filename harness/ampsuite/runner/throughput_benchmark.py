"""The pytest-benchmark module that `throughput.py` runs in a process of its own."""

import itertools
import json
import math
import os
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch

from ampsuite.common.paired_timing import seconds_queued
from ampsuite.compat.cuda import kernel_switches
from ampsuite.compat.tensors import DTYPES
from ampsuite.runner.observe import describe_failure, lost_the_gpu
from ampsuite.runner.throughput import FINISHED, REQUEST, read_log
from ampsuite.runner.workloads import Trainer, Unmeasurable, workloads

_VALUES = np.linspace(0, 1, 30_000, dtype=np.float32)
_SECONDS_EACH = {"cpu": 0.25, "cuda": 4.0}
_ROUNDS = range(5, 41)
# A GPU idles at the start of each round, which a round of this length makes negligible.
_ROUND_SECONDS = {"cpu": 0.0, "cuda": 0.5}
_request = json.loads(os.environ[REQUEST])
_workloads = workloads(map(Path, _request["files"]))


class CpuCalibration:
    """The speed of the processor itself while a workload was timed, which is not torch's doing.

    On a shared machine a step waits for a core, and runs slower while a neighbour uses the same
    one. The scheduler accounts for the first. A fixed sum, timed between rounds, shows the second.
    """

    def __init__(self, work: Callable[[], object]) -> None:
        self._work = work
        self._waits: list[float] = []
        self._paces: list[float] = []

    def before_round(self) -> None:
        np.exp(_VALUES)  # into the cache
        start = time.thread_time()
        for _ in range(20):
            np.exp(_VALUES)
        self._paces.append(time.thread_time() - start)

    def round(self) -> None:
        before = seconds_queued()
        self._work()
        self._waits.append(seconds_queued() - before)

    def seconds(self, rounds: Sequence[float]) -> float:
        """What the fixed sum would have taken in the median round; 0 where no clock can tell."""
        self.before_round()
        if not all(self._paces):
            return 0.0
        paces = map(statistics.fmean, itertools.pairwise(self._paces))
        sums = [
            (took - wait) / pace
            for took, wait, pace in zip(rounds, self._waits, paces, strict=True)
        ]
        return float(f"{statistics.median(rounds) / statistics.median(sums):.4g}")


def _log(**entry: Any) -> None:
    """A line for each outcome, so that a crash loses none of the earlier ones."""
    with Path(_request["log"]).open("a", encoding="utf-8") as log:
        print(json.dumps(entry), file=log)


def _time(benchmark: Any, trainer: Trainer, device: str) -> dict[str, Any]:
    steps = max(1, math.ceil(_ROUND_SECONDS[device] / trainer.step_seconds))
    affordable = int(_SECONDS_EACH[device] / (steps * trainer.step_seconds))
    rounds = min(max(affordable, _ROUNDS[0]), _ROUNDS[-1])
    calibration = CpuCalibration(lambda: trainer.advance(steps))
    benchmark.pedantic(calibration.round, setup=calibration.before_round, rounds=rounds)
    if skipped := trainer.skipped():
        raise Unmeasurable(f"{skipped} of {rounds * steps} steps were skipped")
    if not trainer.is_finite():
        raise Unmeasurable("its weights became non-finite")
    seconds = [each / steps for each in benchmark.stats.stats.data]
    low, median, high = statistics.quantiles(seconds)
    return {
        "samples_per_s": float(f"{trainer.batch / median:.4g}"),
        "size": trainer.size,
        "batch": trainer.batch,
        "threads": torch.get_num_threads(),
        "step_seconds": [float(f"{each:.4g}") for each in seconds],
        "spread": round((high - low) / median, 3),
        "peak_memory_bytes": trainer.peak_memory_bytes,
        "steps_applied": rounds * steps,
        "switches": kernel_switches() if device == "cuda" else {},
        "yardstick": calibration.seconds(benchmark.stats.stats.data) if device == "cpu" else 0.0,
    }


@pytest.mark.parametrize("precision", DTYPES)
@pytest.mark.parametrize("name", _workloads)
def test_throughput(benchmark: Any, name: str, precision: str) -> None:
    if (name, precision) in read_log(Path(_request["log"])):
        pytest.skip("an earlier process got this far")
    workload, device = _workloads[name], _request["device"]
    which = {"case": workload.case, "workload": name, "precision": precision}
    _log(**which, error="the timing process died or ran out of time")
    try:
        with workload.start(device, precision) as trainer:
            _log(**which, **_time(benchmark, trainer, device))
    except (Unmeasurable, pytest.skip.Exception) as reason:
        _log(**which, omitted=str(reason))
    except (Exception, SystemExit) as error:
        _log(**which, error=str(describe_failure(error)))
        if lost_the_gpu(error):
            os._exit(1)  # a fresh process takes over


def test_finished() -> None:
    Path(_request["log"]).with_name(FINISHED).touch()
