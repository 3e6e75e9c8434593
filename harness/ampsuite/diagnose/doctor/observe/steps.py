"""Watches scalers, optimizers, schedulers and DeepSpeed's engine, and counts the steps."""

import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from ampsuite.compat import frameworks, watchpoints
from ampsuite.compat.patching import hidden, with_subclasses
from ampsuite.compat.tensors import SIXTEEN_BIT, nodes_behind, tensors_in
from ampsuite.diagnose import sites
from ampsuite.diagnose.doctor.observe import ledger
from ampsuite.diagnose.doctor.observe.backward import SCALE_KEY, Gradients
from ampsuite.diagnose.doctor.observe.events import (
    Call,
    Forward,
    Optimizer,
    Scale,
    StepAttempt,
    WatchedScaler,
)
from ampsuite.diagnose.doctor.observe.op_log import Op
from ampsuite.diagnose.doctor.observe.overhead import on_gpu
from ampsuite.diagnose.doctor.observe.run import Listener, WatchedRun
from ampsuite.diagnose.doctor.observe.spying import Spies, Spying


class EnoughSteps(SystemExit):
    """Ends the script at --max-steps. Like any SystemExit, it gets past `except Exception`."""


class Steps(Listener):
    """Takes each step through `begin`, `judge`, `settle` and `end`, whoever makes it."""

    def __init__(self, run: WatchedRun, gradients: Gradients, max_steps: int | None) -> None:
        self._run = run
        self._gradients = gradients
        self._tracer = gradients.tracer
        self._max_steps = max_steps
        self._round: set[Optimizer] = set()  # stepped in this step: a GAN's two count as one
        self._last_round: set[Optimizer] = set()
        self._iteration_over = False
        self.in_scaler = False
        self.optimizer_ran = False
        run.events.subscribe(self)

    def begin(self, optimizer: Any, scaler: WatchedScaler | None, closure: bool) -> StepAttempt:
        run = self._run
        target = run.optimizer(optimizer)
        run.note_framework()
        run.seen.expects_steps = True
        if target in self._round or not self._round:
            if run.steps_done == self._max_steps:
                run.note(f"The run was stopped after {run.steps_done} steps, as asked.")
                raise EnoughSteps(0)
            run.steps_done += 1
            self._last_round, self._round = self._round, set()
            run.budget.next_step(run.steps_done, run.op_log.host_bytes())
            run.readback.eager = run.budget.suspicious
        self._round.add(target)
        run.step = run.steps_done
        run.readback.poll()
        scale = scaler.scale if scaler else None
        return StepAttempt(target, scaler, scale, sites.here(), run.steps_done, closure)

    def judge(self, step: StepAttempt) -> None:
        """Shows the checks the gradients that are about to be applied."""
        run = self._run
        if step.scaler is None:  # a scaler's unscaling has done this already
            self._gradients.catch_up(step.optimizer.slots)
        run.events.on_edits_end()
        step.histories = ledger.histories(step.optimizer.slots)
        run.events.on_step_begins(step)

    def settle(self, step: StepAttempt, skipped: bool) -> None:
        """Records whether the step was skipped. From a GPU, that may be known only after `end`."""
        run = self._run
        step.skipped = skipped
        run.seen.steps_skipped += skipped
        run.seen.skipped_at_start += skipped and not run.seen.steps_applied
        run.seen.steps_applied += not skipped and any(each.fresh for each in step.histories)
        if skipped:
            run.suspect("skip")
        elif step.number % 100 == 0:
            run.budget.forget_suspicions("skip")
        run.events.on_step_settled(step)

    def end(self, step: StepAttempt) -> None:
        run, target = self._run, step.optimizer
        run.events.on_step_ends(step)
        for history in step.histories:
            if history.fresh and history.last:
                history.last.consumed = True
        gone = [slot for slot in run.ledger.changed(target.slots) if slot.mark is None]
        ledger.rewrite(gone, lambda _: ledger.EMPTY)
        ledger.rewrite(target.slots, lambda old: ledger.after_step(old, target, step.number))
        target.steps += 1
        run.last_step_at = run.tick()
        target.last_step = Call(step.site, run.last_step_at, step.number)
        run.op_log.mark_iteration_end()
        self._iteration_over = True
        self._tracer.resume()

    def on_work_begins(self) -> None:
        """A forward or backward pass after a step: what was kept of that step can go."""
        run = self._run
        run.readback.poll()
        if not self._iteration_over:
            return
        self._iteration_over = False
        if self._round >= self._last_round:
            run.step = run.steps_done + 1
        run.release_iteration()
        run.events.on_iteration_begins()


class Scalers:
    """Watches `GradScaler` and its subclasses."""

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
            self._run.op_log.add(Op("scale", scaler.scale, (loss,), {}, scaled, sites.here()))
            self._run.events.on_loss_scaled(loss, scaled)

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
            self._run.events.on_scaler_load_refused(state_dict, error)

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
            run.events.on_scaler_refused("unscale_", step, error)
            run.failed(error)

    def _account_for_unscale(self, target: Optimizer) -> Call:
        run, site = self._run, sites.here()
        self._gradients.catch_up(target.slots)
        run.events.on_edits_end()
        run.events.on_unscale_begins(target)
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
            run.events.on_scaler_refused("step", step, error)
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
            run.events.on_update_refused(known, site, error)
            run.failed(error)
            return
        old, known.scale = known.scale, Scale(known.serial)
        old.ended_at = site
        known.restored |= new_scale is not None
        known.last_update = site
        known.unscaled, known.stepped = {}, {}
        self._read_scale(scaler, new := known.scale)
        run.readback.then(lambda: run.events.on_scale_updated(known, old, new))


def _is_hooked(optimizer: Any) -> bool:
    """Whether a skipped step shows as a `step()` that was never called."""
    return watchpoints.runs_step_hooks(optimizer) and not watchpoints.unscales_in_kernel(optimizer)


class Optimizers:
    """Watches optimizers, their plain steps and their schedulers."""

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
            self._run.events.on_optimizer_made(self._run.optimizer(optimizer))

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
            self._run.events.on_optimizer_loaded(known, state_dict, fused)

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
        self._run.events.on_scheduler_stepped(scheduler)


def _is_running(frame: FrameType) -> bool:
    current: FrameType | None = sys._getframe()
    while current is not None and current is not frame:
        current = current.f_back
    return current is not None


class Engines(Listener):
    """Watches FSDP's policies and DeepSpeed's engine.

    An engine is treated as a scaler. What it does to the gradients is not judged.
    """

    def __init__(self, run: WatchedRun, gradients: Gradients, steps: Steps) -> None:
        self._run = run
        self._gradients = gradients
        self._steps = steps
        self._known: weakref.WeakSet[type] = weakref.WeakSet()
        run.events.subscribe(self)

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
                self._run.policy_dtype = dtype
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
            run.events.on_scaled_for_engine(scale, sites.here())
        if known is not None and loss.grad_fn is not None:
            watchpoints.metadata(loss.grad_fn)[SCALE_KEY] = known.scale
            run.events.on_loss_scaled(loss, loss)
        yield

    def _step(self, engine: Any, *_: Any, **__: Any) -> Spying:
        run, steps = self._run, self._steps
        if not engine.is_gradient_accumulation_boundary():
            return
        known = self._scaler(engine)
        step = steps.begin(frameworks.optimizer_of(engine), known, closure=False)
        last = run.backwards[-1] if run.backwards else None
        step.histories = [ledger.GradientHistory(fresh=True, last=last, scale=step.scale)]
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
            run.events.on_scale_updated(known, old, known.scale)


def _is_of(scale: Scale, scaler: WatchedScaler | None) -> bool:
    return scaler is not None and scale.owner == scaler.serial
