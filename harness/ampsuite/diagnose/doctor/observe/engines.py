"""Watches the libraries that cast a model themselves: FSDP's policies and DeepSpeed's engine."""

import weakref
from typing import Any

import torch

from ampsuite.compat import frameworks, watchpoints
from ampsuite.compat.tensors import SIXTEEN_BIT, nodes_behind
from ampsuite.diagnose import sites
from ampsuite.diagnose.doctor.observe import ledger
from ampsuite.diagnose.doctor.observe.events import Forward, Scale, WatchedScaler
from ampsuite.diagnose.doctor.observe.gradients import SCALE_KEY, Gradients
from ampsuite.diagnose.doctor.observe.listener import Listener
from ampsuite.diagnose.doctor.observe.run import WatchedRun
from ampsuite.diagnose.doctor.observe.spying import Spies, Spying
from ampsuite.diagnose.doctor.observe.steps import Steps


class Engines(Listener):
    """An engine is taken for a scaler. What it does to gradients is its own affair."""

    def __init__(self, run: WatchedRun, gradients: Gradients, steps: Steps) -> None:
        self._run = run
        self._gradients = gradients
        self._steps = steps
        self._known: weakref.WeakSet[type] = weakref.WeakSet()
        run.tell.subscribe(self)

    def install(self, spies: Spies) -> None:
        self._spies = spies

    def on_forward(self, forward: Forward, module: torch.nn.Module, inputs: Any) -> None:
        if type(module) in self._known:
            return
        self._known.add(type(module))
        if kind := frameworks.deepspeed_engine():
            self._spies.spy(kind, "backward", self._backward)
            self._spies.spy(kind, "step", self._step)
        if kind := frameworks.fsdp_wrapper():
            self._spies.spy(kind, "clip_grad_norm_", self._gradients.clip_norm)
        for library, dtype in frameworks.policies(module):
            if dtype in SIXTEEN_BIT:
                self._run.seen.policy = f"{library} in {SIXTEEN_BIT[dtype]}"

    def _scaler(self, engine: Any) -> WatchedScaler | None:
        value = frameworks.loss_scale(engine)
        if value is None:
            return None
        known = self._run.scaler(engine)
        known.scale.value, known.scale.used = value, True
        self._run.saw_scale(value)
        return known

    def _backward(self, engine: Any, loss: torch.Tensor, *_: Any, **__: Any) -> Spying:
        run, known = self._run, self._scaler(engine)
        marks = (watchpoints.metadata(node).get(SCALE_KEY) for node in nodes_behind([loss]))
        others = any(each is not engine for each in run.scalers)
        if others and (scale := next((m for m in marks if m and not _is_of(m, known)), None)):
            run.tell.on_scaled_for_engine(scale, sites.here())
        if known is not None and loss.grad_fn is not None:
            watchpoints.metadata(loss.grad_fn)[SCALE_KEY] = known.scale
            run.tell.on_loss_scaled(loss, loss)
        yield

    def _step(self, engine: Any, *_: Any, **__: Any) -> Spying:
        run, steps = self._run, self._steps
        if not engine.is_gradient_accumulation_boundary():
            return
        known = self._scaler(engine)
        step = steps.begin(frameworks.optimizer_of(engine), known, closure=False)
        last = run.backwards[-1] if run.backwards else None
        step.histories = [ledger.Provenance(fresh=True, last=last, scale=step.scale)]
        steps.in_scaler = run.in_step = True
        self._gradients.tracer.pause()
        _, error = yield
        steps.in_scaler = run.in_step = False
        if error is not None:
            run.failed(error)
            return
        steps.settle(step, skipped=not engine.was_step_applied())
        steps.end(step)
        if known is not None:
            old, known.scale, known.last_update = known.scale, Scale(known.serial), step.site
            self._scaler(engine)
            run.tell.on_scale_updated(known, old, known.scale)


def _is_of(scale: Scale, scaler: WatchedScaler | None) -> bool:
    return scaler is not None and scale.owner == scaler.serial
