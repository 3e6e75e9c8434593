"""Finds the op that cut a loss off from the parameters."""

from collections.abc import Iterable, Sequence

import torch

from ampsuite.compat.tensors import leaves_behind, tensors_in
from ampsuite.diagnose.doctor.observe.lineage import Lineage, Op
from ampsuite.diagnose.sites import Site

_OUT_OF_TORCH = {"numpy", "array", "tolist"}
_INTO_TORCH = {"tensor", "as_tensor", "from_numpy", "new_tensor", "zeros", "new_zeros", "full"}


def find_cut(
    lineage: Lineage, roots: Sequence[torch.Tensor], params: Iterable[torch.Tensor]
) -> tuple[Site, str] | None:
    """The line, and a sentence on what it did."""
    wanted = {id(param) for param in params}
    known: dict[int, bool] = {}

    def is_connected(tensor: torch.Tensor) -> bool:
        if id(tensor) not in known:
            known[id(tensor)] = any(id(leaf) in wanted for leaf in leaves_behind([tensor]))
        return known[id(tensor)]

    def cuts(op: Op) -> bool:
        return any(map(is_connected, op.inputs)) and not any(
            map(is_connected, tensors_in(op.output))
        )

    ancestors = [op for root in roots for op in lineage.ancestors([root])]
    if cut := next(filter(cuts, ancestors), None):
        return _told(cut)
    # The value may have left torch and come back as a new tensor.
    rebuilt = next((op for op in ancestors if op.name in _INTO_TORCH), None)
    earlier = lineage.up_to(rebuilt) if rebuilt else lineage.ops
    for way_out in (op for op in reversed(earlier) if op.name in _OUT_OF_TORCH):
        behind = [way_out, *lineage.ancestors(way_out.operands, way_out)]
        if cut := next(filter(cuts, behind), None):
            return cut.site, "Here the value leaves autograd for NumPy or a list."
    if rebuilt is None or not (rebuilt.output.requires_grad or len(ancestors) <= 4):
        return None
    return rebuilt.site, "Here it is made anew, as a tensor with no history."


def _told(op: Op) -> tuple[Site, str]:
    if op.no_grad_at is None or op.name in ("detach", "data"):
        return op.site, f"Here `{op.name}` cuts the graph."
    if op.in_place:
        return op.site, "This in-place update runs under `no_grad`, so autograd never records it."
    return op.no_grad_at, f"From here grad mode is off, and so it was for `{op.name}` at {op.site}."
