"""Calls to the scaler, the optimizer and the scheduler that are missing, doubled or misplaced."""

import itertools
import linecache
import re
import weakref
from dataclasses import dataclass, field
from typing import Any

from ampsuite.common.text import counted
from ampsuite.compat import watchpoints
from ampsuite.diagnose import sites
from ampsuite.diagnose.doctor.observe.events import (
    Backward,
    Call,
    Optimizer,
    Scale,
    StepAttempt,
    WatchedScaler,
)
from ampsuite.diagnose.doctor.observe.forward import EXITS
from ampsuite.diagnose.doctor.observe.ledger import GradientHistory
from ampsuite.diagnose.doctor.observe.run import Check, WatchedRun
from ampsuite.diagnose.sites import Site

_VALUE_TESTS = {"isfinite", "isnan", "isinf", "nan_to_num", "lt", "le", "gt", "ge", "eq", "ne"}
_AFTER_BACKWARD = "Move this line after the last backward pass that feeds the step."
# A schedule that runs ahead does harm once both of these are reached.
_HARMFUL_SKIPS = 3
_HARMFUL_SHARE = 0.1  # of the steps that it has counted


def shown(scale: Scale | None) -> str:
    """The scale for a message. From a GPU its value may not have arrived."""
    return f"{scale.value:g}" if scale and scale.value is not None else "the loss scale"


class CallOrder(Check):
    """Compares each gradient's history with scale, backward, unscale, step, update and clear."""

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
                    remedy="Remove this second step.",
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
        """For gradients that are still scaled when they are applied."""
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
                    remedy=_AFTER_BACKWARD,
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
        """Reports gradients that are divided by the scale twice, or that never had it."""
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
                remedy="Remove this division: the gradients are unscaled for you before the step.",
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
                    remedy="Scale the loss and step the optimizer with the same scaler.",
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
        """The scaler's one error has three causes, which the events since the first call tell."""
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


def _is_below(site: Site, other: Site) -> bool:
    return site.file == other.file and site.line > other.line


class PlainStep(Check):
    """`optimizer.step()` after `unscale_()`, with nothing to skip a step that has overflowed.

    A scaler raises its scale until the gradients overflow, so that step is sure to come, if only
    after thousands of good ones.
    """

    _ops_at_backward = 0

    def on_backward_ends(self, backward: Backward, error: BaseException | None) -> None:
        self._ops_at_backward = self.run.op_log.added

    def on_step_ends(self, step: StepAttempt) -> None:
        if step.scaler is not None:
            return
        unscaled = (each for each in step.histories if each.fresh and each.unscaled_at)
        history = next(unscaled, None)
        if history is None or history.scaled:
            return
        if not self._may_be_guarded(step, history):
            self.run.report(
                "scaler-bypassed",
                step.site,
                f"The gradients are unscaled at {history.unscaled_at}, and then applied unchecked. "
                "The scale grows until they overflow, and this step will write that into the "
                "weights.",
                step=step.number,
            )
            return
        for scaler in self.run.scalers:
            for flag in watchpoints.overflow_flags(scaler, step.optimizer.ref()):
                self.run.readback.read(flag.sum(), lambda found: self._overflowed(step, found))

    def _may_be_guarded(self, step: StepAttempt, history: GradientHistory) -> bool:
        """Whether the script may have tested the gradients itself since the backward pass."""
        run, scale = self.run, history.scale
        if scale is None or (scale.ended_at and scale.read_by_script):  # it saw the scale fall
            return True
        source = _source_between(history.unscaled_at or step.site, step.site)
        if source and "error_if_nonfinite" in source:
            return True
        may_branch = source is None or bool(re.search(r"\bif\b|nan_to_num", source))
        if not (history.last and history.last.traced):
            # An earlier step was traced and judged, unless none can be.
            return may_branch or (watchpoints.CAN_TRACE and not run.compiled)
        since = run.op_log.added - self._ops_at_backward
        for op in itertools.islice(reversed(run.op_log.ops), since):
            if any(each.is_floating_point() and not each.requires_grad for each in op.operands):
                # A value that leaves torch may only be logged, which the source tells.
                is_tested = may_branch or op.site.function != step.site.function
                if op.name in _VALUE_TESTS or (op.name in EXITS and is_tested):
                    return True
        return False

    def _overflowed(self, step: StepAttempt, found: float) -> None:
        if found:
            self.run.report(
                "scaler-bypassed",
                step.site,
                f"Unscaling had found non-finite gradients, and {step.optimizer.name}.step() "
                "applied them.",
                step=step.number,
            )


def _source_between(first: Site, last: Site) -> str | None:
    """The code from one line to a later one of the same function. None if they are not so."""
    if (first.file, first.function) != (last.file, last.function) or first.line > last.line:
        return None
    lines = linecache.getlines(first.file)[first.line - 1 : last.line]
    return "".join(line.partition("#")[0] for line in lines) or None


@dataclass
class Progress:
    """How one optimizer's schedule has advanced."""

    steps: list[StepAttempt] = field(default_factory=list)  # since the schedule last advanced
    rates: list[Any] | None = None
    varies: bool = False  # a constant schedule cannot run ahead
    advances: int = 0
    on_skips: int = 0
    name: str = ""
    is_scripts_own: bool = False  # the script steps it, and can tell which steps were skipped

    def is_harmful(self) -> bool:
        is_far = self.on_skips >= max(_HARMFUL_SKIPS, _HARMFUL_SHARE * self.advances)
        return self.varies and is_far and self.is_scripts_own


class Schedule(Check):
    """A learning-rate schedule that counts steps which the scaler skipped."""

    def __init__(self, run: WatchedRun) -> None:
        super().__init__(run)
        self._progress: weakref.WeakKeyDictionary[Optimizer, Progress] = weakref.WeakKeyDictionary()
        self._ahead: dict[int, Progress] = {}  # these outlive their optimizers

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
            if not progress.advances:
                can_tell = self.run.setup.framework in ("", "Accelerate")
                progress.is_scripts_own = can_tell and sites.called_by_user()
            progress.advances, progress.name = progress.advances + 1, type(scheduler).__name__
            step, site = steps[0], sites.here()
            self.run.readback.then(lambda: self._judge(step, site, progress))

    def _judge(self, step: StepAttempt, site: Site, progress: Progress) -> None:
        if step.skipped:
            progress.on_skips += 1
            self._ahead[id(progress)] = progress
            self.run.report(
                "scheduler-on-skipped-step",
                site,
                f"The scaler skipped step {step.number} at a scale of {shown(step.scale)}, and "
                f"{progress.name} advanced all the same. The schedule runs one step further ahead "
                "of the weights with every skip.",
                step=step.number,
                holds=progress.is_harmful,
            )

    def on_finish(self) -> None:
        for progress in self._ahead.values():
            if progress.varies and not progress.is_harmful():
                self.run.note(
                    f"{progress.name} also advanced on {counted(progress.on_skips, 'skipped step')}"
                    f" of {progress.advances:,}, so it is that far ahead of the weights."
                )
