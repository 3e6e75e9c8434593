"""Computes recorded ops again on copies, to learn what 16 bits did to them.

Only torch's own pure functions are replayed, never the user's code, and random state is put back.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch

from ampsuite.compat import watchpoints
from ampsuite.compat.frameworks import is_freed
from ampsuite.compat.tensors import (
    SIXTEEN_BIT,
    as_real,
    dtype_at,
    map_tensors,
    measurable,
    tensors_in,
    widened,
)
from ampsuite.diagnose.doctor.observe.op_log import Lineage, Op

CASTS = {"half", "bfloat16", "float", "double", "to", "type", "type_as"}
VIEWS = {
    *("view", "reshape", "flatten", "squeeze", "unsqueeze", "transpose", "contiguous", "clone"),
    *("getitem", "expand"),
}
_CHEAP = {
    *CASTS,
    *("add", "sub", "rsub", "mul", "div", "rdiv", "neg", "abs", "pow", "square", "sqrt", "rsqrt"),
    *("exp", "log", "log1p", "log2", "log10", "sigmoid", "tanh", "relu", "softmax", "softplus"),
    *("clamp", "clamp_min", "clamp_max", "maximum", "minimum", "where", "masked_fill"),
    *("reciprocal", "sum", "mean", "var", "std", "norm", "vector_norm", "prod", "gather", "cumsum"),
    *VIEWS,
}


def chain(lineage: Lineage, op: Op, depth: int) -> list[Op]:
    """The op and the cheap ops that lead up to it, as far as a replay of this depth goes."""
    ops = [op]
    for tensor in op.inputs if depth else ():
        if maker := _cheap_maker(lineage, tensor, op):
            ops += chain(lineage, maker, depth - 1)
    return ops


def in_fp32(lineage: Lineage, op: Op, depth: int = 0) -> torch.Tensor | None:
    """What the op would have given in fp32; None if it cannot be replayed."""
    with torch.no_grad():
        return _attempt(lineage, op, depth, _wide_copy, wide=True)


def has_nonfinite_gradient(lineage: Lineage, op: Op, wide: bool) -> bool:
    """Whether the op makes a modest gradient non-finite, with nothing just before to mask it."""
    leaves: list[torch.Tensor] = []

    def as_leaf(tensor: torch.Tensor) -> torch.Tensor:
        copy = _wide_copy(tensor) if wide else tensor.detach().clone()
        if tensor.requires_grad:
            leaves.append(copy.requires_grad_())
        return copy

    with torch.enable_grad():
        output = _attempt(lineage, op, 4, as_leaf, wide)
        if output is None or not output.requires_grad:
            return False
        seed = torch.full_like(output, 2.0**-10)
        grads = torch.autograd.grad(output, leaves, seed, allow_unused=True)
    return any(grad is not None and not grad.isfinite().all() for grad in grads)


def error_of(op: Op, dtype: torch.dtype | None, backward: bool) -> Exception | None:
    """What the op raises when its operands have this precision, or their own for None."""

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        wanted = dtype_at(dtype, tensor) if dtype else tensor.dtype
        return tensor.detach().to(wanted, copy=True).requires_grad_(tensor.requires_grad).clone()

    if not (_is_readable(op) and watchpoints.is_torchs_own(op.function)) or op.kwargs.get(
        "generator"
    ):
        return NotImplementedError("not replayed")
    gpus = {tensor.device.index for tensor in op.operands if tensor.device.type == "cuda"}
    try:
        with torch.random.fork_rng(devices=gpus), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with torch.set_grad_enabled(backward or torch.is_grad_enabled()):
                args, kwargs = map_tensors(copy, (op.args, op.kwargs))
                output = op.function(*args, **kwargs)
            for each in tensors_in(output) if backward else ():
                if each.requires_grad:
                    each.backward(torch.ones_like(each), retain_graph=True)
    except Exception as error:
        return error
    return None


def _attempt(
    lineage: Lineage, op: Op, depth: int, source: Callable[[torch.Tensor], torch.Tensor], wide: bool
) -> torch.Tensor | None:
    def compute(op: Op, depth: int) -> Any:
        def argument(tensor: torch.Tensor) -> torch.Tensor:
            maker = _cheap_maker(lineage, tensor, op) if depth else None
            return compute(maker, depth - 1) if maker else source(tensor)

        args, kwargs = map_tensors(argument, (op.args, op.kwargs))
        if wide and op.name in CASTS:
            return args[0] if args[0].is_complex() else args[0].float()
        if wide and kwargs.get("dtype") in SIXTEEN_BIT:
            kwargs["dtype"] = torch.float32
        return op.function(*args, **kwargs)

    if not _is_pure(op):
        return None
    gpus = {tensor.device.index for tensor in op.inputs if tensor.device.type == "cuda"}
    try:
        with torch.random.fork_rng(devices=gpus), watchpoints.without_autocast():
            output = next(tensors_in(compute(op, depth)), None)
    except (RuntimeError, TypeError, ValueError, IndexError):  # it needed autocast, most likely
        return None
    return output if measurable(as_real(output)) else None


def _wide_copy(tensor: torch.Tensor) -> torch.Tensor:
    return widened(tensor.detach().clone())


def _cheap_maker(lineage: Lineage, tensor: torch.Tensor, user: Op) -> Op | None:
    maker = lineage.maker(tensor, user)
    return maker if maker and maker.name in _CHEAP and _is_pure(maker) else None


def _is_pure(op: Op) -> bool:
    has_effects = op.in_place or any(op.kwargs.get(k) is not None for k in ("generator", "out"))
    is_torchs = op.function is not None and watchpoints.is_torchs_own(op.function)
    return is_torchs and not has_effects and _is_readable(op)


def _is_readable(op: Op) -> bool:
    plain = (torch.Tensor, torch.nn.Parameter)
    return all(type(each) in plain and not is_freed(each) for each in op.operands)
