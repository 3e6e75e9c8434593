"""Tensors and modules that are sent to a GPU stay on the CPU, and say that they are on it."""

from collections.abc import Callable
from typing import Any

import torch

from ampsuite.compat import device_entry_points
from ampsuite.compat.emulation.patches import StandIns, script_is_asking
from ampsuite.compat.watchpoints import is_compiling, is_symbolic, never_compile, untraced

Function = Callable[..., Any]
_CPU = torch.device("cpu")
_CARD = torch.device("cuda", 0)
_ON_THE_HOST = "ampsuite_on_the_host"
_LEGACY_TYPES = ("BFloat16", "Bool", "Byte", "Char", "Double", "Float", "Half", "Int", "Long")


def is_gpu(device: Any) -> bool:
    if isinstance(device, str):
        return device.partition(":")[0] == "cuda"
    return type(device) is int or (isinstance(device, torch.device) and device.type == "cuda")


def mapped(device: Any) -> Any:
    if not is_gpu(device):
        return device
    return "cpu" if isinstance(device, str) else _CPU


def install(stand_ins: StandIns) -> None:
    for owner, name in device_entry_points.constructors():
        stand_ins.around(owner, name, _construct)
    for owner in (torch, torch.Tensor):
        for name in dir(owner):
            if name.endswith("_like") or name.startswith("new_"):
                stand_ins.around(owner, name, with_device_mapped)
    stand_ins.around(torch.Tensor, "to", _to)
    stand_ins.around(torch.Tensor, "cuda", _cuda)
    stand_ins.around(torch.Tensor, "cpu", _cpu)
    stand_ins.around(torch.Tensor, "type", _type)
    for name in ("pin_memory", "record_stream"):
        stand_ins.around(torch.Tensor, name, lambda _, tensor, *args, **kwargs: tensor)
    _claim(stand_ins, device=_CARD, is_cuda=True)
    stand_ins.around(*device_entry_points.PARSES_TO, _parse_to)
    stand_ins.around(*device_entry_points.SETS_DEFAULT_DEVICE, _second_mapped)
    stand_ins.around(torch.serialization, "default_restore_location", _second_mapped)
    stand_ins.put(torch, "Generator", _generator_class(torch.Generator))
    for name in _LEGACY_TYPES:
        stand_ins.put(torch.cuda, f"{name}Tensor", getattr(torch, f"{name}Tensor"))


def with_device_mapped(original: Function, *args: Any, **kwargs: Any) -> Any:
    if "device" in kwargs:
        kwargs["device"] = mapped(kwargs["device"])
    if "pin_memory" in kwargs:
        kwargs["pin_memory"] = False
    return original(*args, **kwargs)


def _second_mapped(original: Function, first: Any, device: Any) -> Any:
    return original(first, mapped(device))


def _construct(original: Function, *args: Any, **kwargs: Any) -> Any:
    made = with_device_mapped(original, *args, **kwargs)
    if is_compiling() or is_gpu(kwargs.get("device")) or device_entry_points.has_default_device():
        return made
    follows_its_source = args and isinstance(args[0], torch.Tensor)
    return made if follows_its_source else _marked_as_on_the_host(made, kwargs.get("device"))


def _marked_as_on_the_host(tensor: Any, asked_for: Any = None) -> Any:
    """torch is told "cpu" of every tensor, so its own asking for that device means nothing."""
    if (asked_for is None or script_is_asking()) and (storage := _storage(tensor)) is not None:
        setattr(storage, _ON_THE_HOST, True)
    return tensor


def _is_on_the_host(tensor: torch.Tensor) -> bool:
    """Known only of what was made there or sent there. An op's result counts as on the GPU."""
    return not is_compiling() and hasattr(_storage(tensor), _ON_THE_HOST)


def _storage(tensor: Any) -> Any:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or is_symbolic():
        return None
    with untraced():
        is_plain = tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested
        return tensor.untyped_storage() if is_plain else None


def _to(original: Function, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """A move makes a copy, as on a GPU: that is why `Parameter(...).cuda()` never trains."""
    target = args[0] if args else kwargs.get("device")
    args = (mapped(target), *args[1:]) if args else args
    result = with_device_mapped(original, tensor, *args, **kwargs)
    is_move = result is tensor and is_gpu(target) and _is_on_the_host(tensor)
    return result.clone() if is_move else result


def _cuda(_: Function, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    return tensor.to("cuda")


def _cpu(original: Function, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    result = original(tensor, *args, **kwargs)
    if is_compiling() or _is_on_the_host(tensor):
        return result
    return _marked_as_on_the_host(result.clone())


def _parse_to(original: Function, *args: Any, **kwargs: Any) -> Any:
    """`Module.to` would start CUDA here. It then hands the device to each tensor's `to`."""
    target = args[0] if args else kwargs.get("device")
    args = (mapped(target), *args[1:]) if args else args
    device, *rest = with_device_mapped(original, *args, **kwargs)
    return _CARD if is_gpu(target) else device, *rest


def _type(original: Function, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    names = (each.replace(".cuda.", ".") if isinstance(each, str) else each for each in args)
    return original(tensor, *names, **kwargs)


def _claim(stand_ins: StandIns, **answers: Any) -> None:
    def claiming(truth: Any, answer: Any) -> property:
        def get(tensor: torch.Tensor) -> Any:
            with untraced():
                is_claimed = script_is_asking() and tensor.is_cpu and not _is_on_the_host(tensor)
                return answer if is_claimed else truth.__get__(tensor)

        never_compile(get.__code__)
        return property(get)

    for name, answer in answers.items():
        stand_ins.put(torch.Tensor, name, claiming(getattr(torch.Tensor, name), answer))


def _generator_class(original: type) -> type:
    """Stands in for the class, whose instances stay torch's own."""

    def make(_: type, device: Any = "cpu") -> Any:
        return original(mapped(device))

    methods: dict[str, Function] = {
        "__call__": make,
        "__instancecheck__": lambda _, instance: isinstance(instance, original),
    }
    return type("Kind", (type(original),), methods)("Generator", (original,), {})
