"""When a tensor agrees with its reference: the same work in fp32, or in eager mode.

Needs only torch. No op has a tolerance of its own: it follows from the dtype, and from how far
rounding to that dtype is seen to move the reference.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import torch

_ROUNDINGS = 2  # of the result itself, in the dtype's epsilon
_SPREADS = 4  # a few samples of rounding understate the worst of it
_LEAST = 2e-5  # fp32 sums that are taken in another order differ by this much


@dataclass(frozen=True)
class Mismatch:
    kind: Literal["shape", "nonfinite", "numbers"]
    gap: float = math.inf  # the distance from the reference
    allowed: float = 0.0


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    dense = tensor if tensor.layout == torch.strided else tensor.to_dense()
    return dense.detach().to(torch.complex128 if tensor.is_complex() else torch.float64)


def size(tensor: torch.Tensor) -> float:
    """The Euclidean norm of the finite elements."""
    return float(_wide(tensor).abs().nan_to_num(0, 0, 0).norm())


def distance(actual: torch.Tensor, reference: torch.Tensor) -> float:
    """Euclidean, over the reference's finite elements. Infinite if `actual` is not finite there."""
    if actual.shape != reference.shape:
        return math.inf
    wide = _wide(reference)
    apart = (_wide(actual) - wide).abs()
    gap = float(apart.norm())
    if not math.isfinite(gap):
        gap = float(apart[wide.isfinite()].norm())
    return gap if math.isfinite(gap) else math.inf


def tolerance(precision: torch.dtype) -> float:
    """The relative error of work that was done in this dtype, and does not amplify rounding."""
    return max(_LEAST, _ROUNDINGS * torch.finfo(precision).eps)


def mismatch(
    actual: torch.Tensor,
    reference: torch.Tensor,
    precision: torch.dtype,
    spreads: Iterable[float] = (),
) -> Mismatch | None:
    """`precision` is the coarsest dtype that the work was entitled to use.

    Each of `spreads` is a distance by which rounding alone moved the reference. They are drawn
    only until one explains the gap, so a generator may compute them on demand.
    """
    if actual.shape != reference.shape:
        return Mismatch("shape")
    gap = distance(actual, reference)
    if gap == 0:
        return None
    allowed = rounding = tolerance(precision) * size(reference)
    remaining = iter(spreads)
    while gap > allowed:
        spread = next(remaining, None)
        if spread is None:
            return Mismatch("numbers" if math.isfinite(gap) else "nonfinite", gap, allowed)
        allowed = max(allowed, rounding + _SPREADS * spread)
    return None
