"""Small questions about tensors and autograd graphs."""

import math
from collections.abc import Callable, Iterable, Iterator
from enum import IntEnum
from typing import Any, TypeGuard

import torch

from ampsuite.compat.api import autocast_state
from ampsuite.compat.frameworks import is_freed

SIXTEEN_BIT = {torch.float16: "fp16", torch.bfloat16: "bf16"}
_PLAIN = (torch.Tensor, torch.nn.Parameter)


def dtype_name(dtype: torch.dtype) -> str:
    return SIXTEEN_BIT.get(dtype) or str(dtype).replace("torch.float", "fp").removeprefix("torch.")


def autocast_dtype(device: str | None = None) -> torch.dtype | None:
    """The dtype that autocast casts to, on this type of device or on any; None if it is off."""
    for each in ("cuda", "cpu"):
        enabled, dtype = autocast_state(each)
        if enabled and device in (None, each):
            return dtype
    return None


def measurable(value: Any) -> TypeGuard[torch.Tensor]:
    """Sharded, freed, fake, sparse and nested tensors are left alone: a look can do harm."""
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
    if isinstance(value, torch.Tensor):
        yield value
    elif depth and isinstance(value, (tuple, list, dict)):
        for item in value.values() if isinstance(value, dict) else value[:1024]:
            yield from tensors_in(item, depth - 1)


def map_tensors(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    if type(value) in (tuple, list):
        return type(value)(map_tensors(item, change) for item in value)
    if type(value) is dict:
        return {key: map_tensors(item, change) for key, item in value.items()}
    return value


class Taint(IntEnum):
    FINITE = 0
    MINUS_INF = 1  # may be a mask
    POISON = 2  # NaN or +inf


def taint_of(tensor: Any) -> Taint:
    """By reductions, since `isfinite()` allocates several times the tensor's size."""
    if not measurable(tensor):
        return Taint.FINITE
    if not float(tensor.detach().amax()) < math.inf:
        return Taint.POISON
    return Taint.MINUS_INF if float(tensor.detach().amin()) == -math.inf else Taint.FINITE


def nonfinite(tensor: Any) -> bool:
    return taint_of(tensor) is not Taint.FINITE


def is_poison(tensor: Any) -> bool:
    return taint_of(tensor) is Taint.POISON


def largest(tensor: torch.Tensor) -> float:
    return float(tensor.detach().abs().nan_to_num(0.0, 0.0, 0.0).max())


def describe(tensor: torch.Tensor) -> str:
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
    roots = list(roots)
    own = [root for root in roots if root.grad_fn is None and root.requires_grad]
    return own + [node.variable for node in nodes_behind(roots) if hasattr(node, "variable")]
