"""Runs one case function in isolation, and describes what it did as a `Trace`.

Nothing is judged here. An exception is only classified, by where it was raised and what it says,
as torch's, the case author's or the machine's.
"""

import contextlib
import dis
import re
import traceback
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from types import TracebackType

import torch

from ampsuite.case.run import Run, SetupError, Steps
from ampsuite.case.trace import Failure, Trace
from ampsuite.compat import emulation, patching
from ampsuite.compat.cuda import allocations_on_the_gpu
from ampsuite.compat.shim import needs_shim, scaler_shim
from ampsuite.compat.state import isolated

_SCALER_DISABLED = re.compile(r"GradScaler is enabled, but .* Disabling")
_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|bad_alloc|ALLOC_FAILED", re.I)
# After any of these, the process cannot trust its CUDA context, or has none.
_GPU_LOST = re.compile(
    r"device-side assert|busy or unavailable|illegal (memory access|instruction)"
    r"|misaligned address|unspecified launch failure|launch timed out|uncorrectable (ECC|NVLink)"
    r"|CUDA (driver|unknown) |CUDA error: (unknown error|initialization error|system |hardware )"
    r"|no CUDA-capable device|No CUDA GPUs are available|Found no NVIDIA driver|fallen off the bus"
    r"|CU(BLAS|DNN|SOLVER|SPARSE)_STATUS_(NOT_INITIALIZED|EXECUTION_FAILED|INTERNAL_ERROR|MAPPING)"
    r"|nccl(UnhandledCuda|System|Internal|Remote)Error"
)
# torch's C++ raises in its caller's frame, and a missing attribute of None is a lost gradient.
_ABOUT_TORCH = re.compile(r"ScalarType|dtype|Half|BFloat16|'NoneType' object (has no|is not sub)")


def amp_dtype(device: str) -> torch.dtype:
    """fp16, except under the shim, where the CPU has little or no fp16 arithmetic."""
    return torch.bfloat16 if needs_shim(device) else torch.float16


@contextlib.contextmanager
def prepared(run: Run) -> Iterator[None]:
    """Seeded, with torch's settings restored afterwards, and with the shim where it is needed."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(isolated(run.seed))
        if needs_shim(run.device):
            stack.enter_context(scaler_shim(lambda: setattr(run, "emulated", True)))
        yield


def observe(function: Callable[[Run], Steps | None], run: Run) -> Trace:
    trace, allocated = Trace(notes=run.notes, facts=run.facts), allocations_on_the_gpu()
    with warnings.catch_warnings(record=True) as caught, prepared(run):
        warnings.simplefilter("always")
        torch.backends.cudnn.deterministic = True  # for verdicts only: timing keeps the default
        try:
            with _waiting_for_the_gpu():
                _follow(function(run), run, trace)
        except (Exception, SystemExit, KeyboardInterrupt) as error:
            if is_ctrl_c(error):
                raise
            trace.failure = describe_failure(error)
    trace.warnings = list(dict.fromkeys(str(warning.message) for warning in caught))
    for text in filter(_SCALER_DISABLED.search, trace.warnings):
        trace.failure = describe_failure(SetupError(text))
    trace.checks, trace.emulated = run.checks, run.emulated
    trace.used_the_gpu = allocations_on_the_gpu() > allocated
    return trace


@contextlib.contextmanager
def _waiting_for_the_gpu() -> Iterator[None]:
    """A kernel fails after its call has returned. This gives the error to the right case."""
    try:
        yield
    finally:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()


def _follow(steps: Steps | None, run: Run, trace: Trace) -> None:
    """Takes the steps one at a time, and notes the loss, the scale and whether a weight moved."""
    if steps is None:
        return
    if not isinstance(steps, Iterator):
        raise SetupError(f"it has to yield its losses, and it returns {type(steps).__name__}")
    start = None
    # Closed here, so that an autocast region that it holds open ends before the next function.
    with contextlib.closing(steps):  # type: ignore[type-var]
        for loss in steps:
            if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
                raise SetupError(f"yield each loss as a one-element tensor, not {loss!r:.60}")
            start = run.last_weights if start is None else start
            trace.losses.append(loss.item())
            trace.moved.append(run.moved())
            if run.last_scaler is not None and run.last_scaler.is_enabled():
                trace.scales.append(run.last_scaler.get_scale())
    trace.weights = run.weights()
    if start is not None and start.shape == trace.weights.shape:
        trace.travelled = trace.weights.dist(start).item()
    modules = [each for each in run.tracked if isinstance(each, torch.nn.Module)]
    buffers = [buffer for module in modules for buffer in module.buffers()]
    trace.finite = all(tensor.isfinite().all() for tensor in (trace.weights, *buffers))


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


def lost_the_gpu(error: BaseException) -> bool:
    return any(_GPU_LOST.search(str(each)) for each in _with_causes(error))


def is_ctrl_c(error: BaseException) -> bool:
    """A `raise KeyboardInterrupt` in a case is not."""
    last = _innermost(error)
    return isinstance(error, KeyboardInterrupt) and not (last and _at_a_raise(last))


def describe_failure(error: BaseException) -> Failure:
    """`fatal` marks what says nothing about AMP: a typo in the case, or a fault of the machine.

    `by_case` marks a `raise` outside torch, which never counts as a reproduced error.
    """
    last, poisons = _innermost(error), lost_the_gpu(error)
    outside_torch = last is not None and not _in_torch(last)
    a_typo = isinstance(error, TypeError | NameError | AttributeError) and outside_torch
    a_typo = a_typo and not _ABOUT_TORCH.search(str(error))
    no_error = not isinstance(error, Exception)  # such as SystemExit
    return Failure(
        types=tuple(kind.__name__ for kind in type(error).__mro__),
        text=str(error).encode(errors="replace").decode(),
        function=last.tb_frame.f_code.co_name if last else "",
        by_case=last is not None and outside_torch and _at_a_raise(last),
        fatal=isinstance(error, SetupError | ImportError | OSError)
        or any((no_error, a_typo, poisons, is_out_of_memory(error))),
        poisons=poisons,
        traceback="".join(traceback.format_exception(error)),
    )


def _with_causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _innermost(error: BaseException) -> TracebackType | None:
    """The emulation's frames stand for torch's C++, which has none."""
    last = entry = error.__traceback__
    while entry is not None:
        module = str(entry.tb_frame.f_globals.get("__name__"))
        if not module.startswith((emulation.__name__, patching.__name__)):
            last = entry
        entry = entry.tb_next
    return last


def _in_torch(place: TracebackType) -> bool:
    return Path(place.tb_frame.f_code.co_filename).is_relative_to(Path(torch.__file__).parent)


def _at_a_raise(place: TracebackType) -> bool:
    return dis.opname[place.tb_frame.f_code.co_code[place.tb_lasti]] == "RAISE_VARARGS"
