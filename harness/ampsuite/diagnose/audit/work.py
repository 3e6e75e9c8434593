"""Counts the arithmetic and the casts of a pass."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch

from ampsuite.compat.dispatch import CAST, KernelCall, storage_of
from ampsuite.compat.tensors import SIXTEEN_BIT, tensors_in

_FACTORS = {
    "mm": ("self", "mat2"),
    "bmm": ("self", "mat2"),
    "addmm": ("mat1", "mat2"),
    "baddbmm": ("batch1", "batch2"),
}
_RECURRENT = {"mkldnn_rnn_layer": ("weight0", "weight1"), "cudnn_rnn": ("weight",)}
_TILE = 8  # tensor cores read 16 bytes at a time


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
