"""Watches gradient scalers."""

from collections.abc import Callable
from typing import Any

import torch

from ampsuite.compat import watchpoints
from ampsuite.compat.patching import with_subclasses
from ampsuite.compat.tensors import tensors_in
from ampsuite.diagnose import sites
from ampsuite.diagnose.doctor.observe import ledger
from ampsuite.diagnose.doctor.observe.events import (
    Call,
    Optimizer,
    Scale,
    StepAttempt,
    WatchedScaler,
)
from ampsuite.diagnose.doctor.observe.gradients import SCALE_KEY, Gradients
from ampsuite.diagnose.doctor.observe.lineage import Op
from ampsuite.diagnose.doctor.observe.readback import on_gpu
from ampsuite.diagnose.doctor.observe.run import WatchedRun
from ampsuite.diagnose.doctor.observe.spying import Spies, Spying
from ampsuite.diagnose.doctor.observe.steps import Steps


class Scalers:
    def __init__(self, run: WatchedRun, gradients: Gradients, steps: Steps) -> None:
        self._run = run
        self._gradients = gradients
        self._tracer = gradients.tracer
        self._steps = steps

    def install(self, spies: Spies) -> None:
        self._spies = spies
        spies.spy(watchpoints.GradScaler, "__init__", self._new_scaler)
        for kind in with_subclasses(watchpoints.GradScaler):
            self._watch_scaler_class(kind)

    def adopt(self, thing: object) -> None:
        if isinstance(thing, watchpoints.GradScaler) and vars(thing) and thing.is_enabled():
            self._run.scaler(thing)

    def _watch_scaler_class(self, kind: type) -> None:
        spies: dict[str, Callable[..., Spying]] = {
            "scale": self._scale,
            "unscale_": self._unscale,
            "step": self._scaler_step,
            "update": self._update,
            "get_scale": self._get_scale,
            "load_state_dict": self._load_scaler,
        }
        for name, spy in spies.items():
            self._spies.spy(kind, name, spy)

    def _new_scaler(self, scaler: Any, *args: Any, **kwargs: Any) -> Spying:
        _, error = yield
        if error is not None:
            return
        run = self._run
        self._watch_scaler_class(type(scaler))
        if scaler.is_enabled() and isinstance(first := scaler.get_scale(), str):
            evidence = (
                f"This scaler's first argument is `init_scale`, and it was given {first!r}. Only "
                "`torch.amp.GradScaler` takes a device."
            )
            run.report("outdated-api", sites.here(), evidence)
        elif scaler.is_enabled():
            run.scaler(scaler, sites.here()).scale.value = float(scaler.get_scale())
        else:
            run.disabled_scaler_at = sites.here()
            run.seen.scaler_disabled_itself |= bool(kwargs.get("enabled", False not in args[-1:]))

    def _known(self, scaler: Any) -> WatchedScaler | None:
        """None for a disabled scaler, and for a call that the scaler makes to itself."""
        return (
            None if self._steps.in_scaler or not scaler.is_enabled() else self._run.scaler(scaler)
        )

    def _inside_scaler(self) -> Any:
        self._steps.in_scaler = True
        traced = self._tracer.pause()
        outcome = yield
        self._steps.in_scaler = False
        if traced:
            self._tracer.resume()
        return outcome

    def _read_scale(self, scaler: Any, scale: Scale) -> None:
        def arrived(value: Any) -> None:
            scale.value = float(value[0] if isinstance(value, list) else value)
            self._run.saw_scale(scale.value)

        tensor = watchpoints.scale_tensor(scaler)
        if tensor is not None:
            self._run.readback.read(tensor, arrived)

    def _scale(self, scaler: Any, outputs: Any) -> Spying:
        if (known := self._known(scaler)) is None:
            return
        result, error = yield from self._inside_scaler()
        if error is not None:
            return
        if not known.scale.used:
            known.scale.used = True
            self._read_scale(scaler, known.scale)
        for loss, scaled in zip(tensors_in(outputs), tensors_in(result), strict=False):
            if scaled.grad_fn is not None:
                watchpoints.metadata(scaled.grad_fn)[SCALE_KEY] = known.scale
            self._run.trail.add(Op("scale", scaler.scale, (loss,), {}, scaled, sites.here()))
            self._run.tell.on_loss_scaled(loss, scaled)

    def _get_scale(self, scaler: Any) -> Spying:
        if (known := self._known(scaler)) is not None:
            value, _ = yield
            known.scale.read_by_script, known.scale.value = True, value

    def _load_scaler(self, scaler: Any, state_dict: Any) -> Spying:
        if (known := self._known(scaler)) is None:
            return
        _, error = yield from self._inside_scaler()
        if error is None:
            known.restored, known.scale.ended_at = True, sites.here()
            known.scale = Scale(known.serial, float(state_dict["scale"]))
        else:
            self._run.tell.on_scaler_load_refused(state_dict, error)

    def _unscale(self, scaler: Any, optimizer: Any) -> Spying:
        if (known := self._known(scaler)) is None:
            return
        run = self._run
        target = run.optimizer(optimizer)
        call = self._account_for_unscale(target)
        _, error = yield from self._inside_scaler()
        if error is None:
            known.unscaled[target] = call
        else:
            step = StepAttempt(target, known, known.scale, call.site, run.step, False)
            step.histories = ledger.histories(target.slots)
            run.readback.poll(wait=True)
            run.tell.on_scaler_refused("unscale_", step, error)
            run.failed(error)

    def _account_for_unscale(self, target: Optimizer) -> Call:
        run, site = self._run, sites.here()
        self._gradients.catch_up(target.slots)
        run.tell.on_edits_end()
        run.tell.on_unscale_begins(target)
        ledger.rewrite(target.slots, lambda old: ledger.after_unscale(old, site))
        return Call(site, run.tick(), run.step, any(slot.mark for slot in target.slots))

    def _scaler_step(self, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Spying:
        if (known := self._known(scaler)) is None:
            return
        run = self._run
        closure = "closure" in kwargs or any(map(callable, args))
        step = self._steps.begin(optimizer, known, closure)
        target = step.optimizer
        if target not in known.unscaled and target not in known.stepped:
            self._account_for_unscale(target)
        self._steps.judge(step)
        run.in_step, self._steps.optimizer_ran = True, False
        _, error = yield from self._inside_scaler()
        run.in_step = False
        if error is not None:
            run.ledger.changed(target.slots)
            run.readback.poll(wait=True)
            run.tell.on_scaler_refused("step", step, error)
            run.failed(error)
            return
        known.steps += 1
        known.stepped[target] = Call(step.site, run.tick(), step.number)
        flags = watchpoints.overflow_flags(scaler, optimizer)
        if not flags:
            self._steps.settle(step, skipped=False)
        elif on_gpu(flags[0]) and _is_hooked(optimizer):
            # The scaler has waited for the GPU itself, and then called the optimizer or not.
            self._steps.settle(step, skipped=not self._steps.optimizer_ran)
        else:
            found = torch.stack([flag.to(flags[0].device).sum() for flag in flags]).sum()
            run.readback.read(found, lambda value: self._steps.settle(step, skipped=bool(value)))
        self._steps.end(step)

    def _update(self, scaler: Any, new_scale: Any = None) -> Spying:
        if (known := self._known(scaler)) is None:
            return
        run, site = self._run, sites.here()
        _, error = yield from self._inside_scaler()
        if error is not None:
            run.tell.on_update_refused(known, site, error)
            run.failed(error)
            return
        old, known.scale = known.scale, Scale(known.serial)
        old.ended_at = site
        known.restored |= new_scale is not None
        known.last_update = site
        known.unscaled, known.stepped = {}, {}
        self._read_scale(scaler, new := known.scale)
        run.readback.then(lambda: run.tell.on_scale_updated(known, old, new))


def _is_hooked(optimizer: Any) -> bool:
    """Whether a skipped step shows as a `step()` that was never called."""
    return watchpoints.runs_step_hooks(optimizer) and not watchpoints.unscales_in_kernel(optimizer)
