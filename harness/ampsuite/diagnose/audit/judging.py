"""Whether a 16-bit pass is near enough to its twin to train or serve with."""

import math
from collections.abc import Iterable, Iterator

import torch

from ampsuite.compat import tolerances
from ampsuite.diagnose.audit.results import LOSS_TOLERANCE, Closeness, Fault
from ampsuite.diagnose.audit.sketches import relative
from ampsuite.diagnose.audit.watching import SeenPass

OUTPUT_TOLERANCE = 0.05  # where there is no loss to judge by
OUTPUT_TOLERANCE_BESIDE_A_LOSS = 0.1
GRADIENT_TOLERANCE = 0.25
TARGET_TOLERANCE = 0.1  # rounding then costs 1% of the targets' variance
_NEAR_ZERO = 1e-3  # two losses below this have no meaningful ratio
_LOST = 0.1  # of a gradient's length


def forward_fault(seen: SeenPass, reference: SeenPass) -> Fault | None:
    pairs = zip(seen.outputs, reference.outputs, strict=False)
    if seen.error:
        return "raises"
    if not math.isfinite(seen.loss or 0) or any(ours.broke(theirs) for ours, theirs in pairs):
        return "overflow"
    if (loss_error(seen, reference) or 0) > LOSS_TOLERANCE and not _near_zero(seen, reference):
        return "loss"
    allowed = OUTPUT_TOLERANCE if reference.loss is None else OUTPUT_TOLERANCE_BESIDE_A_LOSS
    if (output_error(seen, reference) or 0) > allowed:
        return "outputs"
    return "coarse-targets" if seen.target_rounding > TARGET_TOLERANCE else None


def backward_fault(
    seen: SeenPass, reference: SeenPass, dtype: torch.dtype, shaken: Iterable[SeenPass]
) -> Fault | None:
    """`shaken` are twins whose weights were moved by a rounding. They are run only if needed.

    Near an optimum the gradient is mostly noise, and so is any error in it.
    """
    if overflows_in_backward(seen):
        return "backward-overflow"
    if lost_gradients(seen, reference):
        return "lost-gradients"
    if (gradient_error(seen, reference) or 0) <= GRADIENT_TOLERANCE:
        return None
    wanted = _gradient(reference, reference)
    spreads = (tolerances.distance(_gradient(each, reference), wanted) for each in shaken)
    mismatch = tolerances.mismatch(_gradient(seen, reference), wanted, dtype, spreads)
    return "gradients" if mismatch else None


def agreement(seen: SeenPass, reference: SeenPass, fault: Fault | None) -> Closeness:
    return Closeness(
        fault=fault,
        loss=seen.loss,
        twin_loss=reference.loss,
        loss_error=loss_error(seen, reference),
        output_error=output_error(seen, reference),
        gradient_error=gradient_error(seen, reference) if seen.gradients else None,
        loss_scale=seen.scale,
        lost_gradients=lost_gradients(seen, reference) if seen.gradients else [],
        target_rounding=seen.target_rounding,
        raised=seen.error,
        raised_at=seen.error_at,
    )


def loss_error(seen: SeenPass, reference: SeenPass) -> float | None:
    if seen.loss is None or reference.loss is None:
        return None
    if not math.isfinite(seen.loss):
        return math.inf
    cancels = abs(reference.loss) < reference.loss_terms / 2
    size = reference.loss_terms if cancels else abs(reference.loss)
    return relative(abs(seen.loss - reference.loss), size)


def _near_zero(*both: SeenPass) -> bool:
    return all(abs(each.loss or 0) < _NEAR_ZERO for each in both)


def output_error(seen: SeenPass, reference: SeenPass) -> float | None:
    return max(_output_errors(seen, reference), default=None)


def _output_errors(seen: SeenPass, reference: SeenPass) -> Iterator[float]:
    has_loss = reference.loss is not None
    if len(seen.outputs) != len(reference.outputs) and not has_loss:
        yield math.inf
    for ours, theirs in zip(seen.outputs, reference.outputs, strict=False):
        # Beside a loss, a scalar is one of its terms, and a shape may follow from a threshold.
        if not has_loss or (ours.shape == theirs.shape and math.prod(ours.shape) > 1):
            yield ours.error(theirs)


def overflows_in_backward(seen: SeenPass) -> bool:
    return any(each.nonfinite for each in seen.gradients.values())


def gradient_error(seen: SeenPass, reference: SeenPass) -> float | None:
    if not reference.gradients:
        return None
    if overflows_in_backward(seen):
        return math.inf
    wanted = _gradient(reference, reference)
    return relative(
        tolerances.distance(_gradient(seen, reference), wanted), tolerances.size(wanted)
    )


def _gradient(seen: SeenPass, reference: SeenPass) -> torch.Tensor:
    """Of all the weights at once."""
    parts = []
    for name, theirs in reference.gradients.items():
        ours = seen.gradients.get(name)
        fits = ours is not None and ours.values.shape == theirs.values.shape
        parts.append(ours.values if ours and fits else torch.zeros_like(theirs.values))
    return torch.cat(parts)


def lost_gradients(seen: SeenPass, reference: SeenPass) -> list[str]:
    """Matrices that would stop learning. A bias is no witness: its true gradient may be zero."""
    return [
        name
        for name, theirs in reference.gradients.items()
        if len(theirs.shape) > 1
        and (ours := seen.gradients.get(name)) is not None
        and not ours.nonfinite
        and tolerances.size(ours.values) < _LOST * tolerances.size(theirs.values)
    ]
