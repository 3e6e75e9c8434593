"""One pair of a matrix: `python -m ampsuite.matrix.ab.pair REQUEST`, in the environment under test.

It is a process of its own so that Slurm can run it on a node. `matrix.pairs` writes the request.
"""

import json
import math
import os
import sys
from collections.abc import Mapping
from pathlib import Path

from ampsuite.errors import UserError
from ampsuite.matrix.ab.experiment import TimingPlan
from ampsuite.matrix.ab.process import Side
from ampsuite.matrix.ab.run import compare_sides
from ampsuite.matrix.ab.workloads import case_order
from ampsuite.matrix.envs.environments import tell
from ampsuite.results.records.write import write_record
from ampsuite.runner.machine import place


def matrix_plan(device: str) -> TimingPlan:
    """Shorter than `ab`'s, as a matrix has some twenty workloads to time on each release.

    A clear verdict is not enough to stop at: two of these ratios make a third, with both errors.
    """
    return TimingPlan(
        device, margin=0.1, looks=2, seconds=math.inf, process_seconds=0.25, widest=1.25
    )


def _selecting(gpu: str) -> dict[str, str]:
    """The variable that leaves a process one GPU of this type, on a host that may have several."""
    placement = place("cuda")
    for first, *_ in (placement.cards, *placement.other_types):
        if first.name == gpu:
            return {"CUDA_VISIBLE_DEVICES": first.selector}
    raise UserError(f"the cases ran on the {gpu}, and this host has none")


def _side(name: str, python: str, changes: Mapping[str, str | None]) -> Side:
    variables = {key: text for key, text in {**os.environ, **changes}.items() if text is not None}
    return Side(name, Path(python), variables)


def main() -> None:
    request = json.loads(sys.argv[1])
    gpu = _selecting(request["gpu"]) if request["gpu"] else {}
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
