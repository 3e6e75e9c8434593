"""The current iteration's ops and module calls, kept so that a fault can be traced afterwards.

Keeping references costs no arithmetic and no wait, and lets a fault that happens only once be
examined without running any of the user's code again. An iteration that does not fit loses its
oldest ops, but for those that are evidence; each loss leaves a `Gap`.
"""

import weakref
from collections import deque

import torch

from ampsuite.compat.tensors import tensors_in
from ampsuite.diagnose.doctor.observe.evidence import CONTEXT_OPS, Evidence
from ampsuite.diagnose.doctor.observe.lineage import Gap, Lineage, Op, Returned, gap_of
from ampsuite.diagnose.doctor.observe.readback import Readback

MOST_BYTES = 64 * 2**20
_MOST_OPS = 4096
_MOST_CALLS = 4
_EARLY_STEPS = 4  # most faults show at once, so these are worth a wait for the GPU
_ROOM_TO_EXAMINE = 2**30  # bytes that may be held beyond MOST_BYTES, to give evidence its context


class Trail:
    def __init__(self, readback: Readback) -> None:
        self.ops: deque[Op] = deque()  # the latest ones, with none missing between them
        self.returned: Returned = {}
        self.added = 0  # ops so far, kept or not
        self._readback = readback
        self._evidence = Evidence(self._may_read)
        self._older: list[Op] = []  # evidence that has left `ops`
        self._gaps: dict[int, Gap] = {}
        self._calls: deque[Op] = deque(maxlen=_MOST_CALLS)
        self._lost_unread = False
        self._bytes = 0
        self._iteration = self._oldest_iteration = 0

    def lineage(self) -> Lineage:
        ops = [*self._older, *self.ops]
        return Lineage(ops, self._gaps, [*self._calls], self.returned, self._lost_unread)

    def add_call(self, call: Op) -> None:
        """A model's inputs outlast its ops: they tell bad data from an overflow."""
        call.iteration = self._iteration
        self._calls.append(call)

    def add(self, op: Op) -> None:
        output = op.output
        if not isinstance(output, torch.Tensor):
            output = next(tensors_in(output), None)
        if output is not None and not op.in_place:
            op.size = output.numel() * output.element_size()
        op.iteration = self._iteration
        self.ops.append(op)
        self.added += 1
        self._bytes += op.size
        if self._bytes > MOST_BYTES or len(self.ops) > _MOST_OPS:
            self._make_room()

    def host_bytes(self) -> int:
        """What is kept, if it is on the CPU. A GPU's allocator reuses memory at no cost."""
        last = next(tensors_in(self.ops[-1].output), None) if self.ops else None
        return min(self._bytes, MOST_BYTES) if last is None or last.device.type == "cpu" else 0

    def mark_iteration_end(self) -> None:
        self._iteration += 1
        self._evidence = Evidence(self._may_read)

    def drop_finished_iteration(self) -> None:
        now = self._iteration
        if self._oldest_iteration == now:
            return
        self._oldest_iteration, self._gaps, self._lost_unread = now, {}, False
        self._older = [op for op in self._older if op.iteration == now]
        self._calls = deque((op for op in self._calls if op.iteration == now), _MOST_CALLS)
        while self.ops and self.ops[0].iteration < now:
            self._bytes -= self.ops.popleft().size

    def clear(self) -> None:
        self.mark_iteration_end()
        self.drop_finished_iteration()

    def _may_read(self, tensor: torch.Tensor) -> bool:
        return self._readback.is_free(tensor, may_wait=self._iteration < _EARLY_STEPS)

    def _make_room(self) -> None:
        window = list(self.ops)
        largest = next(tensors_in(max(window, key=lambda op: op.size).output), None)
        is_readable = largest is None or self._may_read(largest)
        room = _room(largest) if is_readable else 0
        if len(window) < 2 * CONTEXT_OPS and self._bytes <= room:
            return
        if is_readable:
            current = [op for op in window if op.iteration == self._iteration]
            self._evidence.mark(self.lineage(), current, room, thorough=self._readback.eager)
        self._lost_unread |= not is_readable
        self._gaps = {key: gap for key, gap in self._gaps.items() if gap.tensor() is not None}
        # Down to half, so that the next look is many ops away. Checks are yet to see the newest.
        while len(self.ops) > 1 and (self._bytes > MOST_BYTES / 2 or len(self.ops) > _MOST_OPS / 2):
            if len(self.ops) <= CONTEXT_OPS and self._bytes <= room / 2:
                break
            self._drop_oldest()

    def _drop_oldest(self) -> None:
        op = self.ops.popleft()
        self._bytes -= op.size
        forward, evidence = op.forward, frozenset([op] if op.is_evidence else [])
        if op.is_evidence:
            self._older.append(op)
        for operand in op.operands if self._older or forward is None else ():
            if gap := gap_of(self._gaps, operand):
                forward, evidence = forward or gap.forward, evidence | gap.evidence
        for tensor in tensors_in(op.output):
            # A weak reference would stop torch from swapping a parameter.
            if not isinstance(tensor, torch.nn.Parameter):
                self._gaps[id(tensor)] = Gap(weakref.ref(tensor), forward, evidence)


def _room(tensor: torch.Tensor | None) -> int:
    if tensor is None or tensor.device.type != "cuda":
        return _ROOM_TO_EXAMINE
    free, _ = torch.cuda.mem_get_info(tensor.device)
    return max(MOST_BYTES, min(_ROOM_TO_EXAMINE, free // 8))
