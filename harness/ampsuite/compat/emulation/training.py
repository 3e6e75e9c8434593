"""Autocast, the scaler, optimizers, loaders and process groups, as they are with a GPU."""

import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch

from ampsuite.compat import device_entry_points
from ampsuite.compat.emulation.patches import StandIns, script_is_asking
from ampsuite.compat.emulation.tensors import Function, is_gpu, mapped

# The arguments that name the GPU, and what stands for each on the CPU.
_ON_THE_CPU: dict[str, Callable[[Any], Any]] = {
    "device": mapped,
    "device_type": mapped,
    "device_id": lambda _: None,
    "device_ids": lambda _: None,
    "output_device": lambda _: None,
    "pin_memory": lambda _: False,
    "pin_memory_device": lambda _: "",
    "backend": lambda name: "gloo" if name is None or "nccl" in name else name,
}


def install(stand_ins: StandIns) -> None:
    _map_autocast(stand_ins)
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
        stand_ins.around(sharded, "__init__", to_the_cpu)
    for owner, name in takes_a_gpu:
        stand_ins.around(owner, name, _without_the_gpu(getattr(owner, name)))
    stand_ins.around(*device_entry_points.UNSCALES, _unscale)
    for point in device_entry_points.optimizer_devices():
        stand_ins.around(*point, lambda original, *a, **k: [*original(*a, **k), "cpu"])


def _without_the_gpu(function: Function, **others: Callable[[Any], Any]) -> Function:
    signature, on_the_cpu = inspect.signature(function), _ON_THE_CPU | others

    def call(original: Function, *args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        for name in on_the_cpu.keys() & bound.arguments.keys():
            bound.arguments[name] = on_the_cpu[name](bound.arguments[name])
        return original(*bound.args, **bound.kwargs)

    return call


def _map_autocast(stand_ins: StandIns) -> None:
    """CUDA's switch and dtype become the CPU's, whose default dtype is another."""
    set_enabled, set_dtype = torch.set_autocast_enabled, torch.set_autocast_dtype
    get_dtype, on_the_cpu = torch.get_autocast_dtype, torch.get_autocast_dtype("cpu")
    threads = threading.local()

    def start(original: Function, self: Any, *args: Any, **kwargs: Any) -> None:
        if not hasattr(threads, "has_cudas_default"):
            threads.has_cudas_default = True
            set_dtype("cpu", get_dtype("cuda"))
        kwargs.update(zip(("device_type", "dtype", "enabled", "cache_enabled"), args, strict=False))
        if is_gpu(kwargs.get("device_type")):
            kwargs["device_type"] = "cpu"
        elif kwargs.get("device_type") == "cpu" and script_is_asking():
            kwargs["dtype"] = kwargs.get("dtype") or on_the_cpu
        original(self, **kwargs)

    def enable(_: Function, *args: Any) -> None:
        set_enabled(mapped(args[0]) if args[1:] else "cpu", args[-1])

    stand_ins.callback(set_dtype, "cpu", on_the_cpu)
    set_dtype("cpu", get_dtype("cuda"))
    stand_ins.around(torch.autocast, "__init__", start)
    stand_ins.around(torch, "set_autocast_enabled", enable)
    stand_ins.around(torch, "is_autocast_enabled", _about_the_cpu)
    stand_ins.around(torch, "get_autocast_dtype", _about_the_cpu)
    stand_ins.around(torch, "set_autocast_dtype", _about_the_cpu)
    stand_ins.around(torch, "get_autocast_gpu_dtype", lambda _: get_dtype("cpu"))
    stand_ins.around(torch, "set_autocast_gpu_dtype", lambda _, dtype: set_dtype("cpu", dtype))


def _about_the_cpu(original: Function, device_type: str = "cuda", *args: Any) -> Any:
    return original(mapped(device_type), *args)


def _unscale(original: Function, gradients: list[torch.Tensor], *args: Any) -> None:
    if any(each.dtype == torch.bfloat16 for each in gradients):
        kernel = f"{device_entry_points.UNSCALES[1]}cuda"
        raise RuntimeError(f"\"{kernel}\" not implemented for 'BFloat16' (emulated)")
    original(gradients, *args)
