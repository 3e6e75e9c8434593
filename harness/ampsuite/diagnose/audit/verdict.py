"""Decides whether a 16-bit pass is near enough to fp32 to train or serve with.

Training is noisy anyway: each batch and each dropout mask gives another gradient, and each step
moves the weights. Rounding error that is small beside that noise does no harm, however large it is
in percent. The limits below were set on the setups in benchmarks/audit_training.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from ampsuite.compat import tolerances
from ampsuite.diagnose.audit.passes import Loss
from ampsuite.diagnose.audit.results import Comparison, Excess, Fault
from ampsuite.diagnose.audit.sketches import relative
from ampsuite.diagnose.audit.tracing import Trace

# A gradient may be off by the larger of these two...
_OF_BATCH_NOISE = 0.1
_OF_ITS_NORM = 0.05
# ...plus this many times what a small step of the weights changes it by. In a deep network at its
# initialization that is the whole gradient, and the network trains all the same.
_SMALL_STEPS = 3
_LOST_BELOW = 0.1  # of a gradient's norm
_MOST_TARGET_ROUNDING = 0.1  # of the targets' spread; it then costs 1% of their variance
MOST_PROGRESS_LOST = 0.25  # of an optimizer's step, by 16-bit weights
# With no backward pass there is no noise to hide in.
_MOST_OUTPUT_ERROR = 0.08  # of the output's spread
_MOST_LOSS_ERROR = 0.05
_NEAR_ZERO = 1e-3  # two losses below this have no meaningful ratio


@dataclass(frozen=True)
class Reference:
    """One batch in fp32, with the passes that measure its noise."""

    loss: Loss
    trace: Trace
    random_signs: Trace  # see `passes.with_random_signs`
    run_perturbed: Callable[[], Trace]

    @functools.cached_property
    def perturbed(self) -> Trace:
        """See `passes.perturbed`. Most models pass without it, so it is run on demand."""
        return self.run_perturbed()


def compare(ours: Trace, reference: Reference, weight_fault: Fault | None) -> Comparison:
    """`weight_fault` is what the weights' own dtype does to training, which no pass shows."""
    fp32 = reference.trace
    is_complete = not (ours.error or overflows_in_forward(ours, fp32))
    has_gradients = is_complete and bool(fp32.gradients)
    output_error = max(_output_errors(ours, fp32), default=None)
    lost = _lost_gradients(ours, reference) if has_gradients else []
    excess = None
    fault: Fault | None
    if weight_fault:
        fault = weight_fault
    elif not is_complete:
        fault = "raises" if ours.error else "overflow"
    elif ours.target_rounding > _MOST_TARGET_ROUNDING:
        fault = "coarse-targets"
    elif not has_gradients:
        fault = _inference_fault(ours, fp32, output_error)
    elif overflows_in_backward(ours):
        fault = "backward-overflow"
    elif lost:
        fault = "lost-gradients"
    else:
        excesses = _gradient_excesses(ours, reference)
        excess = max(excesses, key=lambda each: each.error / each.allowed, default=None)
        fault = "gradients" if excess else None
    whole = _gradient(fp32, fp32) if has_gradients else None
    return Comparison(
        fault=fault,
        loss=ours.loss,
        fp32_loss=fp32.loss,
        loss_error=_loss_error(ours, fp32),
        output_error=output_error,
        gradient_error=None if whole is None else _gradient_error(ours, fp32),
        gradient_noise=None
        if whole is None
        else _share(_gradient(reference.random_signs, fp32), whole),
        excess=excess,
        loss_scale=ours.scale,
        lost_gradients=lost,
        target_rounding=ours.target_rounding,
        raised=ours.error,
        raised_at=ours.error_at,
    )


def overflows_in_forward(ours: Trace, fp32: Trace) -> bool:
    pairs = zip(ours.outputs, fp32.outputs, strict=False)
    return not math.isfinite(ours.loss or 0) or any(a.overflowed(b) for a, b in pairs)


def overflows_in_backward(trace: Trace) -> bool:
    return any(each.nonfinite for each in trace.gradients.values())


def repeats(again: Trace, fp32: Trace, within: float) -> bool:
    """Whether two fp32 forward passes agree."""
    errors = [a.error(b) for a, b in zip(again.outputs, fp32.outputs, strict=False)]
    return max([_loss_error(again, fp32) or 0, *errors]) <= within


def _inference_fault(ours: Trace, fp32: Trace, output_error: float | None) -> Fault | None:
    near_zero = all(abs(each.loss or 0) < _NEAR_ZERO for each in (ours, fp32))
    if (_loss_error(ours, fp32) or 0) > _MOST_LOSS_ERROR and not near_zero:
        return "loss"
    return "outputs" if (output_error or 0) > _MOST_OUTPUT_ERROR else None


def _loss_error(ours: Trace, fp32: Trace) -> float | None:
    if ours.loss is None or fp32.loss is None:
        return None
    if not math.isfinite(ours.loss):
        return math.inf
    return relative(abs(ours.loss - fp32.loss), abs(fp32.loss))


def _output_errors(ours: Trace, fp32: Trace) -> Iterator[float]:
    """Each over the spread of that output."""
    has_loss = fp32.loss is not None
    if len(ours.outputs) != len(fp32.outputs) and not has_loss:
        yield math.inf
    for got, wanted, spread in zip(ours.outputs, fp32.outputs, fp32.output_spreads, strict=False):
        # Beside a loss, a scalar is one of its terms, and a shape may follow from a threshold.
        if has_loss and (got.shape != wanted.shape or math.prod(got.shape) == 1):
            continue
        if got.overflowed(wanted) or got.shape != wanted.shape:
            yield math.inf
        else:
            yield relative(tolerances.distance(got.values, wanted.values), spread)


def _gradient(trace: Trace, fp32: Trace, names: Sequence[str] = ()) -> torch.Tensor:
    """Of these weights, or of all, as one vector. One that is missing counts as zero."""
    parts = []
    for name in names or fp32.gradients:
        got, wanted = trace.gradients.get(name), fp32.gradients[name].values
        fits = got is not None and got.values.shape == wanted.shape
        parts.append(got.values if got and fits else torch.zeros_like(wanted))
    return torch.cat(parts)


def _share(part: torch.Tensor, whole: torch.Tensor) -> float:
    return relative(tolerances.size(part), tolerances.size(whole))


def _gradient_error(trace: Trace, fp32: Trace, names: Sequence[str] = ()) -> float:
    if overflows_in_backward(trace) and not names:
        return math.inf
    wanted = _gradient(fp32, fp32, names)
    return _share(_gradient(trace, fp32, names) - wanted, wanted)


def _matrices(fp32: Trace) -> list[str]:
    """A bias or a gain is not judged alone: its true gradient may be zero, as before a norm."""
    return [name for name, each in fp32.gradients.items() if len(each.shape) > 1]


def _is_only_noise(reference: Reference, name: str) -> bool:
    """Whether this fp32 gradient is zero, or so unstable that there is nothing to compare with."""
    fp32 = reference.trace
    return not fp32.gradients[name].peak or _gradient_error(reference.perturbed, fp32, [name]) > 0.5


def _lost_gradients(ours: Trace, reference: Reference) -> list[str]:
    """The weights that would stop learning: their gradient is missing, or nearly all gone."""
    fp32 = reference.trace
    missing = [n for n, each in fp32.gradients.items() if each.peak and n not in ours.gradients]
    vanished = [
        name
        for name in _matrices(fp32)
        if (got := ours.gradients.get(name)) is not None
        and not got.nonfinite
        and _share(got.values, fp32.gradients[name].values) < _LOST_BELOW
        and not (got.peak and _is_only_noise(reference, name))
        and fp32.gradients[name].peak
    ]
    return missing + vanished


def _gradient_excesses(ours: Trace, reference: Reference) -> Iterator[Excess]:
    """Tests each matrix, and then all the weights together.

    An optimizer such as Adam scales each weight's step by that weight's own gradients. So a layer
    whose gradient is a small part of the whole can still be the one that fails to learn.
    """
    fp32 = reference.trace
    for name in (*_matrices(fp32), None):
        names = [name] if name else []
        wanted = _gradient(fp32, fp32, names)
        noise = _share(_gradient(reference.random_signs, fp32, names), wanted)
        error = _gradient_error(ours, fp32, names)
        allowed = max(_OF_BATCH_NOISE * noise, _OF_ITS_NORM)
        if error <= allowed or not wanted.any() or (name and _is_only_noise(reference, name)):
            continue
        allowed += _SMALL_STEPS * _gradient_error(reference.perturbed, fp32, names)
        if error > allowed:
            yield Excess(name, error, allowed)
