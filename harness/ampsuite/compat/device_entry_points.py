"""The private names at which torch asks for a GPU, or takes a device."""

import importlib
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.jit._builtins
import torch.utils._device

from ampsuite.compat.watchpoints import function_modes

Point = tuple[Any, str]  # an attribute, and what has it

START_CUDA: list[Point] = [(torch.cuda, "_lazy_init"), (torch._C, "_cuda_init")]
PARSES_TO: Point = (torch._C._nn, "_parse_to")
SETS_DEFAULT_DEVICE: Point = (torch.utils._device.DeviceContext, "__init__")
CASTS_CUSTOM_INPUTS: Point = (torch.amp.autocast_mode, "_cast")
UNSCALES: Point = (torch, "_amp_foreach_non_finite_check_and_unscale_")


def optimizer_devices() -> list[Point]:
    """Each gives the devices on which optimizers default to `foreach`, or may be `capturable`."""
    modules = [module for name, module in sys.modules.items() if name.startswith("torch.optim.")]
    names = ("_get_foreach_kernels_supported_devices", "_get_capturable_supported_devices")
    return [(module, name) for module in modules for name in names if hasattr(module, name)]


def constructors() -> list[Point]:
    """The functions that make a tensor on the default device."""
    known = torch.utils._device._device_constructors()
    homes = (torch, torch.fft, torch.nested)
    return [(home, name) for home in homes for name, x in vars(home).items() if _is_in(x, known)]


def _is_in(function: Any, functions: set[Any]) -> bool:
    return callable(function) and type(function).__hash__ is not None and function in functions


def has_default_device() -> bool:
    return any(isinstance(mode, torch.utils._device.DeviceContext) for mode in function_modes())


def show_the_compiler_the_originals() -> None:
    """It notes torch's functions and classes once, and must not take stand-ins for them."""
    importlib.import_module("torch._dynamo.trace_rules").get_torch_obj_rule_map()
    variables = importlib.import_module("torch._dynamo.variables.torch")
    variables.TorchInGraphFunctionVariable._get_handlers()


def let_scripts_call(stand_in: Callable[..., Any], original: Callable[..., Any]) -> None:
    """TorchScript knows its built-in functions by identity."""
    if op := torch.jit._builtins._find_builtin(original):
        torch.jit._builtins._register_builtin(stand_in, op)
