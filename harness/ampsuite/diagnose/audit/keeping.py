"""Runs modules and single lines in fp32, inside an autocast region."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from ampsuite.compat import watchpoints
from ampsuite.compat.dispatch import map_nested
from ampsuite.compat.tensors import SIXTEEN_BIT
from ampsuite.diagnose.audit.places import Whereabouts, wrap
from ampsuite.diagnose.audit.results import CodeLine, Fp32Plan

_IN_PLACE = {"__setitem__", *(f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "pow"))}
# These read or keep the tensor that they are given, so a wider copy will not do.
_AS_GIVEN = {"__get__", "__set__", "backward", "register_hook", "retain_grad"}


def widened(value: Any) -> Any:
    return (
        value.float() if isinstance(value, torch.Tensor) and value.dtype in SIXTEEN_BIT else value
    )


def _in_fp32(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = map_nested(widened, (args, kwargs))
    with watchpoints.without_autocast():
        return forward(*args, **kwargs)


class _LinesInFp32(watchpoints.FunctionMode):
    def __init__(self, lines: Iterable[CodeLine], where: Whereabouts) -> None:
        super().__init__()
        self._lines = set(lines)
        self._modules = {line.module for line in self._lines}
        self._where = where

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        writes = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
        if (
            writes
            or name in _AS_GIVEN
            or name.startswith("_set")
            or "autocast" in name
            or self._where.module not in self._modules
            or self._where.line() not in self._lines
        ):
            return func(*args, **kwargs)
        return _in_fp32(func, *args, **kwargs)


def weights_in_16_bits(module: nn.Module) -> list[torch.Tensor]:
    return [each for each in (*module.parameters(), *module.buffers()) if each.dtype in SIXTEEN_BIT]


def _convert(tensor: torch.Tensor, dtype: torch.dtype) -> None:
    tensor.data = tensor.data.to(dtype)
    if tensor.grad is not None:
        tensor.grad.data = tensor.grad.data.to(dtype)


def apply_plan(model: nn.Module, plan: Fp32Plan) -> contextlib.ExitStack:
    modules = dict(model.named_modules())
    if missing := [name for name in plan.keep_in_fp32 if name not in modules]:
        raise ValueError(f"this {type(model).__name__} has no module named {missing[0]!r}")
    # Callbacks, since a generator would undo the plan as soon as the handle is dropped.
    with contextlib.ExitStack() as undo:
        for name in plan.keep_in_fp32:
            for tensor in weights_in_16_bits(modules[name]):
                undo.callback(_convert, tensor, tensor.dtype)
                _convert(tensor, torch.float32)
            wrap(modules[name], _in_fp32, undo)
        if plan.lines:
            where = Whereabouts()
            where.follow(model, undo)
            undo.enter_context(_LinesInFp32(plan.lines, where))
        return undo.pop_all()
