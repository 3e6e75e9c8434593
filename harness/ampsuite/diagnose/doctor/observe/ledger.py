"""What has happened to each parameter's gradient since it was last empty.

Kept by parameter, since optimizers share parameters and one loss feeds several optimizers.
Changes are noticed by each gradient's identity and version counter, so no value is read.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Literal

import torch

from ampsuite.compat.tensors import measurable
from ampsuite.compat.watchpoints import gradient_marks
from ampsuite.diagnose.doctor.observe.events import Backward, Optimizer, Scale
from ampsuite.diagnose.sites import Site


@dataclass(eq=False)
class Edit:
    """A change to scaled gradients by the script. Its kind is known once it has been measured."""

    site: Site | None
    kind: Literal["unknown", "unscale", "other"] = "unknown"
    evidence: str = ""
    before: list[float] = field(default_factory=list)


@dataclass(eq=False)
class Leftover:
    """A backward pass onto gradients that a step had used, and that may have been zeroed unseen."""

    backward: Backward
    used_in: int
    norm: float = 0.0


@dataclass(frozen=True, eq=False, slots=True)
class GradientHistory:
    """What has happened to a gradient. It is immutable, so most parameters share one."""

    fresh: bool = False  # holds something that no step has used
    last: Backward | None = None
    scale: Scale | None = None  # the first scale that went in
    scaled: bool = False  # holds something that is still multiplied by a scale
    unscaled_loss: Backward | None = None
    unscaled_at: Site | None = None
    unscaled_again_at: Site | None = None
    edit: Edit | None = None
    leftover: Leftover | None = None
    used_by: Optimizer | None = None
    used_in: int = 0
    discarded_at: Site | None = None  # where fresh gradients were cleared
    wasted_at: Site | None = None  # where the same line's previous gradients were


EMPTY = GradientHistory()
FOREIGN = GradientHistory(fresh=True)  # assigned by the script, or older than the watch


class Slot:
    """A parameter, its gradient's history, and a mark that shows when the gradient changes."""

    __slots__ = ("history", "mark", "param")

    def __init__(self, param: torch.Tensor) -> None:
        self.param = param
        self.mark = gradient_marks([param])[0]
        self.history = EMPTY if self.mark is None else FOREIGN


class Ledger:
    """A slot for every parameter that some optimizer holds."""

    def __init__(self) -> None:
        self.slots: dict[int, Slot] = {}
        self._identities: list[list[int]] = []
        self._by_address: dict[int, Slot] | None = None

    def track_parameters(self, optimizers: Iterable[Optimizer]) -> None:
        """Follows the optimizers' parameter lists, which scripts change at will."""
        held = {each: [p for group in each.groups for p in group["params"]] for each in optimizers}
        identities = [list(map(id, params)) for params in held.values()]
        if identities == self._identities and all(each.slots for each in held):
            return
        self._identities, known, self.slots = identities, self.slots, {}
        for optimizer, params in held.items():
            for param in params:
                if id(param) not in self.slots and (param.is_leaf or param.retains_grad):
                    self.slots[id(param)] = known.get(id(param)) or Slot(param)
            optimizer.slots = [self.slots[id(param)] for param in params if id(param) in self.slots]

    def changed(self, slots: list[Slot] | None = None) -> list[Slot]:
        """The slots whose gradient has been touched since they were last looked at."""
        slots = list(self.slots.values()) if slots is None else slots
        touched = []
        for slot, mark in zip(slots, gradient_marks([each.param for each in slots]), strict=True):
            if mark != slot.mark:
                slot.mark = mark
                touched.append(slot)
        if touched:
            self._by_address = None
        return touched

    def holder_of(self, tensor: torch.Tensor) -> Slot | None:
        """The slot whose gradient this is, also when it was reached through `.data`."""
        if self._by_address is None:
            grads = ((slot.param.grad, slot) for slot in self.slots.values())
            self._by_address = {grad.data_ptr(): slot for grad, slot in grads if measurable(grad)}
        slot = self._by_address.get(tensor.data_ptr()) if measurable(tensor) else None
        grad = slot.param.grad if slot else None
        return slot if measurable(grad) and grad.data_ptr() == tensor.data_ptr() else None


def rewrite(slots: Iterable[Slot], change: Callable[[GradientHistory], GradientHistory]) -> None:
    """Most parameters share one history, so each distinct one is worked out once."""
    results: dict[GradientHistory, GradientHistory] = {}
    for slot in slots:
        old = slot.history
        slot.history = results.get(old) or results.setdefault(old, change(old))


def histories(slots: Iterable[Slot]) -> list[GradientHistory]:
    return list(dict.fromkeys([slot.history for slot in slots]))


def after_backward(
    old: GradientHistory, backward: Backward, leftover: Leftover | None = None
) -> GradientHistory:
    if not old.fresh:
        unused = old.last if old.last and not old.last.read_by_script else None
        repeated = unused is not None and unused.callers == backward.callers
        wasted_at = old.discarded_at if repeated and not old.unscaled_at else None
        old = GradientHistory(leftover=leftover if old.used_by else None, wasted_at=wasted_at)
    return replace(
        old,
        fresh=True,
        last=backward,
        scale=old.scale or backward.scale,
        scaled=old.scaled or backward.scale is not None,
        unscaled_loss=old.unscaled_loss or (backward if backward.unscaled else None),
    )


def after_unscale(old: GradientHistory, site: Site) -> GradientHistory:
    if old.unscaled_at and not old.discarded_at:
        return replace(old, scaled=False, unscaled_again_at=site)
    return replace(old, scaled=False, unscaled_at=site) if old.fresh else old


def after_step(old: GradientHistory, optimizer: Optimizer, number: int) -> GradientHistory:
    if not old.fresh:
        return old if old.used_by else EMPTY
    return GradientHistory(unscaled_at=old.unscaled_at, used_by=optimizer, used_in=number)


def after_clearing(old: GradientHistory, site: Site) -> GradientHistory:
    if old.fresh:
        return GradientHistory(last=old.last, discarded_at=site, unscaled_at=old.unscaled_at)
    return old if old.discarded_at else EMPTY
