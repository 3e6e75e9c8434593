"""Whether 16 bits pay: what a step spends its work on, and its time and memory beside fp32's."""

import contextlib
import dataclasses
import os
import statistics
import sys
import time
from collections.abc import Iterator
from unittest import mock

import torch

from ampsuite.common import paired_timing
from ampsuite.compat.memory import peak_bytes
from ampsuite.diagnose.audit.passes import DTYPES, loss_in
from ampsuite.diagnose.audit.results import Fp32Plan, OddShape, StepCost, StepTime
from ampsuite.diagnose.audit.sketches import relative
from ampsuite.diagnose.audit.trials import PlanRun, PrecisionBench

_MOST_ROUNDS = 12
_MARGIN = 0.05
_ERROR_RATE = 0.05
_MOST_SHAPES = 50


def counted(bench: PrecisionBench, final: PlanRun) -> StepCost:
    work, machinery = final.passes[0].work, bench.rig.machinery
    return StepCost(
        native=machinery.computes_in(bench.precision),
        tensor_cores=machinery.has_tensor_cores(bench.precision),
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


def measured(bench: PrecisionBench, final: PlanRun, plan: Fp32Plan, seconds: float) -> StepCost:
    """With the machine's own kernels, and nothing watching. `seconds` may be overrun."""
    cost, machinery = counted(bench, final), bench.rig.machinery
    if _seconds_in_slow_kernels(bench, final) * (paired_timing.MIN_ROUNDS + 1) > seconds:
        return dataclasses.replace(cost, not_measured="too-slow")
    scale = final.agreement.loss_scale
    sides = [
        _Stepper(bench, "fp32", Fp32Plan(), 1.0),
        _Stepper(bench, bench.precision, plan, scale),
    ]
    started = time.perf_counter()
    fp32_peak, peak = (side.peak_bytes() for side in sides)  # which also warms them up
    rounds: list[list[float]] = []
    steps = 1
    if machinery.is_gpu or time.perf_counter() - started < seconds / _MOST_ROUNDS:
        step_seconds = statistics.geometric_mean(side.time_block(1) for side in sides)
        steps = paired_timing.block_steps(machinery.kind, step_seconds)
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


def _seconds_in_slow_kernels(bench: PrecisionBench, final: PlanRun) -> float:
    """An estimate for one step, from small samples of those kernels."""
    work, machinery = final.passes[0].work, bench.rig.machinery
    seconds = 0.0
    if machinery.lacks(bench.precision):
        seconds = work.flops_in_16_bits / _flops_a_second(bench.precision)
    if work.fp16_convolution_flops and not machinery.is_gpu:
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
    bench: PrecisionBench
    precision: str
    plan: Fp32Plan
    scale: float

    @contextlib.contextmanager
    def _ready(self) -> Iterator[None]:
        self.bench.rig.on_pass()
        with self.bench.rig.prepared(self.precision, self.plan):
            yield

    def _step(self) -> None:
        rig = self.bench.rig
        with rig.autocast(self.precision):
            value = loss_in(self.bench.batches[0].loss())
        if value is not None and value.requires_grad:
            rig.backward(value, self.scale)
            rig.model.zero_grad(set_to_none=True)

    def _wait(self) -> None:
        if self.bench.rig.machinery.is_gpu:
            torch.cuda.synchronize()

    def peak_bytes(self) -> int:
        # On a CPU this starts the profiler, which would announce itself.
        with self._ready(), mock.patch.dict(os.environ, KINETO_LOG_LEVEL="6"):
            return peak_bytes(self.bench.rig.machinery.kind, self._step)

    def time_block(self, steps: int) -> float:
        # One thread's own time leaves out its waits for a core.
        alone = not self.bench.rig.machinery.is_gpu and torch.get_num_threads() == 1
        clock = time.thread_time if alone and sys.platform == "linux" else time.perf_counter
        with self._ready():
            self._wait()
            started = clock()
            for _ in range(steps):
                self._step()
            self._wait()
            return max(clock() - started, 1e-9) / steps
