"""Reads numbers from a device without making the host wait for it."""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from ampsuite.compat.watchpoints import is_capturing

_MOST_PENDING = 512


class Readback:
    """Hands values to callbacks in the order asked: at once from the CPU, later from a GPU.

    A GPU's values are copied to pinned memory behind the work that is already queued, and
    picked up once an event says that they have arrived.
    """

    def __init__(self, guarded: Callable[..., None]) -> None:
        self.eager = False  # on suspicion, a wait is worth the better evidence
        self.late = False  # whether the running callback's values are from a while ago
        self._guarded = guarded
        self._pending: deque[tuple[Any, torch.Tensor | None, Callable[..., None]]] = deque()

    def is_free(self, tensor: torch.Tensor, may_wait: bool = False) -> bool:
        """Whether the tensor's values may be looked at right now."""
        return not on_gpu(tensor) or ((self.eager or may_wait) and not capturing(tensor))

    def read(self, tensor: torch.Tensor, callback: Callable[[Any], None]) -> None:
        """Calls back with `tensor.tolist()`, as the tensor is now."""
        if self.is_free(tensor):
            values = tensor.tolist()
            self.poll(wait=self.eager)
            self.then(lambda: callback(values))
        elif not capturing(tensor):
            self._pending.append((*start_copy(tensor), callback))
            if len(self._pending) > _MOST_PENDING:
                self._pending.popleft()

    def then(self, callback: Callable[[], None]) -> None:
        """Calls back once everything asked for so far has arrived."""
        if self._pending:
            self._pending.append((None, None, callback))
        else:
            self._guarded(callback)

    def take_pending(self) -> object:
        """Gives up the reads that are under way, without touching or freeing them."""
        pending, self._pending = self._pending, deque()
        return pending

    def poll(self, wait: bool = False) -> None:
        if self.late or not self._pending or capturing(None):
            return
        self.late = True
        try:
            while self._pending:
                event, host, callback = self._pending[0]
                if event is not None and wait:
                    event.synchronize()
                elif event is not None and not event.query():
                    return
                self._pending.popleft()
                self._guarded(callback, *(() if host is None else (host.tolist(),)))
        finally:
            self.late = False


def on_gpu(tensor: torch.Tensor) -> bool:
    return tensor.device.type != "cpu"


def capturing(tensor: torch.Tensor | None) -> bool:
    """Whether nothing can be read: inside a CUDA graph's capture, or on another kind of device."""
    if tensor is not None and tensor.device.type != "cuda":
        return on_gpu(tensor)
    return is_capturing()


def start_copy(tensor: torch.Tensor) -> tuple[Any, torch.Tensor]:
    host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    host.copy_(tensor.detach(), non_blocking=True)
    event = torch.cuda.Event()
    event.record(torch.cuda.current_stream(tensor.device))
    return event, host
