"""Runs one form in isolation, and keeps what it did."""

import contextlib
import re
import warnings
from collections.abc import Callable, Iterator

import torch

from ampsuite.case.run import Run, SetupError, Steps
from ampsuite.case.trace import Trace
from ampsuite.compat.cuda import allocations_on_the_gpu
from ampsuite.compat.shim import needs_shim, scaler_shim
from ampsuite.compat.state import isolated
from ampsuite.runner.faults import describe_failure, is_ctrl_c

_SCALER_DISABLED = re.compile(r"GradScaler is enabled, but .* Disabling")


def amp_dtype(device: str) -> torch.dtype:
    """fp16, except under the shim, where the CPU has little or no fp16 arithmetic."""
    return torch.bfloat16 if needs_shim(device) else torch.float16


@contextlib.contextmanager
def prepared(run: Run) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(isolated(run.seed))
        if needs_shim(run.device):
            stack.enter_context(scaler_shim(lambda: setattr(run, "emulated", True)))
        yield


def observe(form: Callable[[Run], Steps | None], run: Run) -> Trace:
    trace, allocated = Trace(notes=run.notes, facts=run.facts), allocations_on_the_gpu()
    with warnings.catch_warnings(record=True) as caught, prepared(run):
        warnings.simplefilter("always")
        torch.backends.cudnn.deterministic = True  # for verdicts only: timing keeps the default
        try:
            with _waiting_for_the_gpu():
                _follow(form(run), run, trace)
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
    """A kernel fails after its call has returned. This lays the failure on the form that ran it."""
    try:
        yield
    finally:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()


def _follow(steps: Steps | None, run: Run, trace: Trace) -> None:
    if steps is None:
        return
    if not isinstance(steps, Iterator):
        raise SetupError(f"a form yields its losses, and this one returns {type(steps).__name__}")
    start = None
    # Closed here, so that an autocast region that the form holds open ends before the next form.
    with contextlib.closing(steps):  # type: ignore[type-var]
        for loss in steps:
            if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
                raise SetupError(
                    f"a form yields each loss as a one-element tensor, not {loss!r:.60}"
                )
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
