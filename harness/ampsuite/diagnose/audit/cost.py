"""Whether 16 bits pay: what a step spends its work on, and its time and memory beside fp32's."""

import contextlib
import dataclasses
import os
import statistics
import time
from unittest import mock

import torch

from ampsuite.common import paired_timing
from ampsuite.compat.memory import peak_bytes
from ampsuite.compat.tensors import DTYPES
from ampsuite.diagnose.audit.passes import loss_in
from ampsuite.diagnose.audit.results import Fp32Plan, OddShape, StepCost, StepTime
from ampsuite.diagnose.audit.sketches import relative
from ampsuite.diagnose.audit.trials import Trial, Trials

_MOST_ROUNDS = 12
_MARGIN = 0.05
_ERROR_RATE = 0.05
_MOST_SHAPES = 50


def step_cost(trials: Trials, final: Trial, emulated: bool, seconds: float) -> StepCost:
    """For the first batch, under the plan. `seconds` is for the timing, and may be overrun."""
    cost = _counted(trials, final)
    if emulated:
        return dataclasses.replace(cost, native=None, not_measured="emulated")
    if not final.holds:
        return dataclasses.replace(cost, not_measured="no-plan")
    if seconds <= 0:
        return dataclasses.replace(cost, not_measured="not-asked")
    if _seconds_in_slow_kernels(trials, final) * (paired_timing.MIN_ROUNDS + 1) > seconds:
        return dataclasses.replace(cost, not_measured="too-slow")
    return _with_time_and_memory(cost, trials, final, seconds)


def _counted(trials: Trials, final: Trial) -> StepCost:
    work, device = final.traces[0].work, trials.runner.device
    return StepCost(
        native=device.computes_in(trials.precision),
        tensor_cores=device.has_tensor_cores(trials.precision),
        share_in_16_bits=relative(work.flops_in_16_bits, sum(work.flops.values())),
        casts=work.casts,
        cast_bytes=work.cast_bytes,
        cast_share=relative(work.cast_bytes, work.written_bytes),
        weight_copy_bytes=sum(work.weight_copies.values()),
        odd_shapes=[
            OddShape(module, op, list(sizes), relative(flops, work.forward_flops))
            for (module, op, sizes), flops in work.odd_flops.most_common(_MOST_SHAPES)
        ],
    )


def _with_time_and_memory(cost: StepCost, trials: Trials, final: Trial, seconds: float) -> StepCost:
    """With the machine's own kernels, and no tracing."""
    device = trials.runner.device
    sides = [
        _Stepper(trials, "fp32", Fp32Plan(), 1.0),
        _Stepper(trials, trials.precision, final.plan, final.comparison.loss_scale),
    ]
    started = time.perf_counter()
    try:
        fp32_peak = sides[0].peak_bytes()  # which also warms it up
    except torch.cuda.OutOfMemoryError:
        raise
    except RuntimeError:  # only the tracing of the reference widens a 16-bit batch
        return dataclasses.replace(cost, not_measured="no-fp32")
    peak = sides[1].peak_bytes()
    rounds: list[list[float]] = []
    steps = 1
    if device.is_gpu or time.perf_counter() - started < seconds / _MOST_ROUNDS:
        step_seconds = statistics.geometric_mean(side.time_block(1) for side in sides)
        steps = paired_timing.block_steps(device.kind, step_seconds)
    while len(rounds) < paired_timing.MIN_ROUNDS or (
        len(rounds) < _MOST_ROUNDS and time.perf_counter() - started < seconds / 4
    ):
        rounds.append(paired_timing.timed_round(sides, lambda side: side.time_block(steps)))
    interval = paired_timing.estimate(
        [paired_timing.Wave([base], [new]) for base, new in rounds], _ERROR_RATE
    )
    fp32_seconds, own_seconds = paired_timing.summarize(rounds)
    verdict = paired_timing.judge(interval, _MARGIN)
    took = StepTime(
        fp32_seconds, own_seconds, interval.ratio, interval.low, interval.high, verdict, len(rounds)
    )
    return dataclasses.replace(cost, time=took, fp32_peak_bytes=fp32_peak, peak_bytes=peak)


def _seconds_in_slow_kernels(trials: Trials, final: Trial) -> float:
    """An estimate for one step, from small samples of those kernels."""
    work, device = final.traces[0].work, trials.runner.device
    seconds = 0.0
    if device.lacks(trials.precision):
        seconds = work.flops_in_16_bits / _flops_a_second(trials.precision)
    if work.fp16_convolution_flops and not device.is_gpu:
        seconds = max(seconds, work.fp16_convolution_flops / _convolution_flops_a_second())
    return seconds


def _convolution_flops_a_second() -> float:
    """Of this CPU, over the two products of an fp16 convolution's backward pass."""
    data, weight = (
        torch.ones(rows, 32, size, size, dtype=torch.float16, requires_grad=True)
        for rows, size in ((2, 16), (32, 3))
    )
    with torch.enable_grad():
        result = torch.conv2d(data, weight, padding=1)
    for _ in range(2):  # the first call builds the kernel
        started = time.thread_time()
        torch.autograd.grad(result, (data, weight), result.detach(), retain_graph=True)
    return 4 * 2 * 16 * 16 * weight.numel() / max(time.thread_time() - started, 1e-6)


def _flops_a_second(precision: str) -> float:
    """Of this CPU, over the three products of a linear layer's step."""
    data, weight = (torch.ones(rows, 256, dtype=DTYPES[precision]) for rows in (32, 256))
    started = time.thread_time()
    for left, right in ((data, weight.T), (data, weight), (data.T, data)):
        torch.mm(left, right)
    return 6 * 32 * 256 * 256 / max(time.thread_time() - started, 1e-6)


@dataclasses.dataclass(frozen=True)
class _Stepper:
    """One side of the timing: forward and backward, without the optimizer."""

    trials: Trials
    precision: str
    plan: Fp32Plan
    scale: float

    def _ready(self) -> contextlib.AbstractContextManager[object]:
        loss = self.trials.references[0].loss
        return self.trials.runner.prepared(loss, self.precision, self.plan)

    def _step(self) -> None:
        runner = self.trials.runner
        with runner.autocast(self.precision):
            value = loss_in(self.trials.references[0].loss())
        if value is not None and value.requires_grad:
            runner.backward(value, self.scale)
            runner.model.zero_grad(set_to_none=True)

    def _advance(self, steps: int) -> None:
        for _ in range(steps):
            self._step()
        if self.trials.runner.device.is_gpu:
            torch.cuda.synchronize()

    def peak_bytes(self) -> int:
        # On a CPU this starts the profiler, which would announce itself.
        with self._ready(), mock.patch.dict(os.environ, KINETO_LOG_LEVEL="6"):
            return peak_bytes(self.trials.runner.device.kind, self._step)

    def time_block(self, steps: int) -> float:
        one_thread = not self.trials.runner.device.is_gpu and torch.get_num_threads() == 1
        with self._ready():
            self._advance(0)  # waits for the work that prepared the model
            return paired_timing.time_block(self._advance, steps, one_thread)
