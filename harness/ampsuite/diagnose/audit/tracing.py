"""Records one pass: each kernel, from below autocast, and each layer's output and gradient."""

import contextlib
import functools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ampsuite.compat import watchpoints
from ampsuite.compat.dispatch import KernelCall, newest_node, running_node, storage_of, unwatched
from ampsuite.compat.tensors import DTYPES, SIXTEEN_BIT, Taint, measurable, taint_of, tensors_in
from ampsuite.diagnose.audit import kernels, sketches
from ampsuite.diagnose.audit.hardware import DeviceInfo
from ampsuite.diagnose.audit.locations import CodeLine, ModuleStack
from ampsuite.diagnose.audit.results import Overflow
from ampsuite.diagnose.audit.sketches import COARSE, FINE, Sketch, float_tensors, sketch
from ampsuite.diagnose.audit.snapshot import ModelSnapshot

OutputKey = tuple[str, int]  # a layer, and which of the tensors that it has returned in this pass
_MOST_OUTPUTS_A_LAYER = 32
_MOST_OVERFLOWS = 64


@dataclass
class Trace:
    """All that is kept of a pass."""

    scale: float = 1.0
    loss: float | None = None
    outputs: list[Sketch] = field(default_factory=list)
    output_spreads: list[float] = field(default_factory=list)  # in fp32 only
    gradients: dict[str, Sketch] = field(default_factory=dict)  # by weight
    ran_backward: bool = False
    # These two are in the order in which they came.
    layers: dict[OutputKey, Sketch] = field(default_factory=dict)
    layer_gradients: dict[OutputKey, Sketch] = field(default_factory=dict)
    # Histograms of the gradients' magnitudes, in fp32 only.
    layer_exponents: dict[OutputKey, torch.Tensor] = field(default_factory=dict)
    weight_exponents: dict[str, torch.Tensor] = field(default_factory=dict)
    # Of a module's own kernels: their 16-bit results, or in an fp32 pass all of them.
    peaks: dict[str | None, float] = field(default_factory=dict)
    backward_peak: float = 0.0  # as scaled
    modules: dict[str, None] = field(default_factory=dict)  # those that ran, as they finished
    lines: dict[CodeLine, None] = field(default_factory=dict)
    product_lines: set[CodeLine] = field(default_factory=set)  # those that autocast would change
    dtypes: set[torch.dtype] = field(default_factory=set)
    overflows: list[Overflow] = field(default_factory=list)
    target_rounding: float = 0.0
    work: kernels.WorkCount = field(default_factory=kernels.WorkCount)
    widened: bool = False
    is_random: bool = False
    error: str | None = None
    error_at: CodeLine | None = None


class Tracer:
    """Runs the kernels of one pass, and fills in its `trace`."""

    def __init__(self, snapshot: ModelSnapshot, device: DeviceInfo, precision: str) -> None:
        self.trace = Trace()
        self.stack = ModuleStack(self._on_output)
        self.precision = precision
        self._snapshot, self._device, self._in_fp32 = snapshot, device, precision == "fp32"
        self._dtypes = sorted(SIXTEEN_BIT, key=lambda dtype: dtype is not DTYPES[precision])
        self._weights: set[int] = set()  # by storage
        self._returned: Counter[str] = Counter()
        self._last_finished: str | None = None
        self._nodes: dict[int | None, CodeLine] = {}

    def follow(self, model: nn.Module, undo: contextlib.ExitStack) -> None:
        self._weights = set(map(storage_of, model.parameters()))
        self.stack.follow(model, undo)

    def on_kernel(self, call: KernelCall) -> Any:
        if call.kernel.is_view:
            return call.run()
        trace = self.trace
        self._snapshot.before(call)
        if self._device.is_gpu:
            call = kernels.without_dropout(call)
        trace.is_random |= kernels.is_random(call)
        line = self._line()
        written = [call.given.get(name) for name in call.kernel.written]
        taint_before = max(map(taint_of, tensors_in(written)), default=Taint.FINITE)
        result = self._run(call, line)
        if "empty" in call.kernel.name or "resize" in call.kernel.name:  # they hold no values yet
            return result
        first = call.given.get("self")
        of_weight = (
            measurable(first) and not trace.ran_backward and storage_of(first) in self._weights
        )
        trace.work.add_result(call, result, of_weight)
        for tensor in filter(measurable, tensors_in(result)):
            if not trace.ran_backward if self._in_fp32 else tensor.dtype in SIXTEEN_BIT:
                self._note_range(call, tensor, line, taint_before)
        if not (self._in_fp32 or trace.ran_backward):
            rounding = kernels.target_rounding(call, self._dtypes, line.module is None)
            trace.target_rounding = max(trace.target_rounding, rounding)
        return result

    def add_outputs(self, output: Any) -> None:
        for tensor in float_tensors(output):
            self.trace.outputs.append(sketch(tensor, FINE))
            if self._in_fp32:
                self.trace.output_spreads.append(sketches.spread(tensor))

    def _line(self) -> CodeLine:
        """In backward, the line of the forward kernel whose gradient this is."""
        if self.trace.ran_backward:
            return self._nodes.get(running_node()) or self.stack.line()
        line = self.stack.line()
        self.trace.lines[line] = None
        if (node := newest_node()) is not None:
            self._nodes.setdefault(node, line)
        return line

    def _run(self, call: KernelCall, line: CodeLine) -> Any:
        trace, product = self.trace, kernels.product_of(call)
        if product:
            trace.product_lines.add(line)
        if self._in_fp32:
            return kernels.run_in_fp32(call)
        if product:
            trace.work.add_product(product, call.kernel.name, line.module, trace.ran_backward)
            is_slow = self._device.lacks(self.precision) or (
                not self._device.is_gpu
                and kernels.is_slow_on_most_cpus(call.kernel.name, product.dtype)
            )
            if is_slow and kernels.is_slow_without_hardware(call, product.flops):
                trace.widened = True
                return kernels.run_in_fp32_and_round(call)
        if kernels.is_random_in_16_bits(call):
            return kernels.run_in_fp32_and_round(call)
        return call.run()

    def _note_range(
        self, call: KernelCall, tensor: torch.Tensor, line: CodeLine, taint_before: Taint
    ) -> None:
        """Keeps the result's peak, and an overflow if it is worse than what the kernel read."""
        trace, in_backward = self.trace, self.trace.ran_backward
        trace.dtypes.add(tensor.dtype)
        low, high = float(tensor.amin()), float(tensor.amax())
        is_mask = not in_backward and low <= sketches.masked_below(tensor.dtype)
        peak = high if is_mask else max(high, -low)
        if math.isfinite(peak) and in_backward:
            trace.backward_peak = max(trace.backward_peak, peak)
        elif math.isfinite(peak):
            trace.peaks[line.module] = max(trace.peaks.get(line.module, 0.0), peak)
        if self._in_fp32 or -math.inf < low <= high < math.inf:
            return
        read = [value for name, value in call.given.items() if name not in call.kernel.written]
        worst_input = max([taint_before, *map(_taint_or_mask, [*read, *tensors_in(read)])])
        if taint_of(tensor) > worst_input and len(trace.overflows) < _MOST_OVERFLOWS:
            after = None if in_backward else self._last_finished
            trace.overflows.append(Overflow(call.kernel.name, line, in_backward, after))

    def _on_output(self, name: str, output: Any) -> None:
        if self.trace.ran_backward or watchpoints.is_symbolic():  # recomputed, or in torch.func
            return
        self.trace.modules[name] = None
        if self._last_finished is None or not self._last_finished.startswith(f"{name}."):
            self._last_finished = name or self._last_finished
        with untraced():
            if not self.stack.running:
                self.add_outputs(output)
            for tensor in float_tensors(output):
                if self._returned[name] < _MOST_OUTPUTS_A_LAYER:
                    key = name, self._returned[name]
                    self._returned[name] += 1
                    self.trace.layers[key] = sketch(tensor, COARSE)
                    if tensor.grad_fn is not None:
                        tensor.register_hook(functools.partial(self._on_gradient, key))

    def _on_gradient(self, key: OutputKey, gradient: torch.Tensor) -> None:
        if self.trace.ran_backward and measurable(gradient):
            with untraced():
                self.trace.layer_gradients[key] = sketch(gradient, COARSE, self.trace.scale)
                if self._in_fp32:
                    self.trace.layer_exponents[key] = sketches.exponents(gradient)


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """For the audit's own arithmetic."""
    with unwatched(), watchpoints.untraced(), watchpoints.without_autocast():
        yield


def _taint_or_mask(value: Any) -> Taint:
    """A mask may well become -inf in 16 bits."""
    if isinstance(value, float):
        return Taint.FINITE if math.isfinite(value) else Taint.POISON
    if measurable(value) and float(value.amin()) <= sketches.masked_below(value.dtype):
        return max(Taint.MINUS_INF, taint_of(value))
    return taint_of(value)
