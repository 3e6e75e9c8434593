"""Puts a plan into effect: runs modules and single lines in fp32, inside an autocast region."""

import contextlib
import inspect
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from ampsuite.compat import fp32_modules, watchpoints
from ampsuite.compat.tensors import SIXTEEN_BIT, map_tensors, widened
from ampsuite.diagnose.audit.locations import CodeLine, ModuleStack, restore_later

_IN_PLACE = {"__setitem__", *(f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "pow"))}
# These read or keep the tensor that they are given, so a wider copy will not do.
_AS_GIVEN = {"__get__", "__set__", "backward", "register_hook", "retain_grad"}
_WEIGHTS_ADVICE = (
    "# Before the optimizer's first step. Then run the forward pass under torch.autocast."
)
_WIDEN_WHAT_TRAINS = """\
for layer in model.modules():
    if any(weight.requires_grad for weight in layer.parameters(recurse=False)):
        layer.float()"""


def apply_plan(
    model: nn.Module, names: Sequence[str], lines: Sequence[CodeLine], fp32_weights: bool
) -> contextlib.ExitStack:
    """Changes the model in place, and returns the means to undo that."""
    modules = dict(model.named_modules())
    if missing := [name for name in names if name not in modules]:
        raise ValueError(f"this {type(model).__name__} has no module named {missing[0]!r}")
    # Callbacks, since a generator would undo the plan as soon as the handle is dropped.
    with contextlib.ExitStack() as undo:
        for module in _modules_that_train(model) if fp32_weights else ():
            _widen(module, undo)
        for name in names:
            module = modules[name]
            _widen(module, undo)
            restore_later(module, "forward", undo)
            restore_later(module, watchpoints.REPLICATE, undo)
            fp32_modules.keep_in_fp32(module)
        if lines:
            stack = ModuleStack()
            stack.follow(model, undo)
            undo.enter_context(_LinesInFp32(lines, stack))
        return undo.pop_all()


def plain_torch(
    model: nn.Module, names: Sequence[str], lines: Sequence[CodeLine], fp32_weights: bool
) -> str:
    """What `apply_plan` does, as code that needs no ampsuite."""
    parts = []
    if names:
        parts.append(
            inspect.getsource(fp32_modules).partition("\n\n")[2].replace("\n\n\n", "\n\n").strip()
        )
    if fp32_weights:
        is_whole = _modules_that_train(model) == [model]
        parts.append(f"{_WEIGHTS_ADVICE}\n{'model.float()' if is_whole else _WIDEN_WHAT_TRAINS}")
    if names:
        rows = "".join(f"    {name!r},\n" for name in names)
        listed = f"[\n{rows}]" if len(rows) > 70 else repr(list(names))
        has_16_bits = any(
            each.dtype in SIXTEEN_BIT for each in (*model.parameters(), *model.buffers())
        )
        layer = "model.get_submodule(name)" + (".float()" if has_16_bits else "")
        parts.append(f"for name in {listed}:\n    keep_in_fp32({layer})")
    if lines:
        advice = "# Put these under torch.autocast(..., enabled=False), on .float() inputs:"
        parts.append("\n".join([advice, *dict.fromkeys(f"#   {each.quoted()}" for each in lines)]))
    return "\n\n".join(parts)


def _modules_that_train(model: nn.Module) -> list[nn.Module]:
    """A frozen backbone stays in 16 bits, where it loses nothing and saves memory."""
    if all(each.requires_grad for each in model.parameters()):
        return [model]
    return [
        module
        for module in model.modules()
        if any(each.requires_grad for each in module.parameters(recurse=False))
    ]


def _widen(module: nn.Module, undo: contextlib.ExitStack) -> None:
    for tensor in (*module.parameters(), *module.buffers()):
        if tensor.dtype in SIXTEEN_BIT:
            undo.callback(_convert, tensor, tensor.dtype)
            _convert(tensor, torch.float32)


def _convert(tensor: torch.Tensor, dtype: torch.dtype) -> None:
    tensor.data = tensor.data.to(dtype)
    if tensor.grad is not None:
        tensor.grad.data = tensor.grad.data.to(dtype)


class _LinesInFp32(watchpoints.FunctionMode):
    """Runs the torch calls of these lines on fp32 inputs, with autocast off."""

    def __init__(self, lines: Iterable[CodeLine], stack: ModuleStack) -> None:
        super().__init__()
        self._lines = set(lines)
        self._modules = {line.module for line in self._lines}
        self._stack = stack

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        writes = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
        if (
            writes
            or name in _AS_GIVEN
            or name.startswith("_set")
            or "autocast" in name
            or self._stack.module not in self._modules
            or self._stack.line() not in self._lines
        ):
            return func(*args, **kwargs)
        args, kwargs = map_tensors(widened, (args, kwargs))
        with watchpoints.without_autocast():
            return func(*args, **kwargs)
