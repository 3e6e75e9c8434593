"""Watches one pass: each kernel from below autocast, and each layer's output and gradient."""

import contextlib
import functools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from ampsuite.compat import watchpoints
from ampsuite.compat.dispatch import KernelCall, newest_node, running_node, unwatched
from ampsuite.compat.tensors import (
    SIXTEEN_BIT,
    Taint,
    measurable,
    taint_of,
    tensors_in,
)
from ampsuite.diagnose.audit import kernels, sketches
from ampsuite.diagnose.audit.loss_terms import TermSizes, target_rounding
from ampsuite.diagnose.audit.places import Whereabouts
from ampsuite.diagnose.audit.results import CodeLine, Overflow
from ampsuite.diagnose.audit.sketches import COARSE, FINE, Sketch, numbers_in, sketch
from ampsuite.diagnose.audit.untouched import Keepsake
from ampsuite.diagnose.audit.work import WorkCount, is_slow_on_most_cpus, product_of

Spot = tuple[str, int]  # a layer, and which of the tensors that it has returned in this pass
_MOST_SPOTS_A_LAYER = 32
_MOST_OVERFLOWS = 64


@dataclass
class SeenPass:
    """All that is kept of a pass."""

    scale: float = 1.0
    loss: float | None = None
    loss_terms: float = 0.0  # the loss, had none of its terms cancelled
    outputs: list[Sketch] = field(default_factory=list)
    gradients: dict[str, Sketch] = field(default_factory=dict)  # by weight
    # These two are in the order in which they came.
    layers: dict[Spot, Sketch] = field(default_factory=dict)
    layer_gradients: dict[Spot, Sketch] = field(default_factory=dict)
    layer_exponents: dict[Spot, torch.Tensor] = field(default_factory=dict)
    weight_exponents: dict[str, torch.Tensor] = field(default_factory=dict)
    # Of a module's own kernels: their 16-bit results, or in the twin all of them.
    peaks: dict[str | None, float] = field(default_factory=dict)
    backward_peak: float = 0.0  # as scaled
    modules: dict[str, None] = field(default_factory=dict)  # those that ran, as they finished
    lines: dict[CodeLine, None] = field(default_factory=dict)
    dtypes: set[torch.dtype] = field(default_factory=set)
    overflows: list[Overflow] = field(default_factory=list)
    target_rounding: float = 0.0
    work: WorkCount = field(default_factory=WorkCount)
    widened: bool = False
    is_random: bool = False
    error: str | None = None
    error_at: CodeLine | None = None


class Watch:
    def __init__(self, state: Keepsake, is_twin: bool, on_gpu: bool, widens: bool) -> None:
        self.seen = SeenPass()
        self.where = Whereabouts(self._on_output)
        self.terms = TermSizes()
        self.in_backward = False
        self._state, self._is_twin, self._on_gpu, self._widens = state, is_twin, on_gpu, widens
        self._returned: Counter[str] = Counter()
        self._last_finished: str | None = None
        self._nodes: dict[int | None, CodeLine] = {}

    def on_kernel(self, call: KernelCall) -> Any:
        if call.kernel.is_view:
            return call.run()
        self._state.before(call)
        if self._on_gpu:
            call = kernels.without_dropout(call)
        self.seen.is_random |= kernels.draws(call)
        place = self._place()
        written = [call.given.get(name) for name in call.kernel.written]
        taint_before = max(map(taint_of, tensors_in(written)), default=Taint.FINITE)
        result = self._run(call, place)
        if "empty" in call.kernel.name or "resize" in call.kernel.name:  # they hold no values yet
            return result
        first = call.given.get("self")
        of_weight = measurable(first) and not self.in_backward and self._state.is_weight(first)
        self.seen.work.add_result(call, result, of_weight)
        for tensor in filter(measurable, tensors_in(result)):
            if self._is_twin or tensor.dtype in SIXTEEN_BIT:
                self._note_range(call, tensor, place, taint_before)
        if self._is_twin:
            self.terms.add(call, result)
        elif not self.in_backward:
            rounding = target_rounding(call, outside_the_model=place.module is None)
            self.seen.target_rounding = max(self.seen.target_rounding, rounding)
        return result

    def _place(self) -> CodeLine:
        """In backward, that of the forward kernel whose gradient this is."""
        if self.in_backward:
            return self._nodes.get(running_node()) or self.where.line()
        place = self.where.line()
        self.seen.lines[place] = None
        if (node := newest_node()) is not None:
            self._nodes.setdefault(node, place)
        return place

    def _run(self, call: KernelCall, place: CodeLine) -> Any:
        if self._is_twin:
            return kernels.in_fp32(call)
        if product := product_of(call):
            self.seen.work.add_product(product, call.kernel.name, place.module, self.in_backward)
            widens = self._widens or (
                not self._on_gpu and is_slow_on_most_cpus(call.kernel.name, product.dtype)
            )
            if widens and kernels.is_slow_without_hardware(call, product.flops):
                self.seen.widened = True
                return kernels.in_fp32_and_rounded(call)
        return kernels.in_fp32_and_rounded(call) if kernels.draws_by_dtype(call) else call.run()

    def _note_range(
        self, call: KernelCall, tensor: torch.Tensor, place: CodeLine, taint_before: Taint
    ) -> None:
        seen = self.seen
        if self._is_twin and self.in_backward:
            return
        seen.dtypes.add(tensor.dtype)
        low, high = float(tensor.amin()), float(tensor.amax())
        is_mask = not self.in_backward and low <= sketches.masked_below(tensor.dtype)
        peak = high if is_mask else max(high, -low)
        if math.isfinite(peak) and self.in_backward:
            seen.backward_peak = max(seen.backward_peak, peak)
        elif math.isfinite(peak):
            seen.peaks[place.module] = max(seen.peaks.get(place.module, 0.0), peak)
        if self._is_twin or -math.inf < low <= high < math.inf:
            return
        read = [value for name, value in call.given.items() if name not in call.kernel.written]
        handed = max([taint_before, *map(_taint_or_mask, [*read, *tensors_in(read)])])
        if taint_of(tensor) > handed and len(seen.overflows) < _MOST_OVERFLOWS:
            after = None if self.in_backward else self._last_finished
            seen.overflows.append(Overflow(call.kernel.name, place, self.in_backward, after))

    def _on_output(self, name: str, output: Any) -> None:
        if self.in_backward or watchpoints.is_symbolic():  # recomputed, or inside torch.func
            return
        self.seen.modules[name] = None
        if self._last_finished is None or not self._last_finished.startswith(f"{name}."):
            self._last_finished = name or self._last_finished
        with aside():
            for tensor in numbers_in(output):
                if not self.where.running:
                    self.seen.outputs.append(sketch(tensor, FINE))
                if self._returned[name] < _MOST_SPOTS_A_LAYER:
                    spot = name, self._returned[name]
                    self._returned[name] += 1
                    self.seen.layers[spot] = sketch(tensor, COARSE)
                    if tensor.grad_fn is not None:
                        tensor.register_hook(functools.partial(self._on_gradient, spot))

    def _on_gradient(self, spot: Spot, gradient: torch.Tensor) -> None:
        if self.in_backward and measurable(gradient):
            with aside():
                self.seen.layer_gradients[spot] = sketch(gradient, COARSE, self.seen.scale)
                if self._is_twin:
                    self.seen.layer_exponents[spot] = sketches.exponents(gradient)


@contextlib.contextmanager
def aside() -> Iterator[None]:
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
