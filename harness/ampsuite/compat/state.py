"""Puts back the process-wide torch state that one form could leave for the next."""

import contextlib
import os
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ampsuite.compat.api import autocast_state, set_autocast_state

_CUDNN = torch.backends.cudnn
_SWITCHES: tuple[tuple[Callable[[], Any], Callable[[Any], Any]], ...] = (
    (lambda: _CUDNN.deterministic, lambda value: setattr(_CUDNN, "deterministic", value)),
    (lambda: _CUDNN.benchmark, lambda value: setattr(_CUDNN, "benchmark", value)),
    (lambda: _CUDNN.enabled, lambda value: setattr(_CUDNN, "enabled", value)),
    (torch.is_grad_enabled, torch.set_grad_enabled),
    (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_num_threads, torch.set_num_threads),
    (torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled),
    (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
    (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
)


@contextlib.contextmanager
def switches_restored() -> Iterator[None]:
    switches = [read() for read, _ in _SWITCHES]
    autocast = {device: autocast_state(device) for device in ("cpu", "cuda")}
    try:
        yield
    finally:
        for (read, write), value in zip(_SWITCHES, switches, strict=True):
            if read() != value:
                write(value)
        for device, state in autocast.items():
            set_autocast_state(device, *state)
        _close_autocast_regions()


@contextlib.contextmanager
def isolated(seed: int = 0) -> Iterator[None]:
    """Starts from a seed, and restores torch's switches and the environment variables."""
    had_group, variables = _has_process_group(), dict(os.environ)
    random.seed(seed)
    torch.manual_seed(seed)
    try:
        with switches_restored():
            yield
    finally:
        if _has_process_group() and not had_group:
            torch.distributed.destroy_process_group()
        if os.environ != variables:
            os.environ.clear()
            os.environ.update(variables)


def _has_process_group() -> bool:
    return bool(torch.distributed.is_available() and torch.distributed.is_initialized())


def _close_autocast_regions() -> None:
    depth = torch.autocast_increment_nesting()
    while depth > 0:
        depth = torch.autocast_decrement_nesting()
    torch.clear_autocast_cache()


def forget_compiled_code() -> None:
    if "torch._dynamo" in sys.modules:
        torch._dynamo.reset()
