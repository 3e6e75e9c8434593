"""How the audit runs a kernel, where running it as it came would spoil the comparison."""

from typing import Any

import torch

from ampsuite.compat.dispatch import KernelCall, map_nested
from ampsuite.compat.tensors import SIXTEEN_BIT, tensors_in
from ampsuite.diagnose.audit.keeping import widened

_NO_DROPOUT = {"dropout": 0.0, "dropout_p": 0.0}
_NO_DROPOUT_IN = {"native_dropout": {"p": 0.0}, "native_dropout_backward": {"scale": 1.0}}
_SUMS_IN_FP32 = {"mm", "bmm", "addmm", "baddbmm", "convolution", "convolution_backward"}
_WORTH_WIDENING = 10**7  # operations. Below that, the CPU's own 16-bit kernel is quick enough.


def without_dropout(call: KernelCall) -> KernelCall:
    """A GPU draws other masks in 16 bits than in fp32, which would part the twins."""
    values = _NO_DROPOUT_IN.get(call.kernel.name, _NO_DROPOUT)
    changed = {name: value for name, value in values.items() if name in call.given}
    return KernelCall(call.kernel, call.op, {**call.given, **changed}, call.positional)


def in_fp32(call: KernelCall) -> Any:
    """For the twin: neither the model's own autocast blocks nor its casts get to 16 bits."""
    if call.kernel.is_view:
        return call.run()
    changed = {
        name: torch.float32 if _is_16_bit_dtype(value) else map_nested(widened, value)
        for name, value in call.given.items()
        if name not in call.kernel.written and _dtype_in([value])
    }
    if changed and "half_to_float" in call.given:
        changed["half_to_float"] = False
    return call.run(**changed)


def _is_16_bit_dtype(value: Any) -> bool:
    return isinstance(value, torch.dtype) and value in SIXTEEN_BIT


def _dtype_in(values: list[Any]) -> torch.dtype | None:
    """The 16-bit dtype that these arguments ask for, or else hold."""
    dtypes = [*values, *(tensor.dtype for tensor in tensors_in(values))]
    return next(filter(_is_16_bit_dtype, dtypes), None)


def draws(call: KernelCall) -> bool:
    """Fused attention and recurrent kernels count as random, but only their dropout is."""
    return call.kernel.is_random and not _NO_DROPOUT.keys() & set(call.kernel.arguments)


def draws_by_dtype(call: KernelCall) -> bool:
    """Whether it would draw other numbers than its twin."""
    given = call.given
    return (
        draws(call)
        and given.get("dtype") in (None, *SIXTEEN_BIT)
        and _dtype_in(list(given.values())) is not None
    )


def is_slow_without_hardware(call: KernelCall, flops: int) -> bool:
    factors = {each.dtype for each in tensors_in(list(call.given.values()))}
    return (
        call.kernel.name in _SUMS_IN_FP32
        and flops > _WORTH_WIDENING
        and len(factors) == 1  # mixed dtypes have to raise, as they would
        and factors <= SIXTEEN_BIT.keys()
    )


def in_fp32_and_rounded(call: KernelCall) -> Any:
    """Reads and writes 16 bits, and computes in fp32, as a tensor core does."""
    dtype = _dtype_in(list(call.given.values()))
    if call.kernel.written:
        target = call.given[call.kernel.written[0]]
        return target.copy_(call.run(**{call.kernel.written[0]: target.float()}))

    def rounded(value: Any) -> Any:
        is_wide = isinstance(value, torch.Tensor) and value.dtype is torch.float32
        return value.to(dtype) if is_wide else value

    return map_nested(rounded, in_fp32(call))
