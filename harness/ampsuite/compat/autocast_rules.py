"""Asks the wheel's own autocast kernels what they would do with a call, and replaces the CPU's.

Every build has CUDA's kernels, and they look only at a tensor's device and dtype. So they can be
shown stand-ins that hold no values, and stopped at the moment that they pass the call on.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils import _python_dispatch

from ampsuite.compat.api import autocast_state, set_autocast_state
from ampsuite.compat.tensors import map_tensors

LEAVE_ALONE = getattr(torch.library, "fallthrough_kernel", None)
_EXAMPLES = {"int": 1, "SymInt": 1, "float": 1.0, "number": 1, "bool": False, "str": "fro"}


class PassedOn(NamedTuple):
    """What autocast makes of a call. Each tensor is given by its dtype."""

    op: Any
    operands: tuple[torch.dtype, ...]
    result_dtype: torch.dtype | None  # the `dtype` argument, which autocast sets for `sum`


class _Stop(Exception):
    pass


class _StandIn(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, device: Any, dtype: torch.dtype) -> "_StandIn":
        return torch.Tensor._make_wrapper_subclass(cls, (1,), dtype=dtype, device=device)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.to.dtype:
            return cls(args[0].device, args[1])
        arguments = (*args, *(kwargs or {}).values())
        given = next((each for each in arguments if isinstance(each, torch.dtype)), None)
        raise _Stop(PassedOn(func, operand_dtypes(arguments), given))


def ruled_ops(device: str) -> dict[str, Any]:
    """The overloads that autocast has a rule for on this device, by the dispatcher's name."""
    names = torch._C._dispatch_get_registrations_for_dispatch_key(f"Autocast{device.upper()}")
    return {name: aten_op(name) for name in names if name.startswith("aten::")}


def aten_op(name: str) -> Any:
    function, _, overload = name.removeprefix("aten::").partition(".")
    return getattr(getattr(torch.ops.aten, function), overload or "default")


def operand_dtypes(arguments: Any) -> tuple[torch.dtype, ...]:
    found: list[torch.dtype] = []
    map_tensors(lambda tensor: found.append(tensor.dtype), arguments)
    return tuple(found)


def example_arguments(op: Any, tensor: Callable[[], torch.Tensor]) -> list[Any]:
    """Arguments of the right types, which no kernel could run."""

    def example(kind: Any) -> Any:
        if isinstance(kind, torch.OptionalType):
            return None
        if isinstance(kind, torch.ListType):
            return [example(kind.getElementType())]
        return tensor() if str(kind) == "Tensor" else _EXAMPLES[str(kind)]

    return [example(each.type) for each in op._schema.arguments if not each.has_default_value()]


def with_defaults(op: Any, args: Any) -> list[Any]:
    """The dispatcher leaves out trailing arguments that have their default value."""
    rest = [each for each in op._schema.arguments[len(args) :] if not each.kwarg_only]
    return [*args, *(each.default_value for each in rest)]


def ask(device: str, dtype: torch.dtype, op: Any, args: Any, kwargs: Any) -> PassedOn | str:
    """The call as autocast passes it on, or the message with which it refuses."""
    with _nothing_but_autocast(device, dtype):
        args, kwargs = map_tensors(lambda tensor: _StandIn(device, tensor.dtype), (args, kwargs))
        try:
            op(*args, **kwargs)
        except _Stop as stop:
            return stop.args[0]
        except RuntimeError as refusal:
            return str(refusal)
    raise AssertionError(f"{op} ran on tensors that have no values")


@contextlib.contextmanager
def _nothing_but_autocast(device: str, dtype: torch.dtype) -> Iterator[None]:
    """None of the caller's modes or transforms, and no autograd, which splits composite ops."""
    no_keys = torch._C.DispatchKeySet(torch._C.DispatchKey.Undefined)
    before = autocast_state(device)
    with (
        torch._C.DisableTorchFunction(),
        _python_dispatch._disable_current_modes(),
        torch._C._ForceDispatchKeyGuard(no_keys, no_keys),
        torch._C._AutoDispatchBelowAutograd(),
    ):
        set_autocast_state(device, True, dtype)
        try:
            yield
        finally:
            set_autocast_state(device, *before)


def below_cpu_autocast() -> Any:
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)
    return torch._C._ExcludeDispatchKeyGuard(keys)


@contextlib.contextmanager
def cpu_autocast_kernels(kernels: Mapping[str, Any]) -> Iterator[None]:
    library = torch.library.Library("aten", "IMPL")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that a kernel is being replaced
            for name, kernel in kernels.items():
                library.impl(name, kernel, "AutocastCPU")
        yield
    finally:
        library._destroy()


@contextlib.contextmanager
def without_onednn() -> Iterator[None]:
    before = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_mkldnn_enabled(before)
