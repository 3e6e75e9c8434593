"""Tensors that stay on disk, and are counted through a chunk at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

CHUNK = 2**20  # values
_SAMPLE = 4096  # values of each 16-bit tensor whose rounding is looked at


class Unreadable(Exception):
    """A file cannot be read as a checkpoint. The message names the cause."""


@dataclass(frozen=True)
class _Format:
    """A float's bits. Without its sign, every pattern above `largest` is inf or NaN."""

    width: int
    largest: int
    fraction: int  # bits
    has_inf: bool = True
    parts: int = 1  # 2 for a complex number

    def spacing(self, exponent: int) -> float:
        """The distance between neighbouring values that have these exponent bits."""
        bias = 2 ** (8 * self.width - self.fraction - 2) - 1
        return 2.0 ** (max(exponent, 1) - bias - self.fraction)

    def value(self, magnitude: int) -> float:
        exponent, fraction = divmod(magnitude, 2**self.fraction)
        return (fraction + bool(exponent) * 2**self.fraction) * self.spacing(exponent)


_FORMATS = {
    "float64": _Format(8, 0x7FEF_FFFF_FFFF_FFFF, 52),
    "float32": _Format(4, 0x7F7F_FFFF, 23),
    "float16": _Format(2, 0x7BFF, 10),
    "bfloat16": _Format(2, 0x7F7F, 7),
    "float8_e5m2": _Format(1, 0x7B, 2),
    "float8_e4m3fn": _Format(1, 0x7E, 3, has_inf=False),
    "complex128": _Format(8, 0x7FEF_FFFF_FFFF_FFFF, 52, parts=2),
    "complex64": _Format(4, 0x7F7F_FFFF, 23, parts=2),
    "complex32": _Format(2, 0x7BFF, 10, parts=2),
}


@dataclass
class Storage:
    """A run of bytes in an open file."""

    dtype: str
    file: IO[bytes]
    start: int = 0
    size: int = 0
    order: str = "<"

    def __setstate__(self, state: object) -> None:
        raise Unreadable("damaged: its pickle tries to alter a storage")

    def read(self, offset: int, size: int) -> bytes:
        if offset + size > self.size:
            raise Unreadable("damaged: a tensor reaches past the end of its data")
        self.file.seek(self.start + offset)
        data = self.file.read(size)
        if len(data) < size:
            raise Unreadable("truncated: the file ends inside a tensor")
        return data


@dataclass
class Stats:
    """What one pass over a tensor's values found."""

    values: int = 0
    nan: int = 0
    plus_inf: int = 0
    minus_inf: int = 0
    largest: float = 0.0  # the greatest finite magnitude
    # For a sample of a 16-bit tensor: the smallest change that survives rounding, with a count.
    smallest_steps: dict[float, int] = field(default_factory=dict)

    @property
    def nonfinite(self) -> int:
        return self.nan + self.plus_inf + self.minus_inf

    def __str__(self) -> str:
        counts = {"NaN": self.nan, "+inf": self.plus_inf, "-inf": self.minus_inf}
        found = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
        return f"{found} of {self.values:,}"


@dataclass(frozen=True, eq=False)
class Tensor:
    storage: Storage
    dtype: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    trainable: bool = False  # known to be; a state dict does not say

    def __post_init__(self) -> None:
        numbers = (self.offset, *self.shape, *self.strides)
        sound = all(type(number) is int and 0 <= number < 2**63 for number in numbers)
        if not sound or len(self.shape) != len(self.strides):
            raise Unreadable("damaged: a tensor has an impossible shape")

    @property
    def unsupported(self) -> bool:
        """Whether it is of a kind that may hold NaN, in a format that `stats` does not know."""
        return self.dtype not in _FORMATS and not any(k in self.dtype for k in ("int", "bool"))

    def stats(self) -> Stats:
        stats = Stats()
        if layout := _FORMATS.get(self.dtype):
            for bits in self._chunks(layout):
                if not stats.values and self.dtype in ("float16", "bfloat16"):
                    stats.smallest_steps = _smallest_steps(bits.flat[:_SAMPLE], layout)
                _count(bits, layout, stats)
        return stats

    def item(self) -> float | None:
        if math.prod(self.shape) != 1 or self.dtype not in ("float16", "float32", "float64"):
            return None
        layout = _FORMATS[self.dtype]
        return float(next(self._chunks(layout)).view(f"{self.storage.order}f{layout.width}").item())

    def _chunks(self, layout: _Format) -> Iterator[Any]:
        """Only what the tensor shows: the rest of its storage may be uninitialised."""
        if 0 in self.shape:
            return
        steps = [stride * layout.parts for stride in self.strides]
        every = [*zip(steps, self.shape, strict=True), (1, layout.parts)]
        axes = sorted(((step, size) for step, size in every if step and size > 1), reverse=True)
        pending = [(self.offset * layout.parts, axes)]
        while pending:
            first, axes = pending.pop()
            span = 1 + sum(step * (size - 1) for step, size in axes)
            if math.prod(size for _, size in axes) >= span:  # dense, or overlapping itself
                axes = [(1, span)]
            if span <= CHUNK:
                data = self.storage.read(first * layout.width, span * layout.width)
                flat = np.frombuffer(data, f"{self.storage.order}u{layout.width}")
                yield as_strided(flat, [n for _, n in axes], [s * layout.width for s, _ in axes])
                continue
            (step, size), *inner = axes
            half = size // 2
            for start, length in ((half, size - half), (0, half)):
                outer = [(step, length)] if length > 1 else []
                pending.append((first + start * step, [*outer, *inner]))


def _smallest_steps(bits: Any, layout: _Format) -> dict[float, int]:
    """Half the distance to the next value towards zero, which is never the farther neighbour."""
    magnitudes = bits.astype(np.int32) & 0x7FFF
    counts = np.bincount(np.maximum(magnitudes - 1, 0) >> layout.fraction)
    return {layout.spacing(int(each)) / 2: int(counts[each]) for each in counts.nonzero()[0]}


def _count(bits: Any, layout: _Format, stats: Stats) -> None:
    unsigned = bits.dtype.type
    sign = 1 << (8 * layout.width - 1)
    magnitudes = bits & unsigned(sign - 1)
    stats.values += bits.size
    top = int(magnitudes.max())
    if top <= layout.largest:
        stats.largest = max(stats.largest, layout.value(top))
        return
    finite = magnitudes <= unsigned(layout.largest)
    stats.largest = max(stats.largest, layout.value(int(magnitudes[finite].max(initial=0))))
    plus, minus = (
        int(np.count_nonzero(bits == unsigned(inf))) if layout.has_inf else 0
        for inf in (layout.largest + 1, sign + layout.largest + 1)
    )
    stats.plus_inf += plus
    stats.minus_inf += minus
    stats.nan += bits.size - int(np.count_nonzero(finite)) - plus - minus
