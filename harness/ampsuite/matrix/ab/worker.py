"""One measured process: answers JSON requests, one a line, until its input closes.

It runs as a script in the environment under test. A user's step function is timed with nothing of
ampsuite's imported beside it.
"""

import contextlib
import dataclasses
import functools
import gc
import importlib.util
import inspect
import json
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ampsuite.runner.workloads import Timeable

WARM_UP_SECONDS = 0.15
WARM_UP_STEPS = 2
BLOCK_ATTEMPTS = 20


def seconds_queued() -> float:
    """How long this thread has waited, ready to run, for a core."""
    try:
        return int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    except (OSError, IndexError):
        return 0.0


@contextlib.contextmanager
def pinned(core: int) -> Iterator[None]:
    """A shared machine's cores differ in speed from moment to moment, so all sides use one."""
    allowed = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [allowed[core % len(allowed)]])
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def uses_cuda() -> bool:
    return "torch" in sys.modules and bool(sys.modules["torch"].cuda.is_initialized())


def stream(step: Callable[[], object], count: int) -> None:
    """Queues the steps, and waits for the GPU once."""
    for _ in range(count):
        step()
    if uses_cuda():
        sys.modules["torch"].cuda.synchronize()


def case_workloads(own: Sequence[str], case: str | None = None) -> dict[str, "Timeable"]:
    """Of every case, or of one, which then does not depend on the others being importable."""
    from ampsuite.common.paths import adopt, case_files, case_id
    from ampsuite.runner.workloads import workloads

    places = [Path(each) for each in own]
    adopt(filter(Path.is_dir, places))
    return workloads(file for file in case_files(places) if case in (None, case_id(file)))


class Worker:
    """Each public method is a request."""

    def __init__(self, device: str, threads: int) -> None:
        self._device = device
        # Beside a GPU or other threads, work goes on while this thread waits, so waiting counts.
        self._one_core = device == "cpu" and threads == 1 and sys.platform == "linux"
        self._loaded = contextlib.ExitStack()
        self._advance: Callable[[int], None] = lambda count: None
        self._skipped: Callable[[], int] = lambda: 0

    def describe_environment(self) -> dict[str, Any]:
        from ampsuite.runner import environment

        if problem := environment.import_problem([]):
            return {"error": problem}
        if self._device == "cuda" and not sys.modules["torch"].cuda.is_available():
            return {"error": "--device cuda: its torch finds no CUDA card"}
        described = environment.describe_environment(self._device)
        problem = environment.missing_kernels(described)
        return {"error": problem} if problem else dataclasses.asdict(described)

    def take_gpu(self) -> dict[str, Any]:
        import torch

        return {"held": torch.ones(1, device="cuda").item()}

    def list_cases(self, *own: str) -> dict[str, Any]:
        return {"names": list(case_workloads(own))}

    def load_case(self, name: str, precision: str, *own: str) -> dict[str, Any]:
        from ampsuite.runner.workloads import Unmeasurable

        self._unload()
        workload = case_workloads(own, name.partition("/")[0])[name]
        gc.freeze()  # each load collects twice, and walking torch's modules takes 0.2 s a time
        try:
            trainer = self._loaded.enter_context(workload.start(self._device, precision))
        except Unmeasurable as reason:
            return {"unmeasurable": str(reason)}
        self._advance, self._skipped = trainer.advance, trainer.skipped
        self._notice_threads()
        return {"seconds": self._time(1), "batch": trainer.batch}  # `start` has warmed it up

    def load_step(self, file: str, function: str) -> dict[str, Any]:
        self._unload()
        sys.argv = [file]
        sys.path.insert(0, str(Path(file).parent))
        spec = importlib.util.spec_from_file_location("__ampsuite_step__", file)
        assert spec is not None and spec.loader is not None
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        step = getattr(module, function, None)
        if not callable(step):
            return {"error": f"{Path(file).name} has no function named {function}"}
        first = step()
        if inspect.isgenerator(first):
            step = first.__next__
        elif inspect.iscoroutine(first):
            return {"error": f"{function} is async, so calling it does no work"}
        elif inspect.isroutine(first):
            step = first
        self._advance = functools.partial(stream, step)
        self._advance(1)
        # The record says which device its figures are from.
        if (used := "cuda" if uses_cuda() else "cpu") != self._device:
            return {"error": f"the step runs on {used}, so pass --device {used}"}
        return self._warm_up()

    def time_block(self, lead_in: int, steps: int, core: int) -> dict[str, Any]:
        # A skipped optimizer step is cheap, so a block that holds one is not a timing.
        for _ in range(BLOCK_ATTEMPTS):
            with pinned(core) if self._one_core else contextlib.nullcontext():
                self._advance(lead_in)
                seconds = self._time(steps)
            if not self._skipped():
                return {"seconds": seconds}
        raise RuntimeError(f"steps were skipped in each of {BLOCK_ATTEMPTS} blocks")

    def _time(self, steps: int) -> float:
        waited = seconds_queued if self._one_core else lambda: 0.0
        started, queued = time.perf_counter(), waited()
        self._advance(steps)
        queued = waited() - queued
        return max(time.perf_counter() - started - queued, 1e-9) / steps

    def _notice_threads(self) -> None:
        if "torch" in sys.modules and sys.modules["torch"].get_num_threads() > 1:
            self._one_core = False  # the workload has asked for threads of its own

    def _warm_up(self) -> dict[str, Any]:
        self._notice_threads()
        spent, done, steps = 0.0, 0, 1
        while True:
            seconds = self._time(steps)
            spent, done = spent + seconds * steps, done + steps
            if done >= WARM_UP_STEPS and spent >= WARM_UP_SECONDS:
                return {"seconds": seconds}
            steps = done

    def _unload(self) -> None:
        self._advance, self._skipped = (lambda count: None), (lambda: 0)
        self._loaded.close()
        gc.collect()


def describe(error: BaseException) -> str:
    summary = ": ".join([type(error).__name__, *str(error).strip().splitlines()[:1]])[:500]
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if frame.filename == sys.argv[0] != __file__]
    return f"{summary} ({Path(sys.argv[0]).name}:{theirs[-1].lineno})" if theirs else summary


def main() -> None:
    # The step may print or read, so the conversation moves off the standard streams.
    requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.path[:] = [folder for folder in sys.path if Path(folder) != Path(__file__).resolve().parent]
    worker = Worker(sys.argv[1], int(sys.argv[2]))
    for line in requests:
        name, *arguments = json.loads(line)
        try:
            reply = getattr(worker, name)(*arguments)
        except (Exception, SystemExit) as error:
            reply = {"error": describe(error)}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
