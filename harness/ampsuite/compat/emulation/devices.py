"""Patches torch so that a script sees a GPU, while every tensor stays on the CPU."""

import contextlib
import inspect
import os
import sys
import threading
import time
import types
from collections.abc import Callable, Iterator
from typing import Any, NoReturn
from unittest import mock

import torch

from ampsuite.common.gpus import EMULATED_GPU
from ampsuite.compat import device_entry_points, patching
from ampsuite.compat.watchpoints import is_compiling, is_symbolic, never_compile, untraced
from ampsuite.errors import NotEmulatedError

Function = Callable[..., Any]
_CPU = torch.device("cpu")
_GPU = torch.device("cuda", 0)
_ON_THE_HOST = "ampsuite_on_the_host"
_LEGACY_TYPES = ("BFloat16", "Bool", "Byte", "Char", "Double", "Float", "Half", "Int", "Long")
_CASES = ("ampsuite.case.", "ampsuite.cases.", "ampsuite.models.")
# A library that sees a GPU fetches kernels for it, which fails offline and could not run here.
# These switch that off in transformers, and in every other user of Hugging Face's `kernels`.
_NO_GPU_KERNELS = {"USE_HUB_KERNELS": "NO", "DISABLE_KERNEL_MAPPING": "1"}


class Patches(patching.Patches):
    """Patches that TorchScript can compile a call to, as it can to the originals."""

    def wrap(self, owner: Any, name: str, wrapper: Function) -> Any:
        if patched := super().wrap(owner, name, wrapper):
            device_entry_points.let_scripts_call(patched, patched.__wrapped__)
        return patched


@contextlib.contextmanager
def pretend_there_is_a_gpu() -> Iterator[None]:
    device_entry_points.show_the_compiler_the_originals()
    with Patches() as patches, mock.patch.dict(os.environ, _NO_GPU_KERNELS):
        _patch_tensors(patches)
        _patch_torch_cuda(patches)
        _patch_training(patches)
        yield


def _script_is_asking() -> bool:
    """torch and ampsuite have to know that there is no GPU. All other code is told of one."""
    if torch.compiler.is_dynamo_compiling():
        return True
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__") in (__name__, patching.__name__):
        frame = frame.f_back
    module = str(frame.f_globals.get("__name__"))
    return module.partition(".")[0] not in ("torch", "ampsuite") or module.startswith(_CASES)


# Tensors and modules that are sent to a GPU stay on the CPU, and say that they are on the GPU.


def _is_gpu(device: Any) -> bool:
    if isinstance(device, str):
        return device.partition(":")[0] == "cuda"
    return type(device) is int or (isinstance(device, torch.device) and device.type == "cuda")


def _mapped(device: Any) -> Any:
    """The CPU in place of a GPU, spelled the same way. Anything else is left as it is."""
    if not _is_gpu(device):
        return device
    return "cpu" if isinstance(device, str) else _CPU


def _patch_tensors(patches: Patches) -> None:
    for owner, name in device_entry_points.constructors():
        patches.wrap(owner, name, _construct)
    for owner in (torch, torch.Tensor):
        for name in dir(owner):
            if name.endswith("_like") or name.startswith("new_"):
                patches.wrap(owner, name, _with_device_mapped)
    patches.wrap(torch.Tensor, "to", _to)
    patches.wrap(torch.Tensor, "cuda", _cuda)
    patches.wrap(torch.Tensor, "cpu", _cpu)
    patches.wrap(torch.Tensor, "type", _type)
    for name in ("pin_memory", "record_stream"):
        patches.wrap(torch.Tensor, name, lambda _, tensor, *args, **kwargs: tensor)
    _claim(patches, device=_GPU, is_cuda=True)
    patches.wrap(*device_entry_points.PARSES_TO, _parse_to)
    patches.wrap(*device_entry_points.SETS_DEFAULT_DEVICE, _second_mapped)
    patches.wrap(torch.serialization, "default_restore_location", _second_mapped)
    patches.replace(torch, "Generator", _generator_class(torch.Generator))
    for name in _LEGACY_TYPES:
        patches.replace(torch.cuda, f"{name}Tensor", getattr(torch, f"{name}Tensor"))


def _with_device_mapped(original: Function, *args: Any, **kwargs: Any) -> Any:
    if "device" in kwargs:
        kwargs["device"] = _mapped(kwargs["device"])
    if "pin_memory" in kwargs:
        kwargs["pin_memory"] = False
    return original(*args, **kwargs)


def _second_mapped(original: Function, first: Any, device: Any) -> Any:
    return original(first, _mapped(device))


def _construct(original: Function, *args: Any, **kwargs: Any) -> Any:
    made = _with_device_mapped(original, *args, **kwargs)
    if is_compiling() or _is_gpu(kwargs.get("device")) or device_entry_points.has_default_device():
        return made
    follows_its_source = args and isinstance(args[0], torch.Tensor)
    return made if follows_its_source else _marked_as_on_the_host(made, kwargs.get("device"))


def _marked_as_on_the_host(tensor: Any, asked_for: Any = None) -> Any:
    """torch is told "cpu" of every tensor, so its own asking for that device means nothing."""
    if (asked_for is None or _script_is_asking()) and (storage := _storage(tensor)) is not None:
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
    args = (_mapped(target), *args[1:]) if args else args
    result = _with_device_mapped(original, tensor, *args, **kwargs)
    is_move = result is tensor and _is_gpu(target) and _is_on_the_host(tensor)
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
    args = (_mapped(target), *args[1:]) if args else args
    device, *rest = _with_device_mapped(original, *args, **kwargs)
    return _GPU if _is_gpu(target) else device, *rest


def _type(original: Function, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    names = (each.replace(".cuda.", ".") if isinstance(each, str) else each for each in args)
    return original(tensor, *names, **kwargs)


def _claim(patches: Patches, **answers: Any) -> None:
    """Gives the script these answers for a tensor's attributes. torch still sees the true ones."""

    def claiming(truth: Any, answer: Any) -> property:
        def get(tensor: torch.Tensor) -> Any:
            with untraced():
                is_claimed = _script_is_asking() and tensor.is_cpu and not _is_on_the_host(tensor)
                return answer if is_claimed else truth.__get__(tensor)

        never_compile(get.__code__)
        return property(get)

    for name, answer in answers.items():
        patches.replace(torch.Tensor, name, claiming(getattr(torch.Tensor, name), answer))


def _generator_class(original: type) -> type:
    """Stands in for the class, whose instances stay torch's own."""

    def make(_: type, device: Any = "cpu") -> Any:
        return original(_mapped(device))

    methods: dict[str, Function] = {
        "__call__": make,
        "__instancecheck__": lambda _, instance: isinstance(instance, original),
    }
    return type("Kind", (type(original),), methods)("Generator", (original,), {})


# What `torch.cuda` answers, and what it refuses by name.

_NOTHING_TO_DO = (
    *("init", "set_device", "set_device_index", "synchronize", "empty_cache", "ipc_collect"),
    *("reset_peak_memory_stats", "reset_max_memory_allocated", "reset_max_memory_cached"),
    *("reset_accumulated_memory_stats", "set_per_process_memory_fraction"),
)
_MEMORY_IN_USE = (
    *("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"),
    *("memory_cached", "max_memory_cached"),
)
_GRAPHS = ("graph", "graph_pool_handle", "make_graphed_callables")
_MEMORY = 16 * 2**30  # only so that a script which sizes its batch by it can go on


class _Event:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.at = 0.0

    def record(self, stream: Any = None) -> None:
        self.at = time.perf_counter()

    def elapsed_time(self, later: "_Event") -> float:
        return 1000 * (later.at - self.at)

    def query(self) -> bool:
        return True

    def synchronize(self, stream: Any = None) -> None:
        """The CPU's work is done when its call returns."""

    wait = synchronize


class _Stream(contextlib.nullcontext):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(self)

    def record_event(self, event: _Event | None = None) -> _Event:
        event = event or _Event()
        event.record()
        return event

    query = _Event.query
    synchronize = wait_stream = wait_event = _Event.synchronize


def _patch_torch_cuda(patches: Patches) -> None:
    name, (major, minor) = EMULATED_GPU.name, EMULATED_GPU.capability
    properties = types.SimpleNamespace(
        name=name, major=major, minor=minor, total_memory=_MEMORY, multi_processor_count=1
    )
    told_to_the_script = {
        "is_available": True,
        "is_initialized": True,
        "device_count": int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
    }
    answers = {
        **dict.fromkeys(_NOTHING_TO_DO),
        **dict.fromkeys(_MEMORY_IN_USE, 0),
        **dict.fromkeys(("current_device", "current_device_index"), 0),
        "get_device_name": name,
        "get_device_capability": (major, minor),
        "get_device_properties": properties,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "mem_get_info": (_MEMORY, _MEMORY),
        "memory_summary": "emulated: no GPU's memory is in use",
        **dict.fromkeys(("device", "stream", "current_stream", "default_stream"), _Stream()),
    }
    replacements = {
        **{function: _always(answer) for function, answer in answers.items()},
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "get_rng_state_all": lambda: [torch.get_rng_state()],
        "set_rng_state": lambda state, device=None: torch.set_rng_state(state),
        "set_rng_state_all": lambda states: torch.set_rng_state(states[0]),
        "Event": _Event,
        "Stream": _Stream,
    }
    accelerator = getattr(torch, "accelerator", None)
    for module in (torch.cuda, torch.cuda.random, torch.cuda.memory, accelerator):
        for function, replacement in replacements.items():
            patches.replace(module, function, replacement)
    for module in (torch.cuda, accelerator):
        for function, answer in told_to_the_script.items():
            patches.wrap(module, function, _for_the_script(answer))
    for function in _GRAPHS:
        patches.replace(torch.cuda, function, _refuse_graphs)
    patches.replace(torch.cuda.CUDAGraph, "__new__", _refuse_graphs)
    for point in device_entry_points.START_CUDA:
        patches.replace(*point, _refuse_the_caller)


def _always(answer: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: answer


def _for_the_script(answer: Any) -> Callable[..., Any]:
    return lambda original: answer if _script_is_asking() else original()


def _refuse_graphs(*args: Any, **kwargs: Any) -> NoReturn:
    raise NotEmulatedError("A CUDA graph")


def _refuse_the_caller() -> NoReturn:
    """Whatever no patch has answered ends here, where torch would start the driver."""
    frame = sys._getframe(1)
    while frame.f_back and str(frame.f_back.f_globals.get("__name__")).startswith("torch."):
        frame = frame.f_back
    module = str(frame.f_globals.get("__name__"))
    if module.startswith("torch."):
        raise NotEmulatedError(f"{module}.{frame.f_code.co_name}")
    raise NotEmulatedError(f"The call at {frame.f_code.co_filename}:{frame.f_lineno}")


# Autocast, the scaler, optimizers, loaders and process groups, as they are with a GPU.

# The arguments that name the GPU, and what stands for each on the CPU.
_ON_THE_CPU: dict[str, Callable[[Any], Any]] = {
    "device": _mapped,
    "device_type": _mapped,
    "device_id": lambda _: None,
    "device_ids": lambda _: None,
    "output_device": lambda _: None,
    "pin_memory": lambda _: False,
    "pin_memory_device": lambda _: "",
    "backend": lambda name: "gloo" if name is None or "nccl" in name else name,
}


def _patch_training(patches: Patches) -> None:
    _map_autocast(patches)
    takes_a_gpu = [
        (torch.amp.GradScaler, "__init__"),
        (torch.utils.data.DataLoader, "__init__"),
        (torch.nn.DataParallel, "__init__"),
        device_entry_points.CASTS_CUSTOM_INPUTS,
    ]
    if torch.distributed.is_available():
        from torch.distributed import device_mesh, fsdp

        takes_a_gpu += [
            (torch.nn.parallel.DistributedDataParallel, "__init__"),
            *((torch.distributed, name) for name in ("init_process_group", "new_group", "barrier")),
            (device_mesh.DeviceMesh, "__init__"),
        ]
        sharded = fsdp.FullyShardedDataParallel
        to_the_cpu = _without_the_gpu(sharded.__init__, device_id=lambda _: torch.device("cpu"))
        patches.wrap(sharded, "__init__", to_the_cpu)
    for owner, name in takes_a_gpu:
        patches.wrap(owner, name, _without_the_gpu(getattr(owner, name)))
    patches.wrap(*device_entry_points.UNSCALES, _unscale)
    for point in device_entry_points.optimizer_devices():
        patches.wrap(*point, lambda original, *a, **k: [*original(*a, **k), "cpu"])


def _without_the_gpu(function: Function, **others: Callable[[Any], Any]) -> Function:
    signature, on_the_cpu = inspect.signature(function), _ON_THE_CPU | others

    def call(original: Function, *args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        for name in on_the_cpu.keys() & bound.arguments.keys():
            bound.arguments[name] = on_the_cpu[name](bound.arguments[name])
        return original(*bound.args, **bound.kwargs)

    return call


def _map_autocast(patches: Patches) -> None:
    """CUDA's switch and dtype become the CPU's, whose default dtype is another."""
    set_enabled, set_dtype = torch.set_autocast_enabled, torch.set_autocast_dtype
    get_dtype, on_the_cpu = torch.get_autocast_dtype, torch.get_autocast_dtype("cpu")
    threads = threading.local()

    def start(original: Function, self: Any, *args: Any, **kwargs: Any) -> None:
        if not hasattr(threads, "has_cudas_default"):
            threads.has_cudas_default = True
            set_dtype("cpu", get_dtype("cuda"))
        kwargs.update(zip(("device_type", "dtype", "enabled", "cache_enabled"), args, strict=False))
        if _is_gpu(kwargs.get("device_type")):
            kwargs["device_type"] = "cpu"
        elif kwargs.get("device_type") == "cpu" and _script_is_asking():
            kwargs["dtype"] = kwargs.get("dtype") or on_the_cpu
        original(self, **kwargs)

    def enable(_: Function, *args: Any) -> None:
        set_enabled(_mapped(args[0]) if args[1:] else "cpu", args[-1])

    patches.callback(set_dtype, "cpu", on_the_cpu)
    set_dtype("cpu", get_dtype("cuda"))
    patches.wrap(torch.autocast, "__init__", start)
    patches.wrap(torch, "set_autocast_enabled", enable)
    patches.wrap(torch, "is_autocast_enabled", _about_the_cpu)
    patches.wrap(torch, "get_autocast_dtype", _about_the_cpu)
    patches.wrap(torch, "set_autocast_dtype", _about_the_cpu)
    patches.wrap(torch, "get_autocast_gpu_dtype", lambda _: get_dtype("cpu"))
    patches.wrap(torch, "set_autocast_gpu_dtype", lambda _, dtype: set_dtype("cpu", dtype))


def _about_the_cpu(original: Function, device_type: str = "cuda", *args: Any) -> Any:
    return original(_mapped(device_type), *args)


def _unscale(original: Function, gradients: list[torch.Tensor], *args: Any) -> None:
    if any(each.dtype == torch.bfloat16 for each in gradients):
        kernel = f"{device_entry_points.UNSCALES[1]}cuda"
        raise RuntimeError(f"\"{kernel}\" not implemented for 'BFloat16' (emulated)")
    original(gradients, *args)
