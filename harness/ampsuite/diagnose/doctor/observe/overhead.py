"""Keeps the doctor cheap: how much to trace, when to measure, and how to read a GPU's values."""

import time
from collections import Counter, deque
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from ampsuite.compat.watchpoints import is_capturing

# What watching one call costs, in seconds, rounded up from benchmarks/doctor_overhead.py.
_OP_COST = 6e-6
_OP_COST_IN_A_LONG_STEP = 30e-6  # inferred: long kernels leave the processor's caches cold
_MODULE_COST = 5e-6
_BYTE_COST = 2.5e-4 / 2**20  # host memory that is kept is not reused, and must be paged in anew
_SHARE = 0.02  # of a step's time
_SHORT_STEP = 0.045  # seconds
_ALLOWANCE = 0.005  # seconds that a short step may lose, in place of its share
_STEPS_OF_SUSPICION = 4
_MOST_SUSPICIONS = 16
_FIRST_RETRACE = 16  # a run too costly to trace is traced again at this step, and at each doubling
_GROWTH = 1.1  # an input or a result that is this much larger than any before is worth a check

_MOST_LINES = 4096
_MOST_PENDING = 512


class Clocks(NamedTuple):
    wall: float
    process: float
    thread: float

    @classmethod
    def now(cls) -> "Clocks":
        return cls(time.perf_counter(), time.process_time(), time.thread_time())


class Budget:
    """Decides, step by step, whether to record every op, every module call, or neither."""

    def __init__(self) -> None:
        self.traces_ops = True
        self.traces_modules = True
        self.op_calls = 0
        self.module_calls = 0
        self._overruns = 0
        self._longest_input = 0
        self._suspicious_for = 0
        self._suspicions: dict[str, int] = {}
        self._since = time.thread_time()
        self._on_other_threads = 0.0

    @property
    def suspicious(self) -> bool:
        return self._suspicious_for > 0

    def suspect(self, reason: str, times: int = _MOST_SUSPICIONS) -> None:
        """Watches everything for a few steps. Each reason can ask for this only so many times."""
        count = self._suspicions.get(reason, 0)
        if count < times and self._suspicious_for < _STEPS_OF_SUSPICION - 1:
            self._suspicions[reason] = count + 1
            self._suspicious_for = _STEPS_OF_SUSPICION
            self.traces_ops = self.traces_modules = True

    def forget_suspicions(self, reason: str) -> None:
        self._suspicions.pop(reason, None)

    def saw_input(self, length: int) -> None:
        """Positions start to round only once sequences are long, so a longer one is traced."""
        if length > _GROWTH * self._longest_input:
            self._longest_input, self.traces_ops = length, True

    def backward_ran(self, since: Clocks) -> None:
        """CUDA's backward pass runs on a thread of autograd's, while the caller's sleeps."""
        wall, process, own = (now - then for now, then in zip(Clocks.now(), since, strict=True))
        # Threads that work side by side do not make a step longer.
        self._on_other_threads += max(min(wall, process) - own, 0.0)

    def next_step(self, number: int, host_bytes: int) -> None:
        # CPU time, since by the wall clock a busy machine would make every step look long.
        now = time.thread_time()
        took = now - self._since + self._on_other_threads
        self._since, self._on_other_threads = now, 0.0
        self._suspicious_for = max(self._suspicious_for - 1, 0)
        if number > 1 and not self.suspicious:
            allowed = _ALLOWANCE if took < _SHORT_STEP else _SHARE * took
            allowed -= host_bytes * _BYTE_COST
            ops = self.op_calls * (_OP_COST if took < _SHORT_STEP else _OP_COST_IN_A_LONG_STEP)
            # One costly stretch may be a validation; only a run of them is the training itself.
            self._overruns = self._overruns + 1 if ops > allowed else 0
            if self._overruns >= 2 or not self.traces_ops:
                self.traces_ops = False
                self.traces_modules &= self.module_calls * _MODULE_COST <= allowed
        self.traces_ops |= number >= _FIRST_RETRACE and number.bit_count() == 1
        self.op_calls = self.module_calls = 0


class _NextSample(NamedTuple):
    next_visit: int = 0
    next_step: int = 0
    size: int = 0


class Sampler:
    """Picks the visits to a line at which to measure it. A fault can begin at any of them.

    The gaps widen from 1 to 64 visits, but never exceed 8 steps, and a tensor that is larger than
    any before is always measured.
    """

    def __init__(self) -> None:
        self._counts: Counter[Hashable] = Counter()
        self._due: dict[Hashable, _NextSample] = {}

    def is_due(self, key: Hashable, step: int, size: int) -> bool:
        if len(self._counts) >= _MOST_LINES and key not in self._counts:
            return False
        count = self._counts[key] = self._counts[key] + 1
        due = self._due.get(key) or _NextSample()
        if count < due.next_visit and step < due.next_step and size <= _GROWTH * due.size:
            return False
        self._due[key] = _NextSample(count + min(count // 4 + 1, 64), step + 8, max(size, due.size))
        return True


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
