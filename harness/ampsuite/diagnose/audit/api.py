"""`ampsuite.audit`: checks the input, gives the verdicts, and then looks for plans and costs."""

import contextlib
import dataclasses
import functools
import inspect
import math
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from ampsuite.compat.dispatch import uncompiled
from ampsuite.compat.tensors import DTYPES, SIXTEEN_BIT, dtype_name
from ampsuite.diagnose.audit import cost, trials, verdict
from ampsuite.diagnose.audit.apply import plain_torch
from ampsuite.diagnose.audit.hardware import device_info
from ampsuite.diagnose.audit.locations import code_line
from ampsuite.diagnose.audit.passes import Loss, PassRunner, describe
from ampsuite.diagnose.audit.report import AuditReport, verdicts_text
from ampsuite.diagnose.audit.results import (
    PRECISIONS,
    Comparison,
    Fault,
    Fp32Plan,
    PrecisionAudit,
    checked_precisions,
)
from ampsuite.diagnose.audit.search import PlanSearch
from ampsuite.diagnose.audit.snapshot import ModelSnapshot
from ampsuite.diagnose.audit.tracing import Trace
from ampsuite.diagnose.audit.trials import Trial, Trials
from ampsuite.diagnose.audit.updates import UpdateCheck
from ampsuite.errors import UserError

_REPEATS_WITHIN = 1e-3  # a GPU's atomic sums differ from run to run
_NOT_16_BITS = "so 16 bits are not the cause"


def audit(
    model: nn.Module,
    loss: Loss | Sequence[Loss],
    *,
    optimizer: torch.optim.Optimizer | None = None,
    precisions: str | Sequence[str] = PRECISIONS,
    emulate_cuda: bool = False,
    timing_seconds: float = 30.0,
) -> AuditReport:
    """Runs the model in 16 bits and in fp32, compares the two, and leaves it as it was.

    `loss()` runs the model on one batch, and returns the loss or, for inference, the outputs. A
    list of such functions stands for several batches. `timing_seconds` is roughly the most that
    time and memory may take to measure in each precision; 0 leaves them out. Once the verdicts are
    known, an interrupt returns the report as far as it has got.
    """
    run = Audit(model, loss, optimizer, precisions, emulate_cuda, timing_seconds)
    report = run.judge()
    if not report.safe and _is_interactive():
        print(verdicts_text(report), file=sys.stderr, flush=True)
    return run.finish()


class Audit:
    """One audit, in two calls so that the verdicts can be shown before the slow part."""

    def __init__(
        self,
        model: nn.Module,
        loss: Loss | Sequence[Loss],
        optimizer: torch.optim.Optimizer | None,
        precisions: str | Sequence[str],
        emulate_cuda: bool,
        timing_seconds: float,
    ) -> None:
        self._precisions = checked_precisions(precisions)
        self._device = _device_of(model)
        self._losses = _checked_losses(loss)
        _check_optimizer(optimizer, model)
        if emulate_cuda and self._device.type == "cuda":
            raise UserError("the model is on a GPU, so CUDA's policy needs no emulation")
        self._emulate_cuda, self._timing_seconds = emulate_cuda, timing_seconds
        self._progress = _ProgressLine()
        self._runner = PassRunner(
            model, device_info(self._device), ModelSnapshot(model), self._progress.count_pass
        )
        self._updates = UpdateCheck(model, optimizer)
        self._references: list[verdict.Reference] = []
        self._audits: list[_PrecisionRun] = []

    def judge(self) -> AuditReport:
        """A report with the verdicts, and no plan or cost yet."""
        with self._running():
            self._progress.stage = "fp32 reference"
            self._references = [self._reference(loss) for loss in self._losses]
            for name in self._precisions:
                self._progress.stage = f"{name}: verdict"
                if self._runner.device.autocasts_to(DTYPES[name]):
                    fault = self._weight_fault(name)
                    each = Trials(self._runner, self._references, name, fault)
                    self._audits.append(_PrecisionRun(each))
        return self._report(interrupted=True)

    def finish(self) -> AuditReport:
        try:
            with self._running():
                for each in self._audits:
                    self._progress.stage = f"{each.found.name}: search for a plan"
                    each.find_plan()
                for each in self._audits:
                    self._progress.stage = f"{each.found.name}: loss scales, time and memory"
                    each.measure(self._emulate_cuda, self._timing_seconds)
        except KeyboardInterrupt:
            return self._report(interrupted=True)
        return self._report(interrupted=False)

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(self._progress.clear)
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(uncompiled())
            if self._runner.device.is_gpu:
                stack.enter_context(torch.cuda.device(self._device))
            if self._emulate_cuda:
                from ampsuite.compat.emulation.policy import cuda_policy

                stack.enter_context(cuda_policy())
            yield

    def _reference(self, loss: Loss) -> verdict.Reference:
        """Runs a batch in fp32, and refuses it if there would be nothing sound to compare with."""
        with _errors_as_bad_input():
            trace = self._runner.in_fp32(
                loss, functools.partial(self._updates.run, self._precisions)
            )
            _check_usable(trace)
            reference = trials.reference_for(self._runner, loss, trace)
        again = reference.random_signs  # whose forward pass is the same
        if not verdict.repeats(again, trace, _REPEATS_WITHIN):
            raise UserError(
                "loss() gives another result each time, even from the same random state. Take the "
                "batch outside it; for several batches, give a list with a function for each."
            )
        if cached := sorted(map(str, trace.product_lines - again.product_lines)):
            raise UserError(
                f"{cached[0]} runs only on the first call, so its fp32 result is cached where the "
                "audit cannot reset it. Clear that cache at the start of loss()."
            )
        return reference

    def _weight_fault(self, precision: str) -> Fault | None:
        if precision == "fp16" and self._updates.steps_fp16_weights:
            return "fp16-weights"
        lost = self._updates.found.get(precision)
        if lost and lost.actual and lost.progress_lost > verdict.MOST_PROGRESS_LOST:
            return "lost-updates"
        return None

    def _report(self, interrupted: bool) -> AuditReport:
        model, device, fp32 = self._runner.model, self._runner.device, self._references[0].trace
        found = {name: PrecisionAudit(name, Comparison("unavailable")) for name in self._precisions}
        for name, each in ((each.found.name, each.found) for each in self._audits):
            found[name] = dataclasses.replace(each, updates=self._updates.found.get(name))
        dtypes = {dtype_name(each.dtype) for each in model.parameters() if each.is_floating_point()}
        return AuditReport(
            model=type(model).__name__,
            torch=str(torch.__version__),
            device=device.name,
            evidence="gpu" if device.is_gpu else "emulated" if self._emulate_cuda else "cpu",
            batches=len(self._references),
            has_loss=fp32.loss is not None,
            has_backward=bool(fp32.gradients),
            weight_dtypes=sorted(dtypes),
            interrupted=interrupted,
            precisions=found,
        )


class _PrecisionRun:
    """The audit of one precision. Each step adds to `found`, so an interrupt loses nothing."""

    def __init__(self, each: Trials) -> None:
        self._trials = each
        self._before = self._final = each.run(Fp32Plan(), every_batch=True)
        self.found = PrecisionAudit(
            each.precision,
            self._before.comparison,
            search="finished" if self._before.holds else "interrupted",
            overflows=self._before.worst[0].overflows[:1] if not self._before.holds else [],
            error_grows_at=trials.where_error_grows(self._before, each.precision),
        )
        self._describe(self._before)

    def find_plan(self) -> None:
        if self._before.holds:
            return
        search = PlanSearch(self._trials, self._before)
        try:
            search.run()
        finally:
            self._add(search=search.end, overflows=search.overflows)
            if best := search.best:
                plan = best.plan
                model = self._trials.runner.model
                self._add(
                    plan=plan,
                    after=best.comparison,
                    code=plain_torch(model, plan.keep_in_fp32, plan.lines, plan.fp32_weights),
                    at_the_brink=search.at_the_brink,
                    narrower=search.narrower,
                )
                self._describe(best)

    def measure(self, emulated: bool, seconds: float) -> None:
        self._add(scale_below_one=trials.scale_below_one(self._trials, self._before))
        self._add(gradients=trials.gradient_range(self._trials, self._final))
        self._add(cost=cost.step_cost(self._trials, self._final, emulated, seconds))

    def _describe(self, final: Trial) -> None:
        self._final = final
        others = SIXTEEN_BIT.keys() - {DTYPES[self._trials.precision]}
        self._add(
            layers=trials.layer_ranges(self._trials, self._before, final),
            other_dtype_ran=any(each.dtypes & others for each in final.traces),
            widened_kernels=any(each.widened for each in final.traces),
        )

    def _add(self, **findings: Any) -> None:
        self.found = dataclasses.replace(self.found, passes=self._trials.passes, **findings)


def _checked_losses(loss: Any) -> list[Loss]:
    losses = list(loss) if isinstance(loss, list | tuple) else [loss]
    if not losses or not all(map(callable, losses)):
        given = type(losses[0] if losses else loss).__name__
        raise UserError(
            "loss must be a function that runs the model on a batch, such as "
            f"`lambda: model(**batch).loss`, or a list of such functions; got {given}"
        )
    for each in losses:
        try:
            inspect.signature(each).bind()
        except TypeError as error:
            raise UserError(f"loss() is called with no arguments, and is {error}") from None
        except ValueError:  # built in, with no signature to look at
            continue
    return losses


def _device_of(model: Any) -> torch.device:
    if not isinstance(model, nn.Module):
        raise UserError(f"the model must be a torch.nn.Module; got {type(model).__name__}")
    tensors = [*model.parameters(), *model.buffers()]
    if any(map(nn.parameter.is_lazy, tensors)):
        raise UserError("the model has lazy modules with no weights yet: run it once first")
    devices = sorted({each.device for each in tensors}, key=lambda each: each.type != "cuda")
    if odd := [each for each in devices if each.type not in ("cpu", "cuda")]:
        raise UserError(f"the model is on {odd[0]}; the audit runs on a CPU or a CUDA GPU")
    return devices[0] if devices else torch.device("cpu")


def _check_optimizer(optimizer: Any, model: nn.Module) -> None:
    if optimizer is None:
        return
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise UserError(f"the optimizer must be one of torch's; got {type(optimizer).__name__}")
    stepped = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
    if stepped.isdisjoint(map(id, model.parameters())):
        raise UserError("the optimizer holds none of the model's weights")


@contextlib.contextmanager
def _errors_as_bad_input() -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        line = code_line(None, error)
        at = f" at {line}" if line.line else ""
        raise UserError(f"loss() fails in fp32{at}: {describe(error)}") from error


def _check_usable(fp32: Trace) -> None:
    if not fp32.modules and not fp32.gradients:
        raise UserError("loss() does not run the model that was given with it")
    if fp32.loss is None and not fp32.outputs:
        raise UserError("neither loss() nor the model returns a floating-point tensor")
    if not math.isfinite(fp32.loss or 0):
        broken = [name for (name, _), each in fp32.layers.items() if each.nonfinite]
        since = f", from {broken[0] or 'the model'} on" if broken else ""
        raise UserError(f"the loss is already {fp32.loss} in fp32{since}, {_NOT_16_BITS}")
    if broken := [name for name, each in fp32.gradients.items() if each.nonfinite]:
        raise UserError(f"the gradient of {broken[-1]} is not finite in fp32, {_NOT_16_BITS}")
    if fp32.loss is None and all(each.nonfinite == math.prod(each.shape) for each in fp32.outputs):
        raise UserError(f"no output is finite in fp32, {_NOT_16_BITS}")


def _is_interactive() -> bool:
    return sys.stderr is not None and (sys.stderr.isatty() or "ipykernel" in sys.modules)


class _ProgressLine:
    """Shown on a terminal or in a notebook, once the work has lasted a second."""

    def __init__(self) -> None:
        self.stage = ""
        self._passes = self._width = 0
        self._started = time.monotonic()

    def count_pass(self) -> None:
        self._passes += 1
        elapsed = time.monotonic() - self._started
        if elapsed > 1 and _is_interactive():
            self._draw(f"{self.stage}, pass {self._passes}, {elapsed:.0f} s")

    def clear(self) -> None:
        if self._width:
            self._draw("")

    def _draw(self, text: str) -> None:
        print(f"\r{text.ljust(self._width)}\r", end="", file=sys.stderr, flush=True)
        self._width = len(text)
