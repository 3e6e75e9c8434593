"""Picks the ops that a diagnosis may need, from those that an overfull trail is about to drop."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable

import torch

from ampsuite.compat.tensors import Taint, measurable, taint_of, tensors_in
from ampsuite.diagnose.doctor.observe.lineage import Lineage, Op
from ampsuite.diagnose.sites import Site

CONTEXT_OPS = 8  # before an op at fault, which a replay in fp32 may start from
_SINGULAR_GRADIENT = {
    *("sqrt", "rsqrt", "pow", "log", "log2", "log10", "log1p", "div", "rdiv", "reciprocal", "exp"),
    *("acos", "asin", "arccos", "arcsin", "atanh", "acosh", "atan2", "logit", "xlogy", "hypot"),
    *("norm", "vector_norm", "std", "cdist", "pdist", "normalize", "logsumexp", "angle", "kl_div"),
}


class Evidence:
    """Marks, for one iteration, the first op of each line that is of interest."""

    def __init__(self, may_read: Callable[[torch.Tensor], bool]) -> None:
        self._may_read = may_read
        self._lines: set[tuple[str, str, Site]] = set()
        self._bytes: Counter[str] = Counter()
        self._taints: dict[int, Taint] = {}

    def mark(self, lineage: Lineage, window: list[Op], room: int, thorough: bool) -> None:
        self._taints = {}
        # What is not finite spreads, so in a healthy pass a look at the loose ends is enough.
        look = thorough or self._worst(loose_ends(window))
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
            if measurable(tensor) and self._may_read(tensor):
                if id(tensor) not in self._taints:
                    self._taints[id(tensor)] = taint_of(tensor)
                worst = max(worst, self._taints[id(tensor)])
        return worst


def may_have_singular_gradient(op: Op) -> bool:
    is_tame = op.name in ("div", "pow") and op.constants and abs(op.constants[0]) >= 1
    return op.name in _SINGULAR_GRADIENT and not is_tame


def loose_ends(ops: list[Op]) -> Iterable[torch.Tensor]:
    """The outputs from which none of these ops has computed another floating-point tensor."""
    ends: dict[int, torch.Tensor] = {}
    for op in ops:
        outputs = {id(each): each for each in tensors_in(op.output) if each.is_floating_point()}
        for operand in op.operands if outputs else ():
            ends.pop(id(operand), None)
        ends.update(outputs)
    return ends.values()


def _has_graph(tensors: Iterable[torch.Tensor]) -> bool:
    return any(each.requires_grad for each in tensors)


def _size(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.element_size()
