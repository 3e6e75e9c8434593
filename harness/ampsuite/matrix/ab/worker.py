"""One measured process, in the environment under test. `experiment` calls it through a `Remote`.

torch and the runner are imported only for a case, so a user's step function is timed without them.
"""

import contextlib
import functools
import gc
import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ampsuite.common.paired_timing import time_block
from ampsuite.errors import UserError

if TYPE_CHECKING:
    from ampsuite.results.records.schema import Environment
    from ampsuite.runner.workloads import Timeable

_WARM_UP_SECONDS = 0.15
_WARM_UP_STEPS = 2
_BLOCK_ATTEMPTS = 20


class NotTimed(UserError):
    """Nothing is broken, but this torch cannot time the workload."""


class Loaded(NamedTuple):
    step_seconds: float  # a first estimate, from which the length of a block follows
    batch: int | None = None


@contextlib.contextmanager
def _reporting_errors() -> Iterator[None]:
    """Turns any exception into a one-line `UserError`, which `Remote` raises in the parent."""
    try:
        yield
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        summary = ": ".join([type(error).__name__, *str(error).strip().splitlines()[:1]])[:500]
        step_file = sys.argv[0]
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == step_file]
        where = f" ({Path(step_file).name}:{frames[-1].lineno})" if frames else ""
        raise UserError(summary + where) from None


class Worker:
    """Loads one workload at a time, and times blocks of its steps."""

    def __init__(self, device: str, threads: int) -> None:
        self._device = device
        self._one_core = device == "cpu" and threads == 1 and sys.platform == "linux"
        self._loaded = contextlib.ExitStack()
        self._advance: Callable[[int], None] = lambda count: None
        self._skipped: Callable[[], int] = lambda: 0

    @_reporting_errors()
    def describe_environment(self) -> "Environment":
        from ampsuite.runner import environment

        if problem := environment.import_problem([]):
            raise UserError(problem)
        if self._device == "cuda" and not sys.modules["torch"].cuda.is_available():
            raise UserError("--device cuda: its torch finds no CUDA GPU")
        described = environment.describe_environment(self._device)
        if problem := environment.missing_kernels(described):
            raise UserError(problem)
        return described

    @_reporting_errors()
    def take_gpu(self) -> None:
        """Makes a CUDA context, which this process then holds."""
        import torch

        torch.ones(1, device="cuda").item()

    @_reporting_errors()
    def list_cases(self, *own: str) -> list[str]:
        return list(_case_workloads(own))

    @_reporting_errors()
    def load_case(self, name: str, precision: str, *own: str) -> Loaded:
        from ampsuite.runner.workloads import Unmeasurable

        self._unload()
        workload = _case_workloads(own, name.partition("/")[0])[name]
        gc.freeze()  # each load collects twice, and walking torch's modules takes 0.2 s a time
        try:
            trainer = self._loaded.enter_context(workload.start(self._device, precision))
        except Unmeasurable as reason:
            raise NotTimed(str(reason)) from None
        self._advance, self._skipped = trainer.advance, trainer.skipped
        self._notice_threads()
        return Loaded(self._time(1), trainer.batch)  # `start` has warmed it up

    @_reporting_errors()
    def load_step(self, file: str, function: str) -> Loaded:
        """The function takes a step, returns a function that does, or yields after each step."""
        self._unload()
        sys.argv = [file]
        sys.path.insert(0, str(Path(file).parent))
        spec = importlib.util.spec_from_file_location("__ampsuite_step__", file)
        assert spec is not None and spec.loader is not None
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        step = getattr(module, function, None)
        if not callable(step):
            raise UserError(f"{Path(file).name} has no function named {function}")
        first = step()
        if inspect.isgenerator(first):
            step = first.__next__
        elif inspect.iscoroutine(first):
            raise UserError(f"{function} is async, so calling it does no work")
        elif inspect.isroutine(first):
            step = first
        self._advance = functools.partial(_take_steps, step)
        self._advance(1)
        # The record says which device its figures are from.
        if (used := "cuda" if _uses_cuda() else "cpu") != self._device:
            raise UserError(f"the step runs on {used}, so pass --device {used}")
        self._notice_threads()
        return Loaded(self._warm_up())

    @_reporting_errors()
    def time_block(self, lead_in: int, steps: int, core: int) -> float:
        """Seconds a step, after `lead_in` untimed ones."""
        # A skipped optimizer step is cheap, so a block that holds one is timed again.
        for _ in range(_BLOCK_ATTEMPTS):
            with _pinned(core) if self._one_core else contextlib.nullcontext():
                self._advance(lead_in)
                seconds = self._time(steps)
            if not self._skipped():
                return seconds
        raise UserError(f"steps were skipped in each of {_BLOCK_ATTEMPTS} blocks")

    def _time(self, steps: int) -> float:
        return time_block(self._advance, steps, self._one_core)

    def _notice_threads(self) -> None:
        if "torch" in sys.modules and sys.modules["torch"].get_num_threads() > 1:
            self._one_core = False  # the workload has asked for threads of its own

    def _warm_up(self) -> float:
        """Runs ever longer blocks, and gives the step time of the last."""
        spent, done, steps = 0.0, 0, 1
        while True:
            seconds = self._time(steps)
            spent, done = spent + seconds * steps, done + steps
            if done >= _WARM_UP_STEPS and spent >= _WARM_UP_SECONDS:
                return seconds
            steps = done

    def _unload(self) -> None:
        self._advance, self._skipped = (lambda count: None), (lambda: 0)
        self._loaded.close()
        gc.collect()


@contextlib.contextmanager
def _pinned(core: int) -> Iterator[None]:
    """A shared machine's cores differ in speed from moment to moment, so both sides use one."""
    allowed = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [allowed[core % len(allowed)]])
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def _uses_cuda() -> bool:
    return "torch" in sys.modules and bool(sys.modules["torch"].cuda.is_initialized())


def _take_steps(step: Callable[[], object], count: int) -> None:
    """Queues the steps, and waits for the GPU once."""
    for _ in range(count):
        step()
    if _uses_cuda():
        sys.modules["torch"].cuda.synchronize()


def _case_workloads(own: Sequence[str], case: str | None = None) -> dict[str, "Timeable"]:
    """Of every case, or of one, which then does not depend on the others being importable."""
    from ampsuite.common.paths import adopt, case_files, case_id
    from ampsuite.runner.workloads import workloads

    places = [Path(each) for each in own]
    adopt(filter(Path.is_dir, places))
    return workloads(file for file in case_files(places) if case in (None, case_id(file)))
