"""What the audit knows about single kernels: how to run them comparably, and what they cost."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch

from ampsuite.compat.dispatch import CAST, KernelCall, storage_of
from ampsuite.compat.tensors import SIXTEEN_BIT, map_tensors, measurable, tensors_in, widened

_NO_DROPOUT = {"dropout": 0.0, "dropout_p": 0.0}
_NO_DROPOUT_IN = {"native_dropout": {"p": 0.0}, "native_dropout_backward": {"scale": 1.0}}
_SUMS_IN_FP32 = {"mm", "bmm", "addmm", "baddbmm", "convolution", "convolution_backward"}
_WORTH_WIDENING = 10**7  # operations. Below that, the CPU's own 16-bit kernel is quick enough.
_REGRESSION_LOSSES = {"mse_loss", "smooth_l1_loss", "huber_loss"}
_LEAST_TARGETS = 8
_FACTORS = {
    "mm": ("self", "mat2"),
    "bmm": ("self", "mat2"),
    "addmm": ("mat1", "mat2"),
    "baddbmm": ("batch1", "batch2"),
}
_RECURRENT = {"mkldnn_rnn_layer": ("weight0", "weight1"), "cudnn_rnn": ("weight",)}
_TILE = 8  # tensor cores read 16 bytes at a time


def without_dropout(call: KernelCall) -> KernelCall:
    """A GPU draws other masks in 16 bits than in fp32, so two passes could not be compared."""
    values = _NO_DROPOUT_IN.get(call.kernel.name, _NO_DROPOUT)
    changed = {name: value for name, value in values.items() if name in call.given}
    return KernelCall(call.kernel, call.op, {**call.given, **changed}, call.positional)


def run_in_fp32(call: KernelCall) -> Any:
    """For the reference, which stays in fp32 through the model's own casts and autocast blocks."""
    if call.kernel.is_view:
        return call.run()
    changed = {
        name: torch.float32 if _is_16_bit_dtype(value) else map_tensors(widened, value)
        for name, value in call.given.items()
        if name not in call.kernel.written and _dtype_in([value])
    }
    if changed and "half_to_float" in call.given:
        changed["half_to_float"] = False
    return call.run(**changed)


def run_in_fp32_and_round(call: KernelCall) -> Any:
    """Reads and writes 16 bits, and computes in fp32, as a tensor core does."""
    dtype = _dtype_in(list(call.given.values()))
    if call.kernel.written:
        target = call.given[call.kernel.written[0]]
        return target.copy_(call.run(**{call.kernel.written[0]: target.float()}))
    return map_tensors(
        lambda each: each.to(dtype) if each.dtype is torch.float32 else each, run_in_fp32(call)
    )


def _is_16_bit_dtype(value: Any) -> bool:
    return isinstance(value, torch.dtype) and value in SIXTEEN_BIT


def _dtype_in(values: list[Any]) -> torch.dtype | None:
    """The 16-bit dtype that these arguments ask for, or else hold."""
    dtypes = [*values, *(tensor.dtype for tensor in tensors_in(values))]
    return next(filter(_is_16_bit_dtype, dtypes), None)


def is_random(call: KernelCall) -> bool:
    """torch tags fused attention and recurrent kernels as random, but only their dropout is."""
    return call.kernel.is_random and not _NO_DROPOUT.keys() & set(call.kernel.arguments)


def is_random_in_16_bits(call: KernelCall) -> bool:
    """Whether it would draw other numbers than it does in the reference."""
    given = call.given
    return (
        is_random(call)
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


def target_rounding(call: KernelCall, dtypes: list[torch.dtype], outside_the_model: bool) -> float:
    """Where 16-bit predictions meet wider targets: how near they can ever get, over the spread.

    A model that is not trained yet shows no error here, and still cannot learn the targets.
    `dtypes` are those that the predictions may have come from, the likeliest first.
    """
    name = call.kernel.name
    if name not in _REGRESSION_LOSSES and not (name == "sub" and outside_the_model):
        return 0.0
    pair = [each for each in list(call.given.values())[:2] if measurable(each)]
    if len(pair) < 2 or pair[0].shape != pair[1].shape or pair[0].numel() < _LEAST_TARGETS:
        return 0.0
    for predictions, targets in (pair, pair[::-1]):
        if targets.dtype in SIXTEEN_BIT or targets.requires_grad or not predictions.requires_grad:
            continue
        # Each column of the targets has a mean of its own, which the model soon learns.
        rows = targets if len(targets) >= _LEAST_TARGETS else targets.flatten()
        spread = float(rows.var(0).mean().sqrt())
        # Autocast has widened the predictions by now, so their values tell where they came from.
        for dtype in dtypes:
            if spread > 0 and predictions.any() and predictions.to(dtype).eq(predictions).all():
                return float((targets.to(dtype) - targets).square().mean().sqrt()) / spread
    return 0.0


@dataclass(frozen=True)
class Product:
    dtype: torch.dtype
    flops: int
    sizes: tuple[int, ...]  # those that tensor cores want aligned


def product_of(call: KernelCall) -> Product | None:
    """What a matrix product, a convolution, attention or a recurrent layer costs."""
    name, given = call.kernel.name, call.given
    forward = name.removesuffix("_backward")
    times = 2 if name == forward else 4  # backward makes a gradient for each factor
    if name in _FACTORS:
        left, right = (given[each] for each in _FACTORS[name])
        return Product(left.dtype, 2 * left.numel() * right.size(-1), tuple(right.shape[-2:]))
    if forward == "convolution":
        data, weight = given["input"], given["weight"]
        positions = data.numel() // max(1, data.size(1))
        if not given["transposed"]:
            positions //= math.prod(given["stride"])
        channels = (data.size(1), weight.size(1 if given["transposed"] else 0))
        return Product(data.dtype, times * positions * weight.numel(), channels)
    if name.startswith("scaled_dot_product") and not given["query"].is_nested:
        query, key = given["query"], given["key"]
        return Product(query.dtype, 2 * times * query.numel() * key.size(-2), (query.size(-1),))
    if forward in _RECURRENT:
        data = given["input"]
        weights = tensors_in([given.get(each) for each in _RECURRENT[forward]])
        flops = times * data.numel() // data.size(-1) * sum(each.numel() for each in weights)
        return Product(data.dtype, flops, (data.size(-1), given["hidden_size"]))
    return None


def is_slow_on_most_cpus(op: str, dtype: torch.dtype) -> bool:
    """Even with AVX512-FP16, it can take over a hundred times as long as in fp32."""
    return op == "convolution_backward" and dtype is torch.float16


@dataclass
class WorkCount:
    """The arithmetic and the casts of one pass."""

    flops: Counter[torch.dtype] = field(default_factory=Counter)
    odd_flops: Counter[tuple[str | None, str, tuple[int, ...]]] = field(default_factory=Counter)
    forward_flops: int = 0
    fp16_convolution_flops: int = 0  # of backward alone
    casts: int = 0
    cast_bytes: int = 0
    written_bytes: int = 0
    weight_copies: dict[int, int] = field(default_factory=dict)  # bytes, by the weight's storage

    @property
    def flops_in_16_bits(self) -> int:
        return sum(self.flops[dtype] for dtype in SIXTEEN_BIT)

    def add_product(self, product: Product, op: str, module: str | None, backward: bool) -> None:
        self.flops[product.dtype] += product.flops
        if is_slow_on_most_cpus(op, product.dtype):
            self.fp16_convolution_flops += product.flops
        if not backward:
            self.forward_flops += product.flops
            if product.dtype in SIXTEEN_BIT and any(size % _TILE for size in product.sizes):
                self.odd_flops[module, op, product.sizes] += product.flops

    def add_result(self, call: KernelCall, result: Any, of_weight: bool) -> None:
        size = sum(each.numel() * each.element_size() for each in tensors_in(result))
        self.written_bytes += size
        if call.kernel.name != CAST:
            return
        source = call.given["self"]
        if source.dtype != result.dtype and {source.dtype, result.dtype} & SIXTEEN_BIT.keys():
            self.casts += 1
            self.cast_bytes += size
            if of_weight and result.dtype in SIXTEEN_BIT:
                self.weight_copies[storage_of(source)] = size
