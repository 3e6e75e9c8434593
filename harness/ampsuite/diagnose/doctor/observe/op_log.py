"""The current iteration's ops and module calls, kept so that a fault can be traced afterwards.

Keeping references costs no arithmetic and no wait for the GPU, and lets a fault that happens once
be examined without running the user's code again. An iteration that does not fit loses its oldest
ops, except those that may be evidence. Each dropped op leaves a `Gap`.
"""

import functools
import itertools
import weakref
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ampsuite.compat.tensors import Taint, as_real, measurable, precision_of, taint_of, tensors_in
from ampsuite.diagnose.doctor.observe.events import Backward, Forward
from ampsuite.diagnose.doctor.observe.overhead import Readback
from ampsuite.diagnose.sites import Site

# The gradients that `autograd.grad` has returned, by id, each with its pass.
Returned = dict[int, tuple[torch.Tensor, Backward]]

CONTEXT_OPS = 8  # before an op at fault, which a replay in fp32 may start from
_SINGULAR_GRADIENT = {
    *("sqrt", "rsqrt", "pow", "log", "log2", "log10", "log1p", "div", "rdiv", "reciprocal", "exp"),
    *("acos", "asin", "arccos", "arcsin", "atanh", "acosh", "atan2", "logit", "xlogy", "hypot"),
    *("norm", "vector_norm", "std", "cdist", "pdist", "normalize", "logsumexp", "angle", "kl_div"),
}

MOST_BYTES = 64 * 2**20
_MOST_OPS = 4096
_MOST_CALLS = 4
_EARLY_STEPS = 4  # most faults show at once, so these are worth a wait for the GPU
_ROOM_TO_EXAMINE = 2**30  # bytes that may be held beyond MOST_BYTES, to give evidence its context


@dataclass(eq=False, slots=True)
class Op:
    """One torch call or, where ops are not traced, one module call."""

    name: str
    function: Any  # None for a whole module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any
    site: Site
    module: torch.nn.Module | None = None
    forward: Forward | None = None
    in_place: bool = False
    no_grad_at: Site | None = None
    size: int = 0
    iteration: int = 0
    is_evidence: bool = False  # stays when the op log overflows

    @property
    def operands(self) -> list[torch.Tensor]:
        return list(tensors_in((self.args, self.kwargs)))

    @property
    def inputs(self) -> list[torch.Tensor]:
        """The operands, and a whole module's parameters."""
        own = self.module.parameters() if self.function is None and self.module else ()
        return [*self.operands, *own]

    @property
    def constants(self) -> list[float]:
        values = (*self.args, *self.kwargs.values())
        return [value for value in values if type(value) in (int, float)]


class Gap(NamedTuple):
    """What is still known of a tensor whose maker has left the op log."""

    tensor: "weakref.ref[torch.Tensor]"
    forward: Forward | None  # the call of a model that its value comes from
    evidence: frozenset[Op]  # the ops behind it that were kept


def gap_of(gaps: dict[int, Gap], tensor: torch.Tensor) -> Gap | None:
    gap = gaps.get(id(tensor))
    return gap if gap is not None and gap.tensor() is tensor else None


@dataclass(eq=False)
class Lineage:
    """The op log at one moment. It is indexed only when there is something to trace."""

    ops: list[Op]
    gaps: dict[int, Gap] = field(default_factory=dict)
    calls: list[Op] = field(default_factory=list)  # the latest calls of models, with no output
    returned: Returned = field(default_factory=dict)
    lost_unread: bool = False  # whether ops were dropped without a look at their values

    @functools.cached_property
    def _position(self) -> dict[Op, int]:
        return {op: index for index, op in enumerate(self.ops)}

    @functools.cached_property
    def _makers(self) -> dict[int, list[int]]:
        makers: dict[int, list[int]] = {}
        for index, op in enumerate(self.ops):
            for tensor in tensors_in(op.output):
                makers.setdefault(id(tensor), []).append(index)
        return makers

    def maker(self, tensor: torch.Tensor, before: Op | None = None) -> Op | None:
        """The last op to have written the tensor, as `before` saw it."""
        makers = self._makers.get(id(tensor), [])
        count = bisect_left(makers, self._position[before]) if before else len(makers)
        candidates = [self.ops[index] for index in makers[:count]]
        # A module returns what its last op or child made, which is the more exact answer.
        while len(candidates) > 1 and candidates[-1].function is None:
            candidates.pop()
        return candidates[-1] if candidates else None

    def across_gap(self, tensor: torch.Tensor, before: Op | None = None) -> list[Op]:
        """The kept ops behind a tensor whose maker was dropped, the latest first."""
        gap = gap_of(self.gaps, tensor)
        if gap is None or not gap.evidence:
            return []
        earlier = self.up_to(before) if before else self.ops
        return [op for op in reversed(earlier) if op in gap.evidence]

    def ancestors(self, tensors: Iterable[torch.Tensor], before: Op | None = None) -> Iterator[Op]:
        """Every op that the tensors' values come from, the latest first."""
        wanted = self._sources(tensors, before)
        for op in reversed(self.ops):
            if op in wanted:
                yield op
                wanted |= self._sources(op.inputs, op)

    def _sources(self, tensors: Iterable[torch.Tensor], user: Op | None) -> set[Op]:
        sources = set()
        for tensor in tensors:
            maker = self.maker(tensor, user)
            sources.update([maker] if maker else self.across_gap(tensor, user))
        return sources

    def forward_of(self, tensor: torch.Tensor, before: Op | None = None) -> Forward | None:
        """The call of a model in which the tensor was made, if it was."""
        source = self.maker(tensor, before) or gap_of(self.gaps, tensor)
        return source.forward if source else None

    def up_to(self, op: Op) -> list[Op]:
        return self.ops[: self._position[op]]


class EvidencePicker:
    """Before ops are dropped, marks the first of each line that a diagnosis may need."""

    def __init__(self, may_read: Callable[[torch.Tensor], bool]) -> None:
        self._may_read = may_read
        self._lines: set[tuple[str, str, Site]] = set()
        self._bytes: Counter[str] = Counter()
        self._taints: dict[int, Taint] = {}

    def mark(self, lineage: Lineage, window: list[Op], room: int, thorough: bool) -> None:
        """Keeps ops that start a non-finite value, may have a singular gradient or cut it."""
        self._taints = {}
        # What is not finite spreads, so in a healthy pass a look at the loose ends is enough.
        look = thorough or self._worst(final_outputs(window))
        for op in window:
            if look and (taint := self._taint_brought_in(lineage, op)):
                self._keep(lineage, op, taint.name, op.site, room)
            if _has_graph(tensors_in(op.output)):
                if may_have_singular_gradient(op):
                    self._keep(lineage, op, "singular", op.site, room)
            elif _has_graph(op.inputs):
                self._keep(lineage, op, "cut", op.no_grad_at or op.site, room)

    def _keep(self, lineage: Lineage, op: Op, reason: str, site: Site, room: int) -> None:
        """Each reason has its own share of the room, so that masks cannot crowd out a NaN."""
        key = (reason, op.name, site)
        if key in self._lines or self._bytes[reason] > room / 4:
            return
        self._lines.add(key)
        context = itertools.islice(lineage.ancestors(op.operands, op), CONTEXT_OPS)
        for each in (op, *(() if reason == "cut" else context)):
            if not each.is_evidence:
                each.is_evidence = True
                self._bytes[reason] += each.size or sum(map(_size, each.operands))

    def _taint_brought_in(self, lineage: Lineage, op: Op) -> Taint:
        """The output's taint, unless the op only passes on that of an activation."""
        taint = self._worst(tensors_in(op.output))
        activations = (
            each
            for each in op.operands
            # An op in place has overwritten its target, which no longer shows what went in.
            if each is not op.output
            and id(each) not in lineage.returned
            and (each.grad_fn or lineage.forward_of(each, op))
        )
        return taint if taint and taint > self._worst(activations) else Taint.FINITE

    def _worst(self, tensors: Iterable[torch.Tensor]) -> Taint:
        worst = Taint.FINITE
        for tensor in tensors:
            if measurable(as_real(tensor)) and self._may_read(tensor):
                if id(tensor) not in self._taints:
                    self._taints[id(tensor)] = taint_of(tensor)
                worst = max(worst, self._taints[id(tensor)])
        return worst


def may_have_singular_gradient(op: Op) -> bool:
    is_tame = op.name in ("div", "pow") and op.constants and abs(op.constants[0]) >= 1
    return op.name in _SINGULAR_GRADIENT and not is_tame


def final_outputs(ops: list[Op]) -> Iterable[torch.Tensor]:
    """The outputs from which none of these ops has computed another floating-point tensor."""
    ends: dict[int, torch.Tensor] = {}
    for op in ops:
        outputs = {id(each): each for each in tensors_in(op.output) if precision_of(each)}
        for operand in op.operands if outputs else ():
            ends.pop(id(operand), None)
        ends.update(outputs)
    return ends.values()


def _has_graph(tensors: Iterable[torch.Tensor]) -> bool:
    return any(each.requires_grad for each in tensors)


def _size(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.element_size()


class OpLog:
    """Keeps the latest ops, up to `MOST_BYTES` of outputs."""

    def __init__(self, readback: Readback) -> None:
        self.ops: deque[Op] = deque()  # the latest ones, with none missing between them
        self.returned: Returned = {}
        self.added = 0  # ops so far, kept or not
        self._readback = readback
        self._evidence = EvidencePicker(self._may_read)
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
        self._evidence = EvidencePicker(self._may_read)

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
