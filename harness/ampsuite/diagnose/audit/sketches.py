"""A few numbers that stand for a tensor, so that the reference's tensors need not be kept.

The values are folded into buckets with random signs. That is linear and keeps lengths, so the
distance between two sketches is that between their tensors, to within a few percent.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch

from ampsuite.compat import tolerances
from ampsuite.compat.tensors import measurable, tensors_held_by

# Primes, so that no layer's width lines up with them.
COARSE, FINE = 251, 2039
_CHUNK = 2**20  # values that are widened at a time
_MASKED_BELOW = -1e8
_MASKED_BELOW_IN_FP16 = -65000.0  # its lowest number, with a score added
_SAMPLE = 4099
_LEAST_ROWS = 8
_EXPONENTS = range(-150, 128)


@dataclass(frozen=True)
class Sketch:
    values: torch.Tensor
    shape: tuple[int, ...]
    dtype: torch.dtype
    peak: float
    nonfinite: int
    left_out: int  # the values that are not finite, or that mask

    def overflowed(self, reference: "Sketch") -> bool:
        """Whether it holds inf or NaN where the reference has numbers."""
        return self.nonfinite > reference.left_out

    def error(self, reference: "Sketch") -> float:
        if self.overflowed(reference) or self.shape != reference.shape:
            return math.inf
        return relative(
            tolerances.distance(self.values, reference.values), tolerances.size(reference.values)
        )


def relative(gap: float, size: float) -> float:
    """`gap / size`, where any gap from a size of zero counts as 100%."""
    return gap / size if size else float(gap > 0)


def masked_below(dtype: torch.dtype) -> float:
    """Values this low are taken for an attention or logit mask, and are not compared."""
    return _MASKED_BELOW_IN_FP16 if dtype is torch.float16 else _MASKED_BELOW


def sketch(tensor: torch.Tensor, buckets: int, scale: float | None = None) -> Sketch:
    """`scale` is given for a gradient, which is divided by it and holds no masks."""
    flat = tensor.detach().reshape(-1)
    floor = masked_below(tensor.dtype) if scale is None else -math.inf
    total = torch.zeros(min(buckets, len(flat)), dtype=torch.float32, device=flat.device)
    peak, nonfinite, left_out = 0.0, 0, 0
    for index, part in enumerate(flat.split(_CHUNK // buckets * buckets)):
        part = part.float()
        low, high = torch.stack(torch.aminmax(part)).tolist()
        if not floor < low <= high < math.inf:
            finite = part.isfinite()
            usual = finite & (part > floor)
            nonfinite += len(part) - int(finite.count_nonzero())
            left_out += len(part) - int(usual.count_nonzero())
            part = part.masked_fill(~usual, 0)
            low, high = torch.stack(torch.aminmax(part)).tolist()
        peak = max(peak, -low, high)
        rows = len(part) // buckets
        if rows:
            signs = _signs(buckets, index)[:rows].to(part.device)
            total += (signs[:, None] * part[: rows * buckets].view(rows, buckets)).sum(0)
        total[: len(part) - rows * buckets] += part[rows * buckets :]
    scale = scale or 1.0
    shape = tuple(tensor.shape)
    return Sketch(total.cpu() / scale, shape, tensor.dtype, peak / scale, nonfinite, left_out)


def spread(tensor: torch.Tensor) -> float:
    """The norm of an output around its mean, which is the part that carries information.

    Logits of -100 +/- 3 are read by their differences, and so are predictions of 1000 +/- 1. The
    mean is taken along the last dimension or, given enough rows, across them, if that leaves less.
    """
    rows = tensor.detach().reshape(-1, tensor.size(-1) if tensor.dim() else 1)
    stride = rows.numel() // _CHUNK + 1
    sample = rows[::stride].float()
    sample = sample.masked_fill(
        ~sample.isfinite() | (sample <= masked_below(tensor.dtype)), math.nan
    )
    enough = [dim for dim, least in ((0, _LEAST_ROWS), (1, 2)) if sample.size(dim) >= least]
    norms = [tolerances.size(sample - sample.nanmean(dim, keepdim=True)) for dim in enough]
    whole = tolerances.size(sample)
    # Rows that are all the same differ only by fp32's own rounding.
    least = min((each for each in norms if each > 1e-6 * whole), default=whole)
    return least * math.sqrt(len(rows) / len(sample))


@functools.lru_cache(maxsize=256)
def _signs(buckets: int, chunk: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(chunk)
    bits = torch.randint(2, (_CHUNK // buckets,), generator=generator, device="cpu")
    return (bits * 2 - 1).to(torch.int8)


def exponents(gradient: torch.Tensor) -> torch.Tensor:
    """How many of its nonzero values have each binary exponent, from an even sample."""
    flat = gradient.detach().reshape(-1)
    sample = flat[:: len(flat) // _SAMPLE | 1].float().cpu()
    logs = sample[sample != 0].abs().log2()
    counts = logs.histc(len(_EXPONENTS), _EXPONENTS.start, _EXPONENTS.stop)
    return counts * (len(flat) / len(sample))


def underflow(counts: torch.Tensor, dtype: torch.dtype, scale: float) -> float:
    """The share of the values counted by `exponents` that round to zero at this scale."""
    limits = torch.finfo(dtype)
    vanishes = round(math.log2(limits.tiny * limits.eps / 2 / scale))
    return relative(float(counts[: max(0, vanishes - _EXPONENTS.start)].sum()), float(counts.sum()))


def float_tensors(output: Any) -> list[torch.Tensor]:
    """The floating-point tensors in a module's output, however it is nested."""
    return list(filter(measurable, tensors_held_by(output)))
