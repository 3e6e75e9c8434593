"""Times the workloads once the parallel work is over: pytest-benchmark is off under xdist."""

import json
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ampsuite.common.paths import child_environment
from ampsuite.common.processes import run_child
from ampsuite.results.records.decode import decode
from ampsuite.results.records.schema import Result, Throughput
from ampsuite.runner.device_lock import alone_on

REQUEST = "AMPSUITE_TIMING"
FINISHED = "timing-finished"  # a file that the process makes once it has tried every workload
_TIME_LIMIT_S = 600  # for each workload and precision


@dataclass
class Timing:
    figures: list[Throughput] = field(default_factory=list)
    errors: list[Result] = field(default_factory=list)
    omissions: list[str] = field(default_factory=list)


def measure_throughput(
    files: list[str], device: str, variables: dict[str, str], scratch: Path
) -> Timing:
    log = scratch / "timing.jsonl"
    log.write_text("")
    request = json.dumps({"files": files, "device": device, "log": str(log)})
    environment = child_environment(
        **variables, **{REQUEST: request}, OMP_NUM_THREADS="1", MKL_NUM_THREADS="1"
    )
    environment.pop("PYTEST_ADDOPTS", None)
    command = [
        *(
            sys.executable,
            "-m",
            "pytest",
            str(Path(__file__).with_name("throughput_benchmark.py")),
            "-q",
        ),
        *("-c", os.devnull, "--rootdir", str(scratch), "--noconftest", "-p", "no:cacheprovider"),
        *("--import-mode=importlib", f"--timeout={_TIME_LIMIT_S}", "--timeout-method=thread"),
    ]
    with alone_on(device):
        # A workload that ends the process costs only itself: the next process goes on after it.
        while True:
            reached = len(read_log(log))
            process = run_child(command, environment, folder=scratch)
            if (scratch / FINISHED).exists() or len(read_log(log)) == reached:
                break
    timing = _read(log, device)
    if not (scratch / FINISHED).exists():
        reason = f"the timing process {process.ending}: {process.last_line}"
        timing.errors.append(_error("throughput", "throughput", device, reason))
    return timing


def read_log(log: Path) -> dict[tuple[str, str], dict[str, Any]]:
    """The last entry for each workload and precision."""
    entries = map(json.loads, log.read_text(encoding="utf-8").splitlines())
    return {(entry["workload"], entry["precision"]): entry for entry in entries}


def _error(result_id: str, case: str, device: str, message: str) -> Result:
    return Result(result_id, case, "error", False, "gpu" if device == "cuda" else "cpu", message)


def _read(log: Path, device: str) -> Timing:
    timing = Timing()
    omitted: dict[str, list[str]] = {}
    for (name, precision), entry in read_log(log).items():
        if "error" in entry:
            label = "-".join(["throughput", *name.split("/")[1:], precision])
            result_id = f"{entry['case']}[{label}]"
            timing.errors.append(_error(result_id, entry["case"], device, entry["error"]))
        elif "omitted" in entry:
            omitted.setdefault(entry["omitted"], []).append(f"{name} {precision}")
        else:
            timing.figures.append(decode(Throughput, entry))
    timing.omissions = [
        f"not timed, as {why}: {', '.join(names)}" for why, names in omitted.items()
    ]
    return timing
