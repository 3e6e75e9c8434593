"""The things that a run is made of, as the checks see them."""

import weakref
from dataclasses import dataclass, field
from typing import Any

import torch

from ampsuite.diagnose.sites import Site


@dataclass(eq=False, slots=True)
class Forward:
    """A call of a module from outside any module."""

    module: "weakref.ref[torch.nn.Module]"
    site: Site
    serial: int  # the run's clock, which orders forwards, backwards and steps
    with_grad: bool
    autocast: torch.dtype | None


@dataclass(eq=False, slots=True)
class Scale:
    """A scaler's factor between two updates. From a GPU, the value arrives late."""

    owner: int
    value: float | None = None
    ended_at: Site | None = None
    used: bool = False
    read_by_script: bool = False


@dataclass(eq=False, slots=True)
class Backward:
    """A call of `backward()` or `autograd.grad`."""

    site: Site
    serial: int
    step: int
    roots: tuple[torch.Tensor, ...]  # let go when the iteration is over
    scale: Scale | None  # what the loss, or a part of it, was multiplied by
    unscaled: bool  # whether the loss, or a part of it, was not
    returns_gradients: bool = False  # `autograd.grad`, which fills no `.grad`
    callers: tuple[Site, ...] = ()
    traced: bool = False  # whether the ops of its forward pass were recorded
    loss: float | None = None
    read_by_script: bool = False
    failed: bool = False
    consumed: bool = False  # some optimizer has stepped on its gradients


@dataclass(eq=False)
class WatchedScaler:
    """What is known of an enabled scaler."""

    serial: int
    made_at: Site | None  # None if it was unpickled, or is older than the watch
    scale: Scale
    restored: bool = False
    steps: int = 0
    # Since the last update, by optimizer.
    unscaled: dict["Optimizer", "Call"] = field(default_factory=dict)
    stepped: dict["Optimizer", "Call"] = field(default_factory=dict)
    last_update: Site | None = None


@dataclass(frozen=True, slots=True)
class Call:
    """Where and when something was called."""

    site: Site
    serial: int
    step: int
    had_gradients: bool = True


@dataclass(eq=False)
class Optimizer:
    """What is known of an optimizer. It does not keep the optimizer alive."""

    ref: "weakref.ref[Any]"
    name: str
    serial: int
    made_at: Site | None
    slots: list[Any] = field(default_factory=list)  # the ledger's, one a parameter
    steps: int = 0
    last_step: Call | None = None
    last_cleared: Call | None = None
    group_added_at: Site | None = None
    discarded: Call | None = None  # the last time that unused gradients were cleared

    @property
    def params(self) -> list[torch.Tensor]:
        return [slot.param for slot in self.slots]

    @property
    def groups(self) -> list[dict[str, Any]]:
        return list(getattr(self.ref(), "param_groups", ()))


@dataclass(eq=False, slots=True)
class StepAttempt:
    """One attempt to step an optimizer, through a scaler or not."""

    optimizer: Optimizer
    scaler: WatchedScaler | None
    scale: Scale | None
    site: Site
    number: int
    closure: bool
    histories: list[Any] = field(default_factory=list)  # the distinct ones of its gradients
    skipped: bool | None = None
