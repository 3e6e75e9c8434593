"""Dtype names, tensors in nested values, non-finite values, and walks over autograd graphs."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import IntEnum
from typing import Any, TypeGuard

import torch
from torch.utils._pytree import tree_map

from ampsuite.compat.api import autocast_state
from ampsuite.compat.frameworks import is_freed

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
SIXTEEN_BIT = {dtype: name for name, dtype in DTYPES.items() if dtype is not torch.float32}
_PARTS = {
    torch.complex32: torch.float16,
    torch.complex64: torch.float32,
    torch.complex128: torch.float64,
}
_WIDER = {**dict.fromkeys(SIXTEEN_BIT, torch.float32), torch.complex32: torch.complex64}
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_LONG_LIST = 1024


def dtype_name(dtype: torch.dtype) -> str:
    """Such as "fp16", "fp64" and "int64"."""
    return SIXTEEN_BIT.get(dtype) or str(dtype).replace("torch.float", "fp").removeprefix("torch.")


def precision_of(tensor: torch.Tensor) -> torch.dtype | None:
    """The dtype of a floating-point tensor, or of a complex one's parts. None for any other."""
    return tensor.dtype if tensor.is_floating_point() else _PARTS.get(tensor.dtype)


def dtype_at(precision: torch.dtype, tensor: torch.Tensor) -> torch.dtype:
    """The dtype that gives the tensor this precision, and keeps it complex if it is."""
    if tensor.is_complex():
        return torch.promote_types(precision, torch.complex32)
    return precision if tensor.is_floating_point() else tensor.dtype


def as_real(value: Any) -> Any:
    """A complex tensor as pairs of real values. Anything else is left as it is."""
    if type(value) in _PLAIN and value.is_complex() and value.layout is torch.strided:
        return torch.view_as_real(value.detach().resolve_conj())
    return value


def widened(value: Any) -> Any:
    """A 16-bit tensor in fp32, or a complex32 one in complex64. Anything else is left as it is."""
    if isinstance(value, torch.Tensor) and value.dtype in _WIDER:
        return value.to(_WIDER[value.dtype])
    return value


def autocast_dtype(device: str | None = None) -> torch.dtype | None:
    """The dtype that autocast casts to, on this type of device or on any; None if it is off."""
    for each in ("cuda", "cpu"):
        enabled, dtype = autocast_state(each)
        if enabled and device in (None, each):
            return dtype
    return None


def measurable(value: Any) -> TypeGuard[torch.Tensor]:
    """Whether it is a floating-point tensor whose values are safe to read.

    Reading a sharded, freed, fake, sparse or nested tensor can raise, hang or crash the process.
    """
    return (
        type(value) in _PLAIN
        and value.is_floating_point()
        and value.layout is torch.strided
        and not (value.is_meta or value.is_nested)
        and value.element_size() > 1
        and value.numel() > 0
        and not is_freed(value)
    )


def tensors_in(value: Any, depth: int = 3) -> Iterator[torch.Tensor]:
    """The tensors in tuples, lists and dictionaries. Fast enough for the arguments of every op."""
    if isinstance(value, torch.Tensor):
        yield value
    elif depth and isinstance(value, (tuple, list, dict)):
        items = value.values() if isinstance(value, dict) else value
        if len(items) > _LONG_LIST and not isinstance(next(iter(items)), torch.Tensor):
            return  # plain data, as given to `torch.tensor`
        for item in items:
            yield from tensors_in(item, depth - 1)


def tensors_held_by(value: Any, depth: int = 8) -> Iterator[torch.Tensor]:
    """The tensors in a model's output, which may also be a mapping, a dataclass or any object."""
    if isinstance(value, torch.Tensor):
        yield value
    elif depth:
        for item in _parts(value):
            yield from tensors_held_by(item, depth - 1)


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, Mapping):
        return value.values()
    if isinstance(value, (tuple, list)):
        return value
    if dataclasses.is_dataclass(value):
        return [getattr(value, each.name, None) for each in dataclasses.fields(value)]
    # Any other object, such as a distribution or a namespace, gives the tensors that it holds.
    held = () if callable(value) else getattr(value, "__dict__", {}).values()
    return [each for each in held if isinstance(each, torch.Tensor)]


def map_tensors(change: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """A copy of a nested value with each tensor changed, in any container that torch knows."""
    return tree_map(lambda each: change(each) if isinstance(each, torch.Tensor) else each, value)


class Taint(IntEnum):
    """The worst value in a tensor."""

    FINITE = 0
    MINUS_INF = 1  # may be a mask
    POISON = 2  # NaN or +inf


def taint_of(tensor: Any) -> Taint:
    """Uses reductions, since `isfinite()` allocates several times the tensor's size."""
    if not measurable(tensor := as_real(tensor)):
        return Taint.FINITE
    if not float(tensor.detach().amax()) < math.inf:
        return Taint.POISON
    return Taint.MINUS_INF if float(tensor.detach().amin()) == -math.inf else Taint.FINITE


def nonfinite(tensor: Any) -> bool:
    return taint_of(tensor) is not Taint.FINITE


def is_poison(tensor: Any) -> bool:
    return taint_of(tensor) is Taint.POISON


def largest(tensor: torch.Tensor) -> float:
    """The largest finite magnitude."""
    return float(as_real(tensor).detach().abs().nan_to_num(0.0, 0.0, 0.0).max())


def describe(tensor: torch.Tensor) -> str:
    """Such as "2 NaN and 1 inf among 64 values"."""
    tensor = as_real(tensor)
    counts = [
        (int(tensor.isnan().count_nonzero()), "NaN"),
        (int(tensor.isinf().count_nonzero()), "inf"),
    ]
    found = " and ".join(f"{count} {kind}" for count, kind in counts if count)
    return f"{found} among {tensor.numel()} values"


def nodes_behind(roots: Iterable[Any], stop: Callable[[Any], bool] | None = None) -> Iterator[Any]:
    """The autograd nodes that these tensors depend on, going no further than `stop`."""
    todo = [root.grad_fn for root in roots if getattr(root, "grad_fn", None) is not None]
    seen = set(todo)
    while todo:
        node = todo.pop()
        if stop and stop(node):
            continue
        yield node
        for child, _ in node.next_functions:
            if child is not None and child not in seen:
                seen.add(child)
                todo.append(child)


def leaves_behind(roots: Iterable[Any]) -> list[torch.Tensor]:
    """The tensors whose `.grad` a backward pass from these roots would fill."""
    roots = list(roots)
    own = [root for root in roots if root.grad_fn is None and root.requires_grad]
    return own + [node.variable for node in nodes_behind(roots) if hasattr(node, "variable")]
