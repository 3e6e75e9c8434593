"""Two real processes in one process group, started once and shared by all rank scenarios."""

import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

from ampsuite.case.trace import Failure, Trace
from ampsuite.common.paths import child_environment
from ampsuite.common.processes import kill_tree
from ampsuite.runner.loading import Trial
from ampsuite.runner.machine import ALL_GPUS


class Pair:
    def __init__(self, device: str) -> None:
        self.folder = tempfile.TemporaryDirectory(prefix="ampsuite-ranks-")
        cards = os.environ.get(ALL_GPUS, "").split(",")
        backend = "nccl" if device == "cuda" and len(cards) >= 2 else "gloo"
        store = (Path(self.folder.name) / "store").as_uri()
        self.processes = [
            subprocess.Popen(
                [sys.executable, "-m", "ampsuite.runner.rank_main", backend, store, str(rank)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                cwd=self.folder.name,
                env=child_environment(
                    **({"CUDA_VISIBLE_DEVICES": cards[rank]} if backend == "nccl" else {})
                ),
            )
            for rank in range(2)
        ]

    def ask(self, request: tuple[Trial, str, str, str | None, int]) -> list[Trace]:
        for process in self.processes:
            assert process.stdin is not None
            pickle.dump(request, process.stdin)
            process.stdin.flush()
        return [pickle.load(process.stdout) for process in self.processes if process.stdout]

    def close(self) -> None:
        for process in self.processes:
            kill_tree(process.pid)
            process.communicate()
        self.folder.cleanup()


_pairs: dict[str, Pair] = {}


def observe_form(trial: Trial, form: str, device: str, profile: str | None, seed: int) -> Trace:
    """Rank 0's trace, with rank 1's as its peer."""
    if device not in _pairs:
        _pairs[device] = Pair(device)
    try:
        first, second = _pairs[device].ask((trial, form, device, profile, seed))
    except (EOFError, OSError, pickle.UnpicklingError):
        stop()
        return Trace(failure=Failure(("RuntimeError",), "a rank died", form, fatal=True))
    except BaseException:
        stop()
        raise
    if (first.failure, len(first.losses)) != (second.failure, len(second.losses)):
        stop()  # the ranks are out of step, and their next collective would pair up wrongly
    # A rank whose peer has lost its GPU fails too, with an error that hides the cause.
    failures = sorted(
        filter(None, (first.failure, second.failure)), key=lambda each: not each.fatal
    )
    first.peer, first.failure = second, next(iter(failures), None)
    return first


def stop() -> None:
    while _pairs:
        _pairs.popitem()[1].close()
