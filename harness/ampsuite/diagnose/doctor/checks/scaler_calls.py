"""Scaler calls that are missing, doubled or out of order."""

import itertools
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch

from ampsuite.compat.tensors import tensors_in
from ampsuite.compat.watchpoints import overflow_flags
from ampsuite.diagnose import sites
from ampsuite.diagnose.doctor.observe.events import (
    Backward,
    Call,
    Optimizer,
    Scale,
    StepAttempt,
    WatchedScaler,
)
from ampsuite.diagnose.doctor.observe.ledger import GradientHistory
from ampsuite.diagnose.doctor.observe.op_log import Lineage, Op
from ampsuite.diagnose.doctor.observe.run import Check, WatchedRun
from ampsuite.diagnose.sites import Site

_PASS_THROUGH = {"data", "detach", "clone", "to", "float", "view", "view_as", "reshape", "getitem"}
_LOOKS_A_STEP = 4
_RECENT_OPS = 64


def shown(scale: Scale | None) -> str:
    """The scale for a message. From a GPU its value may not have arrived."""
    return f"{scale.value:g}" if scale and scale.value is not None else "the loss scale"


class CallOrder(Check):
    def on_step_begins(self, step: StepAttempt) -> None:
        # From a GPU, scales and sampled norms are still on their way.
        traced = self.run.tracing
        self.run.readback.then(lambda: self._judge(step, traced))
        last = step.optimizer.last_step
        if last and self._is_repeat(step, last):
            if step.scaler is None and any(each.unscaled_at for each in step.histories):
                self.run.report(
                    "scaler-bypassed",
                    step.site,
                    f"The scaler has dealt with these gradients, at {last.site}. This plain "
                    "step applies them once more, also when they have overflowed.",
                    step=last.step,
                )
            else:
                self._report_double_step(step, last)

    def _judge(self, step: StepAttempt, traced: bool) -> None:
        for history in step.histories:
            if not history.fresh:
                continue
            self._check_leftover(step, history)
            if history.scaled:
                self._check_bypass(step, history, traced)
            if step.scaler is not None or history.unscaled_at:
                self._check_unscaling(step, history)

    def _check_leftover(self, step: StepAttempt, history: GradientHistory) -> None:
        leftover = history.leftover
        if leftover is not None and leftover.norm != 0:
            self.run.report(
                "grads-not-cleared",
                leftover.backward.site,
                f"This backward pass added to gradients that step {leftover.used_in} had already "
                f"used (a sample of them still had norm {leftover.norm:.3g}), and "
                f"{step.optimizer.name} then stepped on the sum.",
                step=step.number,
            )

    def _check_bypass(self, step: StepAttempt, history: GradientHistory, traced: bool) -> None:
        scale = history.scale
        if scale is None or scale.value == 1:
            return
        if step.scaler is not None:
            early = step.scaler.unscaled.get(step.optimizer)
            if site := history.unscaled_at or (early.site if early else None):
                self.run.report(
                    "scaler-bypassed",
                    site,
                    f"`unscale_()` ran before the last backward pass, so that pass's gradients "
                    f"were applied while still multiplied by {shown(scale)}.",
                    step=step.number,
                )
            return
        if history.edit and history.edit.kind in ("unscale", "unknown"):
            return
        if not traced and scale.read_by_script:  # it may have divided through `.data`, unseen
            return
        if step.closure:
            cause, how = "closure-unsupported", "The closure's gradients never pass the scaler"
        else:
            cause, how = "scaler-bypassed", f"{step.optimizer.name}.step() ran without the scaler"
        self.run.report(
            cause,
            step.site,
            f"{how}: they were applied while still multiplied by {shown(scale)}, and unchecked "
            "for overflow.",
            step=step.number,
        )

    def _check_unscaling(
        self, step: StepAttempt, history: GradientHistory, error: Exception | None = None
    ) -> bool:
        scale = step.scale or history.scale
        if history.unscaled_again_at:
            self.run.report(
                "double-unscale",
                history.unscaled_again_at,
                f"These gradients had already been divided by {shown(history.scale)} at "
                f"{history.unscaled_at}, and have not been cleared since.",
                step=step.number,
                explains=error,
            )
        elif history.edit and history.edit.kind == "unscale" and history.edit.site:
            self.run.report(
                "double-unscale",
                history.edit.site,
                f"{history.edit.evidence} The scaler then divided them again.",
                step=step.number,
            )
        elif history.unscaled_loss and (error or not scale or scale.value != 1):
            part = "a part of the loss that" if history.scale else "a loss that"
            self.run.report(
                "loss-not-scaled",
                history.unscaled_loss.site,
                f"Backward ran on {part} never passed `scaler.scale()`, yet the scaler at "
                f"{step.site} divides the gradients by {shown(scale)}.",
                step=step.number,
                explains=error,
            )
        else:
            return False
        return True

    def _is_repeat(self, step: StepAttempt, last: Call) -> bool:
        """The same optimizer, on the gradients that it has just used, with no forward between."""
        stale = [each for each in step.histories if each.used_by is step.optimizer]
        if not stale or any(each.fresh for each in step.histories) or step.closure:
            return False
        return not self.run.models(since=last.serial)

    def _report_double_step(
        self, step: StepAttempt, last: Call, error: Exception | None = None
    ) -> None:
        pending = self.run.report(
            "double-step",
            step.site,
            f"{step.optimizer.name} had already been stepped in this iteration, at {last.site}.",
            step=last.step,
            explains=error,
        )
        if pending is not None:
            pending.order = min(pending.order, last.serial)

    def on_scaled_for_engine(self, scale: Scale, site: Site) -> None:
        self.run.report(
            "precision-settings-conflict",
            site,
            f"The script's scaler has multiplied this loss by {shown(scale)}. DeepSpeed scales and "
            "steps for itself, and never divides by that.",
            remedy="Drop the `GradScaler`, and pass the plain loss to `engine.backward()`.",
        )

    def on_step_settled(self, step: StepAttempt) -> None:
        now = step.scale
        if step.skipped or now is None:
            return
        for history in step.histories:
            then = history.scale
            if not history.fresh or then is None or then.value is None or now.value is None:
                continue
            if then.value != now.value and then.owner == now.owner:
                self.run.report(
                    "update-mid-accumulation",
                    then.ended_at or step.site,
                    f"The scale went from {shown(then)} to {shown(now)} while "
                    f"{step.optimizer.name}'s gradients were still accumulating, so the earlier "
                    f"ones count {then.value / (now.value or 1):.3g} times as much as they should.",
                    step=step.number,
                )
            elif then.value != now.value and history.last:
                self.run.report(
                    "loss-not-scaled",
                    history.last.site,
                    f"The loss was multiplied by {shown(then)} by one scaler, and the gradients "
                    f"divided by {shown(now)} by another.",
                    step=step.number,
                )

    def on_scaler_refused(self, method: str, step: StepAttempt, error: Exception) -> None:
        assert step.scaler is not None
        stepped = step.scaler.stepped.get(step.optimizer)
        unscaled = step.scaler.unscaled.get(step.optimizer)
        needs_closure = isinstance(error, TypeError) and "closure" in str(error)
        if step.closure or needs_closure:
            self.run.report(
                "closure-unsupported",
                step.site,
                f"{step.optimizer.name} {'needs' if needs_closure else 'was given'} a closure, and "
                "an enabled scaler cannot unscale or check what a closure computes.",
                explains=error,
            )
        elif earlier := stepped or (unscaled if method == "unscale_" else None):
            self._explain_second_call(method, step, earlier, stepped is not None, error)
        elif not step.scaler.steps and not step.scaler.scale.used:
            any(self._check_unscaling(step, each, error) for each in step.histories)

    def _explain_second_call(
        self, method: str, step: StepAttempt, earlier: Call, was_step: bool, error: Exception
    ) -> None:
        fresh = [each for each in step.histories if each.fresh]
        if not was_step and any(self._check_twice(step, each, error) for each in fresh):
            return
        new_forward = bool(self.run.models(since=earlier.serial)) or not self.run.forwards
        new_gradients = any(each.last and each.last.serial > earlier.serial for each in fresh)
        same_gradients = any(each.leftover and each.leftover.norm != 0 for each in fresh)
        loops = step.site == earlier.site and new_forward
        if (new_gradients and new_forward and not same_gradients) or loops:
            self._report_missing_update(step, earlier, was_step, error)
        elif method == "step":
            self._report_double_step(step, earlier, error)
        elif new_gradients and new_forward:
            self._report_missing_update(step, earlier, was_step, error)
        else:
            self.run.report(
                "double-unscale",
                step.site,
                f"These gradients had already been unscaled at {earlier.site}.",
                explains=error,
            )

    def _check_twice(self, step: StepAttempt, history: GradientHistory, error: Exception) -> bool:
        return bool(history.unscaled_again_at) and self._check_unscaling(step, history, error)

    def _report_missing_update(
        self, step: StepAttempt, earlier: Call, was_step: bool, error: Exception
    ) -> None:
        site, cleared = earlier.site, step.optimizer.discarded
        if (
            not was_step
            and cleared
            and cleared.serial > earlier.serial
            and _is_below(cleared.site, site)
        ):
            site = cleared.site  # on the path that gave up on the batch
        did = "stepped" if was_step else "unscaled, but not stepped,"
        pending = self.run.report(
            "missing-update",
            site,
            f"{step.optimizer.name} was {did} at {earlier.site}, and the next iteration reached "
            f"{step.site} with no `scaler.update()` between them.",
            step=earlier.step,
            explains=error,
        )
        if pending is not None:
            pending.order = min(pending.order, earlier.serial)

    def on_update_refused(self, scaler: WatchedScaler, site: Site, error: Exception) -> None:
        if (
            scaler.stepped
            or scaler.unscaled
            or not isinstance(error, (AssertionError, RuntimeError))
        ):
            return  # it was stepped, but had nothing to check: `NoGradient` tells why
        if scaler.last_update and not scaler.scale.used:
            since = f"no loss was even scaled since the `update()` at {scaler.last_update}"
        else:
            since = "neither `scaler.step()` nor `unscale_()` ran in this iteration"
        self.run.report(
            "update-without-step",
            site,
            f"`update()` had no overflow check to act on: {since}.",
            explains=error,
        )

    def on_step_ends(self, step: StepAttempt) -> None:
        """`unscale_()` and then a plain step is sound, until the first overflow."""
        optimizer = step.optimizer.ref()
        if step.scaler is not None:
            return
        for scaler, known in self.run.scalers.items():
            if step.optimizer in known.unscaled and step.optimizer not in known.stepped:
                for flag in overflow_flags(scaler, optimizer):
                    self.run.readback.read(flag.sum(), lambda found: self._overflowed(step, found))

    def _overflowed(self, step: StepAttempt, found: float) -> None:
        if found and any(each.fresh for each in step.histories):
            self.run.report(
                "scaler-bypassed",
                step.site,
                f"`unscale_()` had found non-finite gradients, and {step.optimizer.name}.step() "
                "applied them: only `scaler.step()` skips an overflowed step.",
                step=step.number,
            )


def _is_below(site: Site, other: Site) -> bool:
    return site.file == other.file and site.line > other.line


class ManualUpdates(Check):
    OPS = frozenset({"add", "sub", "grad", "div", "mul"})

    _scale: Scale | None = None  # of the last backward pass
    _unscaled = False  # whether the optimizers' gradients are; no scaler unscales any others
    _returned = False
    _touched = False
    _looks = 0
    _divided = False

    def on_backward_ends(self, backward: Backward, error: BaseException | None) -> None:
        self._divided = self._unscaled = False
        self._scale, self._returned = backward.scale, backward.returns_gradients
        self._looks, self._touched = 0, backward.returns_gradients

    def on_step_begins(self, step: StepAttempt) -> None:
        self.on_unscale_begins(step.optimizer)

    def on_unscale_begins(self, optimizer: Optimizer) -> None:
        self._unscaled, self._touched = True, False

    def on_op(self, op: Op) -> None:
        scale = self._scale
        if scale is None or not scale.value:
            return
        self._touched |= op.name == "grad"
        if op.name in ("div", "mul") and self._touched and len(op.args) > 1:
            constant = self._number(op.args[1]) or 1.0
            divisor = constant if op.name == "div" else 1 / constant
            self._divided |= divisor >= scale.value * 0.99 and self._is_on_gradient(op)
        if op.name not in ("add", "sub") or not self._touched or self._looks >= _LOOKS_A_STEP:
            return
        weights, change = (next(tensors_in(each), None) for each in (*op.args, None, None)[:2])
        if weights is None or change is None or weights.shape != change.shape or op.forward:
            return
        sign = (-1 if op.name == "sub" else 1) * op.kwargs.get("alpha", 1)
        if op.name == "add" and sign > 0 and not (op.in_place or weights.requires_grad):
            return
        self._looks += 1
        lineage = Lineage(list(self.run.op_log.ops)[-_RECENT_OPS:])
        factor = self._factor(lineage, change, op, depth=6)
        if factor is None or self._factor(lineage, weights, op, depth=3) is not None:
            return
        rate = -float(sign) * factor
        # A script that divides by the scale leaves an ordinary learning rate here.
        if rate * scale.value > (10 if scale.read_by_script else 1):
            self.run.report(
                "scaler-bypassed",
                op.site,
                f"This update applies gradients that are still multiplied by {scale.value:g}, so "
                f"a learning rate of {rate:.3g} acts as {rate * scale.value:.3g}.",
            )

    def _is_on_gradient(self, op: Op) -> bool:
        """As in `p.grad /= scale` and `p.grad = p.grad / scale`, but not in `loss / scale`."""
        recent = itertools.islice(reversed(self.run.op_log.ops), _RECENT_OPS)
        return op.in_place or any(
            each.name in ("grad", "data") and each.output is op.args[0] for each in recent
        )

    def _factor(self, lineage: Lineage, tensor: torch.Tensor, user: Op, depth: int) -> float | None:
        """By how much the tensor multiplies a scaled gradient; None if it is not one."""
        returned = self.run.op_log.returned.get(id(tensor))
        op = lineage.maker(tensor, user)
        if op is None or depth == 0:
            return 1.0 if returned and returned[1].scale and not self._unscaled else None
        if op.name == "grad":
            slot = self.run.ledger.slots.get(id(op.args[0]))
            # With no optimizer there is no ledger, and an earlier pass may have unscaled them.
            edited = (self._unscaled or slot.history.edit) if slot else self._divided
            return None if edited or self._returned else 1.0
        operands = list(tensors_in(op.args))
        factors = [self._factor(lineage, each, op, depth - 1) for each in operands]
        index = next((i for i, factor in enumerate(factors) if factor is not None), None)
        if index is None:
            return None
        factor = factors[index] or 0.0
        if op.name in _PASS_THROUGH or op.name == "add":
            return factor * (op.kwargs.get("alpha", 1) if index else 1)
        if op.name == "neg":
            return -factor
        others = [each for each in op.args if each is not operands[index]]
        constant = self._number(others[0]) if len(others) == 1 else None
        if constant and op.name == "mul":
            return factor * constant
        return factor / constant if constant and op.name == "div" and index == 0 else None

    def _number(self, value: object) -> float | None:
        if isinstance(value, torch.Tensor):
            is_real_scalar = value.numel() == 1 and not value.is_complex()
            readable = is_real_scalar and self.run.readback.is_free(value)
            return float(value.detach()) if readable else None
        return float(value) if isinstance(value, (int, float)) else None


@dataclass
class Progress:
    steps: list[StepAttempt] = field(default_factory=list)  # since the schedule last advanced
    rates: list[Any] | None = None
    varies: bool = False  # a constant schedule cannot run ahead


class Schedule(Check):
    def __init__(self, run: WatchedRun) -> None:
        super().__init__(run)
        self._progress: weakref.WeakKeyDictionary[Optimizer, Progress] = weakref.WeakKeyDictionary()

    def on_step_ends(self, step: StepAttempt) -> None:
        progress = self._progress.get(step.optimizer)
        if progress is None:
            progress = self._progress[step.optimizer] = Progress()
        progress.steps = [*progress.steps[:1], step]

    def on_scheduler_stepped(self, scheduler: Any) -> None:
        inner: Any = getattr(scheduler, "optimizer", None)
        while id(inner) not in self.run.optimizers and hasattr(inner, "optimizer"):
            inner = inner.optimizer
        optimizer = self.run.optimizers.get(id(inner))
        if optimizer is None or hasattr(scheduler, "patience"):
            return
        progress = self._progress.setdefault(optimizer, Progress())
        steps, progress.steps = progress.steps, []
        rates = [rate for group in optimizer.groups if isinstance(rate := group.get("lr"), float)]
        progress.varies |= not rates or progress.rates not in (None, rates)
        progress.rates = rates
        # More than one step since the last time: a schedule by epoch, which skips do not shift.
        if len(steps) == 1 and steps[0].scaler is not None:
            step, site, name = steps[0], sites.here(), type(scheduler).__name__
            self.run.readback.then(lambda: self._judge(step, site, name, progress))

    def _judge(self, step: StepAttempt, site: sites.Site, name: str, progress: Progress) -> None:
        if step.skipped:
            scale = (
                f" at a scale of {step.scale.value:g}" if step.scale and step.scale.value else ""
            )
            self.run.report(
                "scheduler-on-skipped-step",
                site,
                f"The scaler skipped step {step.number}{scale}, and {name} advanced all the same. "
                "The schedule runs one step further ahead of the weights with every skip.",
                step=step.number,
                holds=lambda: progress.varies,
            )
