"""Tries plans in one precision, on every batch, at a loss scale that a `GradScaler` would find.

The figures of "where it is close" are read from those trials too: headroom and error by layer,
underflow, and the range of loss scales that work.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ampsuite.compat.tensors import DTYPES
from ampsuite.diagnose.audit import passes, sketches, verdict
from ampsuite.diagnose.audit.locations import is_inside
from ampsuite.diagnose.audit.passes import Loss, PassRunner
from ampsuite.diagnose.audit.results import (
    LARGEST,
    Comparison,
    Fault,
    Fp32Plan,
    GradientRange,
    LayerRange,
)
from ampsuite.diagnose.audit.sketches import Sketch
from ampsuite.diagnose.audit.tracing import OutputKey, Trace
from ampsuite.diagnose.audit.verdict import Reference

_LOWEST_EXPONENT, _HIGHEST_EXPONENT = -24, 60  # of the loss scale
_OTHER_DRAWS = 4
_PASSES_FOR_SCALES = 7
_MAY_BE_UNDERFLOW: tuple[Fault, ...] = ("lost-gradients", "gradients")
_ERRORS = ("loss_error", "output_error", "gradient_error")
_ROUNDINGS_THAT_SHOW = 4  # an error of this many epsilons is more than one layer's rounding
_HARMLESS_GRADIENT_ERROR = 0.01


def reference_for(runner: PassRunner, loss: Loss, trace: Trace) -> Reference:
    """Adds the passes that measure the noise to a first fp32 pass."""
    random_signs = runner.in_fp32(passes.with_random_signs(loss))
    perturbed = functools.partial(runner.in_fp32, passes.perturbed(loss, runner.model))
    return Reference(loss, trace, random_signs, perturbed)


@dataclass(frozen=True)
class Trial:
    plan: Fp32Plan
    comparison: Comparison
    traces: list[Trace]  # one for each batch that ran
    worst: tuple[Trace, Trace]  # the first that failed, or else the first; and its fp32 reference

    @property
    def holds(self) -> bool:
        return self.comparison.fault is None

    @property
    def room(self) -> int:
        """How often the loss scale can be doubled before backward overflows."""
        peak = max(each.backward_peak for each in self.traces)
        return math.floor(math.log2(LARGEST["fp16"] / peak)) if peak else 0

    @property
    def exponent(self) -> int:
        return round(math.log2(self.comparison.loss_scale))


class Trials:
    """`weight_fault` fails every plan that leaves the weights in 16 bits."""

    def __init__(
        self,
        runner: PassRunner,
        references: Sequence[Reference],
        precision: str,
        weight_fault: Fault | None,
    ) -> None:
        self.runner, self.references, self.precision = runner, list(references), precision
        self.weight_fault = weight_fault
        self.passes = 0
        self.uses_scale = precision == "fp16" and any(each.gradients for each in self.fp32)
        self._exponent = _first_exponent(self.fp32) if self.uses_scale else 0
        self._seeds = iter(range(_OTHER_DRAWS))

    @property
    def fp32(self) -> list[Trace]:
        return [each.trace for each in self.references]

    def run(self, plan: Fp32Plan, every_batch: bool = False) -> Trial:
        """At the best scale from 1 up. By default it stops at the first batch that fails."""
        trial = self.at_scale(plan, self._exponent, every_batch)
        if not self.uses_scale:
            return trial
        if trial.comparison.fault == "backward-overflow" and trial.exponent > 0:
            trial = self.at_scale(plan, 0, every_batch)
        if trial.comparison.fault in _MAY_BE_UNDERFLOW and trial.room > 2:
            higher = min(trial.exponent + trial.room - 1, _HIGHEST_EXPONENT)
            retried = self.at_scale(plan, higher, every_batch)
            trial = trial if retried.comparison.fault == "backward-overflow" else retried
        if trial.holds:
            self._exponent = trial.exponent
        return trial

    def at_scale(self, plan: Fp32Plan, exponent: int, every_batch: bool = False) -> Trial:
        self.passes += 1
        weight_fault = None if plan.fp32_weights else self.weight_fault
        traces, comparisons = [], []
        for reference in self.references:
            trace = self.runner.in_16_bits(reference.loss, self.precision, plan, 2.0**exponent)
            traces.append(trace)
            comparisons.append(verdict.compare(trace, reference, weight_fault))
            if comparisons[-1].fault and not every_batch:
                break
        worst = next((index for index, each in enumerate(comparisons) if each.fault), 0)
        errors: dict[str, Any] = {}
        for key in _ERRORS:
            measured = [getattr(each, key) for each in comparisons]
            errors[key] = max((each for each in measured if each is not None), default=None)
        comparison = dataclasses.replace(comparisons[worst], **errors)
        return Trial(plan, comparison, traces, (traces[worst], self.fp32[worst]))

    def add_a_draw_that_overflows(self, plan: Fp32Plan) -> bool:
        """Dropout may have hidden an overflow, by dropping the one unit that causes it."""
        first = self.references[0]
        if self.runner.device.is_gpu or not first.trace.is_random:
            return False
        for seed in self._seeds:
            self.passes += 1
            loss = passes.reseeded(first.loss, seed)
            ours = self.runner.in_16_bits(loss, self.precision, plan, 1.0, backward=False)
            if verdict.overflows_in_forward(ours, first.trace):
                fp32 = self.runner.in_fp32(loss)
                if math.isfinite(fp32.loss or 0) and not verdict.overflows_in_backward(fp32):
                    self.references.append(reference_for(self.runner, loss, fp32))
                    return True
        return False


def _first_exponent(fp32: Sequence[Trace]) -> int:
    """A scale that leaves the largest fp32 gradient some room."""
    peak = max(
        each.peak
        for trace in fp32
        for each in (*trace.gradients.values(), *trace.layer_gradients.values())
    )
    exponent = math.floor(math.log2(LARGEST["fp16"] / peak)) - 3 if peak else 0
    return min(max(exponent, 0), _HIGHEST_EXPONENT)


# Where it is close


def layer_errors(
    ours: Mapping[OutputKey, Sketch], fp32: Mapping[OutputKey, Sketch]
) -> Iterator[tuple[str, float]]:
    """Call by call: a layer that is used twice may be at fault only the second time."""
    for key, each in ours.items():
        if key in fp32 and each.shape == fp32[key].shape:
            yield key[0], each.error(fp32[key])


def where_error_grows(trial: Trial, precision: str) -> str | None:
    ours, fp32 = trial.worst
    limit = _ROUNDINGS_THAT_SHOW * torch.finfo(DTYPES[precision]).eps
    return next((n for n, error in layer_errors(ours.layers, fp32.layers) if error > limit), None)


def layer_ranges(trials: Trials, before: Trial, final: Trial) -> list[LayerRange]:
    """In the order in which the layers finish, with the worst of all batches."""
    fp32, kept = trials.fp32, final.plan.keep_in_fp32
    dtype, modules = DTYPES[trials.precision], dict(trials.runner.model.named_modules())
    errors = _worst_errors(before, fp32)
    planned_errors = _worst_errors(final, fp32) if final.plan else {}
    narrow = _highest(pair for each in final.traces for pair in each.peaks.items())
    wide = _highest(pair for each in fp32 for pair in each.peaks.items())
    outputs = _highest((n, s.peak) for each in fp32 for (n, _), s in each.layers.items())
    gradients = _highest((n, s.peak) for each in fp32 for (n, _), s in each.layer_gradients.items())
    overflowed = {each.at.module for each in final.worst[0].overflows if not final.holds}
    layers = []
    for name in dict.fromkeys(name for each in fp32 for name in each.modules):
        is_kept = any(name == each or is_inside(name, each) for each in kept)
        at_risk = wide.get(name) if is_kept or name in overflowed else narrow.get(name)
        counts = [c for each in fp32 for (n, _), c in each.layer_exponents.items() if n == name]
        layers.append(
            LayerRange(
                name=name,
                kind=type(modules[name]).__name__,
                peak=at_risk or outputs.get(name, 0.0),
                headroom=LARGEST[trials.precision] / at_risk if at_risk else None,
                error=errors.get(name),
                planned_error=planned_errors.get(name),
                gradient_peak=gradients.get(name),
                underflow=_underflow(counts, dtype, 1.0) if counts else None,
            )
        )
    return layers


def _worst_errors(trial: Trial, fp32: list[Trace]) -> dict[str | None, float]:
    pairs = zip(trial.traces, fp32, strict=False)
    return _highest(
        each for ours, theirs in pairs for each in layer_errors(ours.layers, theirs.layers)
    )


def _highest(pairs: Iterable[tuple[str | None, float]]) -> dict[str | None, float]:
    highest: dict[str | None, float] = {}
    for name, value in pairs:
        highest[name] = max(value, highest.get(name, 0.0))
    return highest


def gradient_range(trials: Trials, final: Trial) -> GradientRange | None:
    """How much of the 16-bit gradients underflows and, in fp16, which loss scales work."""
    if not any(each.gradients for each in trials.fp32):
        return None
    dtype = DTYPES[trials.precision]
    counts = []
    for ours, fp32 in zip(final.traces, trials.fp32, strict=False):
        for key, each in fp32.layer_exponents.items():
            if key in ours.layers and ours.layers[key].dtype is dtype:
                counts.append(each)
        for name, each in fp32.weight_exponents.items():
            if name.rpartition(".")[0] in ours.peaks:
                counts.append(each)
    unscaled = _underflow(counts, dtype, 1.0)
    if not (trials.uses_scale and final.holds and any(each.backward_peak for each in final.traces)):
        return GradientRange(unscaled, _underflow(counts, dtype, final.comparison.loss_scale))
    lowest, highest = _working_exponents(trials, final)
    scaled = _underflow(counts, dtype, 2.0**highest)
    return GradientRange(unscaled, scaled, 2.0**lowest, 2.0**highest)


def _underflow(counts: list[torch.Tensor], dtype: torch.dtype, scale: float) -> float:
    return sketches.underflow(torch.stack(counts).sum(0), dtype, scale) if counts else 0.0


def _working_exponents(trials: Trials, final: Trial) -> tuple[int, int]:
    """A scale works if it does not double the error of the gradient."""
    allowed = max(2 * (final.comparison.gradient_error or 0), _HARMLESS_GRADIENT_ERROR)
    last_pass = trials.passes + _PASSES_FOR_SCALES

    def works(exponent: int) -> bool:
        if trials.passes >= last_pass:
            return False
        trial = trials.at_scale(final.plan, exponent)
        return trial.holds and (trial.comparison.gradient_error or 0) <= allowed

    # Backward is linear in the scale, so its peak tells the highest.
    top = min(final.exponent + final.room, _HIGHEST_EXPONENT)
    highest = top if top > final.exponent and works(top) else final.exponent
    fails, lowest = 0, final.exponent
    if lowest > 0 and works(0):
        lowest = 0
    while lowest - fails > 1:
        middle = (fails + lowest) // 2
        fails, lowest = (fails, middle) if works(middle) else (middle, lowest)
    return lowest, highest


def scale_below_one(trials: Trials, before: Trial) -> float | None:
    """torch's scaler has no floor, so it may get by where backward overflows at a scale of 1."""
    if before.comparison.fault != "backward-overflow" or not trials.uses_scale:
        return None
    probe = trials.at_scale(Fp32Plan(), _LOWEST_EXPONENT)
    exponent = min(probe.exponent + probe.room - 1, -1)
    if probe.comparison.fault == "backward-overflow" or exponent < _LOWEST_EXPONENT:
        return None
    return math.ldexp(1, exponent) if trials.at_scale(Fp32Plan(), exponent).holds else None
