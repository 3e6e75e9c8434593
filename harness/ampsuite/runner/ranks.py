"""Two real processes in one process group, started once and shared by all distributed scenarios."""

import atexit
import datetime
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ampsuite.case.trace import Failure, Trace
from ampsuite.common.paths import child_environment
from ampsuite.common.remote import Remote, RemoteError
from ampsuite.runner.loading import Trial
from ampsuite.runner.machine import ALL_GPUS


class Rank:
    """Lives in a rank's own process."""

    def __init__(self, backend: str, store: str, rank: int) -> None:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        torch.set_num_threads(1)
        torch.distributed.init_process_group(
            backend, store, datetime.timedelta(seconds=60), world_size=2, rank=rank
        )

    def call(self, observe: Callable[..., Trace], *arguments: Any) -> Trace:
        return observe(*arguments)


class Pair:
    def __init__(self, device: str) -> None:
        self.folder = tempfile.TemporaryDirectory(prefix="ampsuite-ranks-")
        gpus = os.environ.get(ALL_GPUS, "").split(",")
        backend = "nccl" if device == "cuda" and len(gpus) >= 2 else "gloo"
        store = (Path(self.folder.name) / "store").as_uri()
        self.ranks = [
            Remote(
                *(sys.executable, f"{__name__}:Rank", backend, store, rank),
                folder=Path(self.folder.name),
                variables=child_environment(
                    **({"CUDA_VISIBLE_DEVICES": gpus[rank]} if backend == "nccl" else {})
                ),
            )
            for rank in range(2)
        ]

    def ask(self, *request: Any) -> list[Trace]:
        for rank in self.ranks:
            rank.send("call", *request)
        return [rank.receive() for rank in self.ranks]

    def close(self) -> None:
        for rank in self.ranks:
            rank.close()
        self.folder.cleanup()


_pairs: dict[str, Pair] = {}


def on_both(
    observe: Callable[..., Trace], trial: Trial, role: str, device: str, *more: Any
) -> Trace:
    """Calls `observe` in each rank, and gives rank 0's trace with rank 1's as its peer."""
    if device not in _pairs:
        _pairs[device] = Pair(device)
    try:
        first, second = _pairs[device].ask(observe, trial, role, device, *more)
    except RemoteError as error:
        stop()
        return Trace(failure=Failure(("RuntimeError",), f"a rank died: {error}", role, fatal=True))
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


@atexit.register
def stop() -> None:
    while _pairs:
        _pairs.popitem()[1].close()
