"""How often `ampsuite ab` and pytest-benchmark's 5% threshold are wrong, on real timings.

    python benchmarks/ab_calibration.py [--identical 40] [--planted 20]

A planted step runs eleven training iterations where the base runs ten. Both tools judge each trial
in turn, so they meet the same load. Exits 1 if ab misses a target.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from pytest_benchmark.utils import parse_compare_fail

from ampsuite.matrix.ab.experiment import Side, TimingPlan, WorkOrder, time_workloads

STEP = Path(__file__).resolve().parent / "steps" / "small_mlp.py"
THRESHOLDS = ("mean:5%", "median:5%", "min:5%")
TEST = f"""
import runpy

def test_step(benchmark):
    step = runpy.run_path({str(STEP)!r})["step"]
    step()
    benchmark(step)
"""


@dataclass(frozen=True)
class Trial:
    planted: bool
    verdict: str
    ratio: float
    seconds: float
    load: float
    thresholds_failed: list[str]


def variables(planted: bool) -> dict[str, str]:
    return {**os.environ, "OMP_NUM_THREADS": "1", "ITERATIONS": "11" if planted else "10"}


def pytest_benchmark_stats(folder: Path, planted: bool) -> dict[str, float]:
    """One separate run with its default settings, as a CI job would make it."""
    (folder / "test_step.py").write_text(TEST)
    subprocess.run(
        [sys.executable, "-m", "pytest", "-pbenchmark", "--benchmark-json=run.json"],
        cwd=folder,
        env=variables(planted) | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        check=True,
        capture_output=True,
    )
    return dict(json.loads((folder / "run.json").read_text())["benchmarks"][0]["stats"])


def run_trial(planted: bool, folder: Path) -> Trial:
    python = Path(sys.executable)
    base, new = Side("base", python, variables(False)), Side("new", python, variables(planted))
    started = time.monotonic()
    (row,) = time_workloads(
        base, new, [WorkOrder("step", ("load_step", str(STEP), "step"))], TimingPlan()
    )
    seconds = time.monotonic() - started
    if row.ratio is None:
        sys.exit(row.message)
    before, after = pytest_benchmark_stats(folder, False), pytest_benchmark_stats(folder, planted)
    failed = [rule for rule in THRESHOLDS if parse_compare_fail(rule).fails(after, before)]
    return Trial(planted, row.verdict, row.ratio, seconds, os.getloadavg()[0], failed)


def report(trials: list[Trial]) -> bool:
    identical = [trial for trial in trials if not trial.planted]
    planted = [trial for trial in trials if trial.planted]
    alarms = sum(trial.verdict in ("slower", "faster") for trial in identical)
    caught = sum(trial.verdict == "slower" for trial in planted)
    print(f"\n{'':30}{'false alarms':16}planted 10% caught")
    print(f"{'ampsuite ab':30}{f'{alarms} of {len(identical)}':16}{caught} of {len(planted)}")
    for rule in THRESHOLDS:
        wrong, right = (sum(rule in t.thresholds_failed for t in ts) for ts in (identical, planted))
        print(
            f"{f'pytest-benchmark {rule}':30}{f'{wrong} of {len(identical)}':16}"
            f"{right} of {len(planted)}"
        )
    seconds, loads = [t.seconds for t in trials], [t.load for t in trials]
    print(f"ab inconclusive: {sum(t.verdict == 'inconclusive' for t in trials)} of {len(trials)}")
    print(f"ab seconds: median {statistics.median(seconds):.0f}, longest {max(seconds):.0f}")
    print(f"load average on {os.cpu_count()} cores: {min(loads):.1f} to {max(loads):.1f}")
    return alarms <= len(identical) / 40 and caught >= 0.9 * len(planted) and max(seconds) <= 60


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--identical", type=int, default=40)
    parser.add_argument("--planted", type=int, default=20)
    options = parser.parse_args()
    order = [False] * options.identical + [True] * options.planted
    random.Random(0).shuffle(order)
    trials = []
    with tempfile.TemporaryDirectory() as folder:
        for planted in order:
            trials.append(run_trial(planted, Path(folder)))
            print(trials[-1], flush=True)
    sys.exit(0 if report(trials) else 1)


if __name__ == "__main__":
    main()
