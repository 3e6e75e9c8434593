"""Watches optimizers and their schedulers."""

import sys
from types import FrameType
from typing import Any

import torch

from ampsuite.compat import watchpoints
from ampsuite.compat.patching import hidden, with_subclasses
from ampsuite.diagnose import sites
from ampsuite.diagnose.doctor.observe.events import StepAttempt
from ampsuite.diagnose.doctor.observe.gradients import Gradients
from ampsuite.diagnose.doctor.observe.run import WatchedRun
from ampsuite.diagnose.doctor.observe.spying import Spies, Spying
from ampsuite.diagnose.doctor.observe.steps import Steps


class Optimizers:
    def __init__(self, run: WatchedRun, gradients: Gradients, steps: Steps) -> None:
        self._run = run
        self._tracer = gradients.tracer
        self._steps = steps
        self._plain: tuple[FrameType, Any, StepAttempt] | None = None  # a step that no scaler makes

    def install(self, spies: Spies) -> None:
        self._spies = spies
        spies.spy(torch.optim.Optimizer, "__init__", self._new_optimizer)
        spies.spy(torch.optim.Optimizer, "load_state_dict", self._load_optimizer)
        spies.spy(torch.optim.Optimizer, "add_param_group", self._add_group)
        for kind in with_subclasses(watchpoints.Scheduler):
            spies.spy(kind, "step", self._scheduler_step)
        if watchpoints.HAS_STEP_HOOKS:
            for handle in watchpoints.add_step_hooks(*self._hooks()):
                spies.callback(handle.remove)

    def adopt(self, thing: object) -> None:
        if isinstance(thing, torch.optim.Optimizer) and "param_groups" in vars(thing):
            self._adopt(thing, None)

    def _new_optimizer(self, optimizer: Any, *_: Any, **__: Any) -> Spying:
        _, error = yield
        if error is None:
            self._adopt(optimizer, sites.stack())
            self._run.tell.on_optimizer_made(self._run.optimizer(optimizer))

    def _adopt(self, optimizer: Any, stack: tuple[sites.Site, ...] | None) -> None:
        # A hand-written optimizer's own __init__ is not where the script made it.
        outside = [
            site for site in stack or () if not sites.lies_in(site, type(optimizer).__init__)
        ]
        self._run.optimizer(optimizer, outside[0] if outside else None)
        if not watchpoints.HAS_STEP_HOOKS:
            self._spies.spy(type(optimizer), "step", self._old_style_step)

    def _add_group(self, optimizer: Any, *_: Any, **__: Any) -> Spying:
        if known := self._run.optimizers.get(id(optimizer)):
            known.group_added_at = sites.here()
        yield

    def _load_optimizer(self, optimizer: Any, state_dict: Any) -> Spying:
        known = self._run.optimizer(optimizer)
        fused = [group.get("fused") for group in known.groups]
        _, error = yield
        if error is None:
            self._run.tell.on_optimizer_loaded(known, state_dict, fused)

    def _hooks(self) -> tuple[Any, Any]:
        guard = self._run.guard

        def before(optimizer: Any, args: Any, kwargs: Any) -> None:
            if not watchpoints.is_compiling():
                guard.call(self._plain_step_begins, optimizer, args[1:], kwargs, sys._getframe(1))

        def after(optimizer: Any, args: Any, kwargs: Any) -> None:
            if not watchpoints.is_compiling():
                guard.call(self._plain_step_ends, sys._getframe(1))

        return hidden(before), hidden(after)

    def _old_style_step(self, optimizer: Any, *args: Any, **kwargs: Any) -> Spying:
        frame = sys._getframe(3)  # the wrapper, beyond `_begin` and the guard
        self._plain_step_begins(optimizer, args, kwargs, frame)
        _, error = yield
        if error is None:
            self._plain_step_ends(frame)

    def _plain_step_begins(self, optimizer: Any, args: Any, kwargs: Any, frame: FrameType) -> None:
        self._steps.optimizer_ran = True
        if self._steps.in_scaler or (self._plain and _is_running(self._plain[0])):
            return  # part of a step that is already being watched
        step = self._steps.begin(optimizer, None, any(map(callable, (*args, *kwargs.values()))))
        self._plain = (frame, optimizer, step)
        if not step.closure:
            self._steps.judge(step)
            self._tracer.pause()

    def _plain_step_ends(self, frame: FrameType) -> None:
        if self._plain is None or self._plain[0] is not frame:
            return
        step, self._plain = self._plain[2], None
        if step.closure:  # its gradients did not exist before
            self._steps.judge(step)
        self._steps.settle(step, skipped=False)
        self._steps.end(step)

    def _scheduler_step(self, scheduler: Any, *_: Any, **__: Any) -> Spying:
        yield
        self._run.tell.on_scheduler_stepped(scheduler)


def _is_running(frame: FrameType) -> bool:
    current: FrameType | None = sys._getframe()
    while current is not None and current is not frame:
        current = current.f_back
    return current is not None
