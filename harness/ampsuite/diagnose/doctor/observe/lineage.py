"""Recorded ops, and which of them made which tensor."""

import functools
import weakref
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ampsuite.compat.tensors import tensors_in
from ampsuite.diagnose.doctor.observe.events import Backward, Forward
from ampsuite.diagnose.sites import Site

# The gradients that `autograd.grad` has returned, by id, each with its pass.
Returned = dict[int, tuple[torch.Tensor, Backward]]


@dataclass(eq=False, slots=True)
class Op:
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
    is_evidence: bool = False  # stays when the trail overflows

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
    """What is still known of a tensor whose maker has left the trail."""

    tensor: "weakref.ref[torch.Tensor]"
    forward: Forward | None  # the call of a model that its value comes from
    evidence: frozenset[Op]  # the ops behind it that were kept


def gap_of(gaps: dict[int, Gap], tensor: torch.Tensor) -> Gap | None:
    gap = gaps.get(id(tensor))
    return gap if gap is not None and gap.tensor() is tensor else None


@dataclass(eq=False)
class Lineage:
    """The trail at one moment. It is indexed only when there is something to trace."""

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
