"""What `torch.cuda` answers, and what it refuses by name."""

import contextlib
import os
import sys
import time
import types
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from ampsuite.common.gpus import EMULATED_GPU
from ampsuite.compat import device_entry_points
from ampsuite.compat.emulation.patches import StandIns, script_is_asking
from ampsuite.errors import NotEmulatedError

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


def install(stand_ins: StandIns) -> None:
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
        "memory_summary": "emulated: no card's memory is in use",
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
            stand_ins.put(module, function, replacement)
    for module in (torch.cuda, accelerator):
        for function, answer in told_to_the_script.items():
            stand_ins.around(module, function, _for_the_script(answer))
    for function in _GRAPHS:
        stand_ins.put(torch.cuda, function, _refuse_graphs)
    stand_ins.put(torch.cuda.CUDAGraph, "__new__", _refuse_graphs)
    for point in device_entry_points.START_CUDA:
        stand_ins.put(*point, _refuse_the_caller)


def _always(answer: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: answer


def _for_the_script(answer: Any) -> Callable[..., Any]:
    return lambda original: answer if script_is_asking() else original()


def _refuse_graphs(*args: Any, **kwargs: Any) -> NoReturn:
    raise NotEmulatedError("A CUDA graph")


def _refuse_the_caller() -> NoReturn:
    """Whatever no stand-in has answered ends here, where torch would start the driver."""
    frame = sys._getframe(1)
    while frame.f_back and str(frame.f_back.f_globals.get("__name__")).startswith("torch."):
        frame = frame.f_back
    module = str(frame.f_globals.get("__name__"))
    if module.startswith("torch."):
        raise NotEmulatedError(f"{module}.{frame.f_code.co_name}")
    raise NotEmulatedError(f"The call at {frame.f_code.co_filename}:{frame.f_lineno}")
