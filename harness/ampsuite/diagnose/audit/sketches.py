"""A few numbers that stand for a tensor, so that the twin's tensors need not be kept.

The values are folded into buckets with random signs. That is linear and keeps lengths, so the
distance between two sketches is that between their tensors, to within a few percent.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ampsuite.compat import tolerances
from ampsuite.compat.tensors import measurable

# Primes, so that no layer's width lines up with them.
COARSE, FINE = 251, 2039
_CHUNK = 2**20  # values that are widened at a time
_MASKED_BELOW = -1e8
_MASKED_BELOW_IN_FP16 = -65000.0  # its lowest number, with a score added
_SAMPLE = 4099
_EXPONENTS = range(-150, 128)


@dataclass(frozen=True)
class Sketch:
    values: torch.Tensor
    shape: tuple[int, ...]
    dtype: torch.dtype
    peak: float
    nonfinite: int
    left_out: int  # the values that are not finite, or that mask

    def broke(self, reference: "Sketch") -> bool:
        """Whether it holds inf or NaN where the twin has numbers."""
        return self.nonfinite > reference.left_out

    def error(self, reference: "Sketch") -> float:
        if self.broke(reference) or self.shape != reference.shape:
            return math.inf
        return relative(
            tolerances.distance(self.values, reference.values), tolerances.size(reference.values)
        )


def relative(gap: float, size: float) -> float:
    return gap / size if size else float(gap > 0)


def masked_below(dtype: torch.dtype) -> float:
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


def numbers_in(value: Any, depth: int = 8) -> Iterator[torch.Tensor]:
    """The floating tensors in an output, however it is nested."""
    if isinstance(value, torch.Tensor):
        if measurable(value):
            yield value
    elif depth:
        for item in _parts(value):
            yield from numbers_in(item, depth - 1)


def _parts(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return list(value.values())
    if isinstance(value, tuple | list):
        return list(value)
    if dataclasses.is_dataclass(value):
        return [getattr(value, each.name, None) for each in dataclasses.fields(value)]
    # Any other object, such as a distribution or a namespace, gives the tensors that it holds.
    held = () if callable(value) else getattr(value, "__dict__", {}).values()
    return [each for each in held if isinstance(each, torch.Tensor)]
